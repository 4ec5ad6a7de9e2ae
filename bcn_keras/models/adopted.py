"""A user's own model as a `Classifier`, with all of it in the backbone and an empty head.

Beside the logits, the backbone gives the inner tensors that novelty and heat maps need.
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
# The `call` of a model that only runs its graph, and so can be inlined.
GRAPH_CALLS = (keras.src.models.Functional.call, keras.Sequential.call)


def saved_and_reloaded(model: keras.Model) -> keras.Model:
    """Returns a copy that was saved and loaded as a run would do it, and belongs to no strategy."""
    if not isinstance(model, keras.Model):
        raise UserError(f"`model` must be a keras.Model or its file, not a {type(model).__name__}.")
    if not model.built:
        raise UserError("The model is not built. Train it first.")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.keras")
        try:
            model.save(file)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise UserError(f"The model cannot be saved: {first_line(error)}.") from None
        return load_model(file, "The model")


def with_preprocessing(model: keras.Model) -> keras.Model:
    """Returns the model with the rescaling of its KerasHub preprocessor in front, if it has one.

    A KerasHub classifier rescales its pixels in `fit` and `predict`, outside its graph.
    """
    preprocessor = getattr(model, "preprocessor", None)
    converter = getattr(preprocessor, "image_converter", None)
    if not converter:
        return model
    pixels = keras.Input((*(converter.image_size or (None, None)), 3))
    scale = 1.0 if converter.scale is None else converter.scale
    offset = 0.0 if converter.offset is None else converter.offset
    return keras.Model(pixels, model(keras.layers.Rescaling(scale, offset)(pixels)))


def custom_layer_names(model: keras.Model) -> list[str]:
    """Returns the names of the model's layer classes that only the user's script defines."""
    kinds = {type(layer) for layer in model._flatten_layers()}
    return sorted(
        kind.__name__ for kind in kinds if kind.__module__.split(".")[0] not in KNOWN_PACKAGES
    )


def input_side(model: keras.Model) -> int | None:
    """Returns the side of the square RGB pictures that the model takes, or `None` for any size."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    shapes = [tuple(x.shape[1:]) for x in inputs]
    *sides, channels = shapes[0]
    if len(shapes) > 1 or len(sides) != 2 or channels != 3 or sides[0] != sides[1]:
        raise UserError(
            f"The model must take square RGB pictures, (side, side, 3), and it takes "
            f"{' and '.join(map(str, shapes))}. Put a layer in front that makes its input of those."
        )
    return sides[0]


def as_classifier(model: keras.Model, side: int) -> Classifier:
    """Builds a `Classifier` on the layers of `model`, for pictures of `side` pixels.

    This changes those layers: they then compute in float32, and a lone final sigmoid is removed.
    """
    for layer in model._flatten_layers():
        if layer.compute_dtype in ("float16", "bfloat16"):
            layer.dtype_policy = "float32"
    _drop_lone_sigmoid(model)
    trunk = _build_trunk(model, side)

    pixels = keras.Input((side, side, 3), name="pixels")
    backbone = keras.Model(pixels, trunk(pixels), name="backbone")
    features = inputs_like({"logits": trunk.output["logits"]})
    pooling = keras.Model(features, {"logits": _pass_logits_on(features)}, name="pooling")
    descriptors = inputs_like(pooling.output)
    scorer = keras.Model(descriptors, _pass_logits_on(descriptors), name="scorer")
    return Classifier(backbone, pooling, scorer)


def _build_trunk(model: keras.Model, side: int) -> keras.Model:
    """Returns a flat graph of the model's layers, which gives its logits and inner features."""
    pictures = keras.Input((side, side, 3))
    try:
        steps = _InlinedGraph(model, pictures).steps
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The model does not take pictures of {side} pixels a side ({first_line(error)}). "
            "Give the --image_size that it was trained at."
        ) from None
    logits = _as_logits(steps[-1])
    # This leaves out the steps that only an unused output of a nested backbone needs.
    used = set(map(id, _operations_behind(logits)))
    tensors = [x for x in keras.tree.flatten(steps) if id(x._keras_history.operation) in used]
    features = _find_features(tensors, logits)
    _make_names_unique(_operations_behind(features))
    return keras.Model(pictures, features, name="trunk")


class _InlinedGraph:
    """The model's graph with its nested models written out, so that any step can be an output.

    Attributes:
        steps: The outputs of each operation in order, with the model's own last.
    """

    def __init__(self, model: keras.Model, pictures: Tensor) -> None:
        self.steps: list[Any] = []
        x = self._call(keras.layers.Identity(), pictures)
        outputs = self._call(model, x)
        self.steps.append(outputs)

    def _call(self, operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        """Calls an operation and records its outputs, or does so for each one in a plain model."""
        kwargs.pop("training", None)  # A prediction is never random.
        if type(operation).call in GRAPH_CALLS and args:
            graph = getattr(operation, "_functional", None) or operation
            return graph._run_through_graph(args[0], lambda inner: inner, self._call)
        self.steps.append(operation(*args, **kwargs))
        return self.steps[-1]


def _operations_behind(outputs: Any) -> list[keras.Operation]:
    """Lists the layers and operations that some tensors are computed by."""
    waiting = keras.tree.flatten(outputs)
    seen = set()
    operations = {}
    while waiting:
        operation, node, _ = waiting.pop()._keras_history
        if (id(operation), node) not in seen:
            seen.add((id(operation), node))
            operations[id(operation)] = operation
            waiting += operation._inbound_nodes[node].input_tensors
    return list(operations.values())


def _make_names_unique(operations: list[keras.Operation]) -> None:
    """Renames operations that share a name, which Keras refuses within one model.

    The names in two nested models may clash with each other, or with those of the added layers.
    """
    taken = set()
    for operation in operations:
        while operation.name in taken:
            operation.name += "_"
        taken.add(operation.name)


def _as_logits(outputs: Any) -> Tensor:
    """Checks that a model's outputs are logits, and returns them with a column for each class."""
    tensors = keras.tree.flatten(outputs)
    logits, *others = tensors
    if others or len(logits.shape) != 2:
        shapes = " and ".join(str(tuple(x.shape[1:])) for x in tensors)
        raise UserError(f"The model must give one logit for each class, and it gives {shapes}.")
    activation = squashing_activation(logits)
    if activation:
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


def _find_features(tensors: list[Tensor], logits: Tensor) -> dict[str, Tensor]:
    """Returns the `logits`, the last `map`, and a `vector` or a transformer's `token`."""
    last = next(x for x in reversed(tensors) if _is_map(x) or _are_tokens(x))
    if _is_map(last):
        last_map = last
        vector_name = "vector"
    else:
        last_map = _tokens_as_map(last)
        vector_name = "token"
    vector = _choose_vector(tensors, last_map, logits)
    return {"logits": logits, "map": last_map, vector_name: keras.layers.Identity()(vector)}


def _tokens_as_map(tokens: Tensor) -> Tensor:
    """Lays the patches' tokens out as a square, without the class tokens that come before them."""
    length, width = tokens.shape[1:]
    side = math.isqrt(length)
    return ops.reshape(tokens[:, length - side**2 :], (-1, side, side, width))


def _choose_vector(tensors: list[Tensor], last_map: Tensor, logits: Tensor) -> Tensor:
    """Returns the vector to compare pictures by.

    That is the last dense layer's input or else the map's mean, provided that its width is in
    `VECTOR_WIDTHS`. The logits serve where neither's is.
    """
    candidates = []
    dense_outputs = [x for x in tensors if len(x.shape) == 2 and _has_matrix(x)]
    if dense_outputs:
        penultimate = _first_input(dense_outputs[-1])
        if len(penultimate.shape) == 2:
            candidates.append(penultimate)
    candidates.append(ops.mean(last_map, axis=(1, 2)))
    return next((x for x in candidates if x.shape[1] in VECTOR_WIDTHS), logits)


def _is_map(tensor: Tensor) -> bool:
    """Returns whether a tensor is a square feature map with more than one location."""
    return len(tensor.shape) == 4 and (tensor.shape[1] or 0) == tensor.shape[2] > 1


def _are_tokens(tensor: Tensor) -> bool:
    """Returns whether a tensor comes from a transformer's block, which keeps a sequence's shape."""
    is_sequence = len(tensor.shape) == 3 and (tensor.shape[1] or 0) >= 4
    return is_sequence and _has_matrix(tensor) and _first_input(tensor).shape == tensor.shape


def _has_matrix(tensor: Tensor) -> bool:
    """Returns whether the operation that made a tensor has a weight with two axes or more."""
    weights = getattr(tensor._keras_history.operation, "weights", ())
    return any(len(weight.shape) > 1 for weight in weights)


def _first_input(tensor: Tensor) -> Tensor:
    """Returns the first input of the operation that made a tensor."""
    operation, node, _ = tensor._keras_history
    return operation._inbound_nodes[node].input_tensors[0]


def _pass_logits_on(inputs: dict[str, Tensor]) -> Tensor:
    return keras.layers.Identity()(inputs["logits"])
