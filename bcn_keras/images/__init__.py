"""The one way from a picture, in any form, to a model's input. It needs Pillow and NumPy alone."""
