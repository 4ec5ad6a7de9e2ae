"""A stored run: its record, its migration from older formats, and its answers."""
