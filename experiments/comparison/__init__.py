"""What `experiments.compare` does."""
