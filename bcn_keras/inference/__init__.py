"""A stored run, and its answers. Nothing here imports TensorFlow until a Keras model is needed."""
