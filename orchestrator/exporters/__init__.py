"""Writers of graphs: as graph JSON, as descriptions, and for people to read."""
