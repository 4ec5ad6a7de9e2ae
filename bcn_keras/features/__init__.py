"""A frozen backbone's pass over pictures, and its cache."""
