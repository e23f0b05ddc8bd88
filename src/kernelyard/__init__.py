"""Builds the fused kernels of a graph, through a cache."""
