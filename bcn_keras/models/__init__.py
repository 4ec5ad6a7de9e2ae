"""Heads, and the classifier that a backbone and a head make together."""
