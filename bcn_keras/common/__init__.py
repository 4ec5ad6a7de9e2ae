"""Helpers that every package uses: errors, files, the console, options, hardware and the cache."""
