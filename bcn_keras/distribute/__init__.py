"""Strategies, and the workers of a job that spans machines."""
