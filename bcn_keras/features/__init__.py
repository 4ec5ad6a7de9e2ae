"""A frozen model's pass over pictures, and the store of what it gives."""
