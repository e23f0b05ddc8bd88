"""Fused nodes as loop nests that are generic in their sizes; shared by every target."""
