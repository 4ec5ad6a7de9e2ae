"""From settings and an index to a trained classifier."""
