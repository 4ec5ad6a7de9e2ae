"""Backbones, heads, and the classifier that they make together."""
