"""Runs frozen backbones over pictures, and caches the features that they give."""
