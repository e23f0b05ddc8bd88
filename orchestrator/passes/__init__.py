"""Rewrites of graphs and fused nodes."""
