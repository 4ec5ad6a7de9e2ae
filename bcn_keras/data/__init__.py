"""From a source of pictures to one index, and from the index to batches."""
