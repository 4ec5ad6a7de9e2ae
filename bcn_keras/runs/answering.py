"""A run's model with the outputs that answers need."""

import keras

from bcn_keras.backbones.joining import SECOND_TOKEN
from bcn_keras.features.store import vector_name
from bcn_keras.models.classifier import Classifier, chain, inputs_like


def with_vector(model: keras.Model) -> keras.Model:
    """From `pixels` to the `logits`, and to the `vector` that pictures are compared by."""
    parts = Classifier.from_model(model)
    return chain(parts.backbone, head_with_vector(parts))


def head_with_vector(parts: Classifier) -> keras.Model:
    """The same from the backbone's features."""
    vector = vector_model(parts.backbone)
    features = inputs_like(parts.pooling.input | vector.input)
    descriptors = parts.pooling({name: features[name] for name in parts.pooling.input})
    compared = vector({name: features[name] for name in vector.input})
    return keras.Model(features, {"logits": parts.scorer(descriptors), "vector": compared})


def vector_model(backbone: keras.Model) -> keras.Model:
    names = [vector_name(backbone), *{SECOND_TOKEN} & backbone.output.keys()]
    features = inputs_like({name: backbone.output[name] for name in names})
    if len(names) == 1:
        return keras.Model(features, keras.layers.Identity()(features[names[0]]))
    # Each of length one, so that neither outweighs the other.
    units = [keras.layers.UnitNormalization()(features[name]) for name in names]
    return keras.Model(features, keras.layers.Concatenate()(units))
