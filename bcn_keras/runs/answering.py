"""A run's model with the outputs that answers need."""

import keras

from bcn_keras.backbones.joining import SECOND_TOKEN
from bcn_keras.features.store import vector_name
from bcn_keras.models.classifier import Classifier


def with_vector(model: keras.Model) -> keras.Model:
    """From `pixels` to the `logits`, and to the `vector` that pictures are compared by."""
    parts, pixels = Classifier.from_model(model), keras.Input(model.input.shape[1:], name="pixels")
    features = parts.backbone(pixels)
    descriptors = parts.pooling({name: features[name] for name in parts.pooling.input})
    vector = features[vector_name(parts.backbone)]
    if SECOND_TOKEN in features:  # Each of length one, so that neither outweighs the other.
        units = (keras.layers.UnitNormalization()(x) for x in (vector, features[SECOND_TOKEN]))
        vector = keras.layers.Concatenate()(list(units))
    return keras.Model(pixels, {"logits": parts.scorer(descriptors), "vector": vector})
