"""Scores and calibration, in NumPy alone."""
