"""From input files to callable programs."""
