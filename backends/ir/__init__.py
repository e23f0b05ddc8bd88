"""Tensors, ops, fused nodes and graphs, and what they mean."""
