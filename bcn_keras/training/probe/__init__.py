"""Everything that is solved on frozen features: the race, the search and self-training."""
