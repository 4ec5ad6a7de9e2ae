"""From a source of pictures to one dataset, and from the dataset to batches."""
