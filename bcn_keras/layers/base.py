"""The layers' base classes and helper functions."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import named_arguments


class Layer(keras.layers.Layer):
    """A layer that keeps each constructor argument in an attribute of the same name."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **named_arguments(self)}


class FullPrecisionLayer(Layer):
    """A layer that stays in float32 under a half-size dtype, where roots and norms overflow."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.compute_dtype in ("float16", "bfloat16"):
            self.dtype_policy = "float32"

    def compute_output_spec(self, inputs: Tensor, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)


def squashing_activation(tensor: Tensor) -> str | None:
    """Returns `softmax` or `sigmoid`, if that is what last changed a tensor of a model's graph."""
    operation, node, place = getattr(tensor, "_keras_history", None) or (None, 0, 0)
    if isinstance(operation, keras.Model):
        outputs = getattr(operation, "outputs", None)
        return squashing_activation(outputs[place]) if outputs else None
    activation = getattr(getattr(operation, "activation", None), "__name__", None)
    if (name := activation or type(operation).__name__.lower()) in ("softmax", "sigmoid"):
        return name
    is_idle = isinstance(operation, keras.layers.Activation) and name == "linear"
    if operation and (is_idle or name in ("identity", "dropout", "cast", "bcnregularizer")):
        return squashing_activation(operation._inbound_nodes[node].input_tensors[0])
    return None


def batches_for(layer: Layer, maps: Tensor | Iterable[Tensor]) -> Iterator[np.ndarray]:
    """Yields one batch of feature maps, or many, as NumPy arrays. Builds `layer` on the first."""
    for batch in [maps] if hasattr(maps, "shape") else maps:
        batch = keras.ops.convert_to_numpy(batch).astype(np.float32, copy=False)
        if not layer.built:
            layer.build((None, *batch.shape[1:]))
        yield batch
