"""The input pipeline of training, in tf.data's own operators: read, crop, augment and batch."""
