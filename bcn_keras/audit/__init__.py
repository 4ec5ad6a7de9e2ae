"""What is wrong with a set of pictures, before any model is trained on it."""
