"""Backbones, heads, the classifier that they make together, and faster graphs for it."""
