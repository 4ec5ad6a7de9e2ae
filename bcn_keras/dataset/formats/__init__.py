"""What the field's own tools export: one reader for each, by its specification."""

from bcn_keras.dataset.formats import coco, label_studio

READERS = (coco.read, label_studio.read)
