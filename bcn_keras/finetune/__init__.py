"""Gradient stages: what each trains, its step, and the loop over steps."""
