"""Flags and a summary of the data in, one `Plan` out."""
