"""Training a classifier: `fitting.py` follows a recipe through the probe and the tuning."""
