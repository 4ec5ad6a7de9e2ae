"""Readers that turn the ways in which people keep pictures and labels into a `Dataset`."""
