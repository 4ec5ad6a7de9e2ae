"""What is wrong with a set of pictures, and which ones to label next."""
