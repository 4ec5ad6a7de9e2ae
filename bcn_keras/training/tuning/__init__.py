"""Training by gradient steps: stages, batches, optimisers and checkpoints."""
