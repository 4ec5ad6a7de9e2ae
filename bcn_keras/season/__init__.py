"""The commands for a season, a large batch of new pictures: `predict`, `review` and `count`."""
