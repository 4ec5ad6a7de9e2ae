"""A user's own model as a `Classifier`: all of it is the backbone, and the head passes it on.

Beside the logits, the backbone gives what novelty and heat maps need, from inside the graph.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import keras
from keras import ops

from bcn_keras.common.errors import UserError, first_line
from bcn_keras.layers.base import squashing_activation
from bcn_keras.models.classifier import Classifier, inputs_like, load_model
from bcn_keras.ops import Tensor

KNOWN_PACKAGES = ("keras", "keras_cv", "keras_hub", "bcn_keras")
VECTOR_WIDTHS = range(8, 4097)  # Fewer numbers tell little, and more make novelty slow to fit.
PLAIN_CALLS = (keras.src.models.Functional.call, keras.Sequential.call)


def copied(model: keras.Model) -> keras.Model:
    """As a run would store it and open it again. The copy belongs to no strategy."""
    if not isinstance(model, keras.Model):
        raise UserError(f"`model` must be a keras.Model or its file, not a {type(model).__name__}.")
    if not model.built:
        raise UserError("The model is not built. Train it first.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save(file := Path(folder, "model.keras"))
        except (NotImplementedError, TypeError, ValueError) as error:
            raise UserError(f"The model cannot be saved: {first_line(error)}.") from None
        return load_model(file, "The model")


def with_preprocessing(model: keras.Model) -> keras.Model:
    """A KerasHub classifier rescales its pixels in `fit` and `predict`, outside its graph."""
    if not (converter := getattr(getattr(model, "preprocessor", None), "image_converter", None)):
        return model
    pixels = keras.Input((*(converter.image_size or (None, None)), 3))
    scale = 1.0 if converter.scale is None else converter.scale
    offset = 0.0 if converter.offset is None else converter.offset
    return keras.Model(pixels, model(keras.layers.Rescaling(scale, offset)(pixels)))


def own_layers(model: keras.Model) -> list[str]:
    """The classes in it that only the user's script defines."""
    kinds = {type(layer) for layer in model._flatten_layers()}
    return sorted(x.__name__ for x in kinds if x.__module__.split(".")[0] not in KNOWN_PACKAGES)


def input_side(model: keras.Model) -> int | None:
    """That of the square RGB pictures that it takes. `None` if it takes any size."""
    if not (shapes := [tuple(x.shape[1:]) for x in getattr(model, "inputs", None) or ()]):
        return None
    (*sides, channels), *others = shapes
    if others or len(sides) != 2 or channels != 3 or sides[0] != sides[1]:
        raise UserError(
            f"The model must take square RGB pictures, (side, side, 3), and it takes "
            f"{' and '.join(map(str, shapes))}. Put a layer in front that makes its input of those."
        )
    return sides[0]


def as_classifier(model: keras.Model, side: int) -> Classifier:
    """On the layers of `model`, which then compute in float32."""
    for layer in model._flatten_layers():
        if layer.compute_dtype in ("float16", "bfloat16"):
            layer.dtype_policy = "float32"
    _drop_lone_sigmoid(model)
    pictures = keras.Input((side, side, 3))
    try:
        steps = _Inlined(model, pictures).steps
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The model does not take pictures of {side} pixels a side ({first_line(error)}). "
            "Give the --image_size that it was trained at."
        ) from None
    logits = _logits(steps[-1])
    # Not what an unused output of a nested backbone alone needs.
    used = set(map(id, _operations_behind(logits)))
    tensors = [x for x in keras.tree.flatten(steps) if id(x._keras_history.operation) in used]
    features = _features(tensors, logits)
    _name_apart(_operations_behind(features))
    trunk = keras.Model(pictures, features, name="trunk")

    pixels = keras.Input((side, side, 3), name="pixels")
    backbone = keras.Model(pixels, trunk(pixels), name="backbone")
    given = inputs_like({"logits": logits})
    pooling = keras.Model(given, {"logits": _passed_on(given)}, name="pooling")
    pooled = inputs_like(pooling.output)
    return Classifier(backbone, pooling, keras.Model(pooled, _passed_on(pooled), name="scorer"))


class _Inlined:
    """The model's graph with its nested models written out, so that any step can be an output.

    Attributes:
        steps: The outputs of each operation in order, with the model's own last.
    """

    def __init__(self, model: keras.Model, pictures: Tensor) -> None:
        self.steps: list[Any] = []
        self.steps.append(self._call(model, self._call(keras.layers.Identity(), pictures)))

    def _call(self, operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("training", None)  # An answer is never random.
        if type(operation).call in PLAIN_CALLS and args:
            graph = getattr(operation, "_functional", None) or operation
            return graph._run_through_graph(args[0], lambda inner: inner, self._call)
        self.steps.append(operation(*args, **kwargs))
        return self.steps[-1]


def _operations_behind(outputs: Any) -> list[keras.Operation]:
    """Lists the layers and operations that some tensors are computed by."""
    waiting, seen, operations = keras.tree.flatten(outputs), set(), {}
    while waiting:
        operation, node, _ = waiting.pop()._keras_history
        if (id(operation), node) not in seen:
            seen.add((id(operation), node))
            operations[id(operation)] = operation
            waiting += operation._inbound_nodes[node].input_tensors
    return list(operations.values())


def _name_apart(operations: list[keras.Operation]) -> None:
    """Keras needs unique names, and those of two nested models, or ours, may be the same."""
    taken = set()
    for operation in operations:
        while operation.name in taken:
            operation.name += "_"
        taken.add(operation.name)


def _logits(outputs: Any) -> Tensor:
    logits, *others = tensors = keras.tree.flatten(outputs)
    if others or len(logits.shape) != 2:
        shapes = " and ".join(str(tuple(each.shape[1:])) for each in tensors)
        raise UserError(f"The model must give one logit for each class, and it gives {shapes}.")
    if activation := squashing_activation(logits):
        raise UserError(
            f"The model ends in a {activation}, so it gives probabilities, and calibration needs "
            "logits. Take that activation off its last layer."
        )
    if logits.shape[1] == 1:  # The softmax of 0 and a logit is the sigmoid of that logit.
        return ops.pad(logits, [(0, 0), (1, 0)])
    return logits


def _drop_lone_sigmoid(model: keras.Model) -> None:
    """Makes a yes-or-no model give its logit, which says the same as its probability."""
    outputs = getattr(model, "outputs", None) or []
    if len(outputs) == 1 and outputs[0].shape[1:] == (1,):
        last = outputs[0]._keras_history.operation
        if isinstance(last, keras.Model):
            _drop_lone_sigmoid(last)
        elif getattr(last, "activation", None) is keras.activations.sigmoid:
            last.activation = keras.activations.linear


def _features(tensors: list[Tensor], logits: Tensor) -> dict[str, Tensor]:
    """The last `map`, and a `vector` or a transformer's `token` to compare pictures by."""
    last = next(x for x in reversed(tensors) if _is_map(x) or _are_tokens(x))
    is_transformer = not _is_map(last)
    if is_transformer:
        length, width = last.shape[1:]
        side = math.isqrt(length)
        last = ops.reshape(last[:, length - side**2 :], (-1, side, side, width))
    weighted = [x for x in tensors if len(x.shape) == 2 and _has_matrix(x)]
    penultimate = [x for x in map(_made_from, weighted[-1:]) if len(x.shape) == 2]
    vectors = [*penultimate, ops.mean(last, axis=(1, 2))]
    vector = next((x for x in vectors if x.shape[1] in VECTOR_WIDTHS), logits)
    name = "token" if is_transformer else "vector"
    return {"logits": logits, "map": last, name: keras.layers.Identity()(vector)}


def _is_map(tensor: Tensor) -> bool:
    return len(tensor.shape) == 4 and (tensor.shape[1] or 0) == tensor.shape[2] > 1


def _are_tokens(tensor: Tensor) -> bool:
    """Whether it comes from a transformer's block, which keeps a sequence's shape."""
    is_sequence = len(tensor.shape) == 3 and (tensor.shape[1] or 0) >= 4
    return is_sequence and _has_matrix(tensor) and _made_from(tensor).shape == tensor.shape


def _has_matrix(tensor: Tensor) -> bool:
    return any(len(w.shape) > 1 for w in getattr(tensor._keras_history.operation, "weights", ()))


def _made_from(tensor: Tensor) -> Tensor:
    operation, node, _ = tensor._keras_history
    return operation._inbound_nodes[node].input_tensors[0]


def _passed_on(inputs: dict[str, Tensor]) -> Tensor:
    return keras.layers.Identity()(inputs["logits"])
