"""Conversion of a Keras model to an ONNX graph.

tf2onnx converts its structure, but is kept from the large weights, which it would copy dozens of
times. It sees kernels as inputs, and the layers that are better written by hand as numbered marks.
Both are filled in afterwards.
"""

import itertools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper

from bcn_keras.common.batches import by_name
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.models import onnx_blocks
from bcn_keras.models.graphs import (
    SENSITIVE_LAYERS,
    for_converters,
    rewrite_layer_calls,
    sensitive_kernels,
)
from bcn_keras.ops import Shape, Tensor

CONVERTED_OPSET = 18  # The last that tf2onnx writes.
OPSET = 20  # The first that has Gelu.
IR_VERSION = 9
# Limits on the weights of small kernels that stay in float32 when the others are stored as int8.
MAX_UNROUNDED_SHARE = 1 / 6
MAX_UNROUNDED_WEIGHTS = 500_000
MARK = "PreventGradient"  # An operator that carries a text, and that no model uses.

# Adds a layer's nodes after the named input, and returns the name of their output.
WriteLayer = Callable[[onnx_blocks.NodeWriter, str], str]

logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)


def to_onnx(model: keras.Model, int8: bool = False, small: bool = False) -> onnx.ModelProto:
    """Converts a Keras model to ONNX.

    Args:
        model: A model that takes `pixels`, or a dict of features, and gives a dict.
        int8: Whether a transformer's blocks multiply in int8.
        small: Whether the other large kernels are stored as int8. They still run in float32.
    """
    marked, layer_writers = _mark_layers(for_converters(model), int8)
    kernels = {
        f"kernel_{number}": weight
        for number, weight in enumerate(marked.weights)
        if weight.name == "kernel"
    }
    converted = _convert(marked, kernels)
    graph = converted.graph
    op = onnx_blocks.NodeWriter(graph)

    unrounded = set(map(id, sensitive_kernels(model) + _smallest_kernels(list(kernels.values()))))
    for name, kernel in kernels.items():
        if small and id(kernel) not in unrounded:
            op.alias(name, op.as_int8(kernel.numpy()))
        else:
            op.alias(name, kernel.numpy())
    for node in graph.node:
        if node.op_type == MARK:
            write_layer = layer_writers[int(helper.get_node_attr_value(node, "message"))]
            op.alias(node.output[0], write_layer(op, node.input[0]))
        else:
            op.nodes.append(node)

    _replace_items(graph.node, op.nodes)
    _replace_items(graph.input, [tensor for tensor in graph.input if tensor.name not in kernels])
    _replace_items(converted.opset_import, [helper.make_opsetid("", OPSET)])
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "pictures"
    converted.ir_version = IR_VERSION
    return converted


def _mark_layers(model: keras.Model, int8: bool) -> tuple[keras.Model, list[WriteLayer]]:
    """Returns the model with a `_Mark` for each hand-written layer, and each mark's writer."""
    layer_writers: list[WriteLayer] = []

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        write_layer = _hand_written(layer, x, int8)
        if not write_layer:
            return layer(x, **kwargs)
        layer_writers.append(write_layer)
        return _Mark(len(layer_writers) - 1)(x)

    return rewrite_layer_calls(model, call), layer_writers


def _hand_written(layer: keras.Layer, example: Tensor, int8: bool) -> WriteLayer | None:
    """Returns the function that writes a layer on an input like `example`, if tf2onnx is not to."""
    if isinstance(layer, TransformerBlock):
        is_rounded = int8 and layer.name not in SENSITIVE_LAYERS
        product = onnx_blocks.int8_product if is_rounded else onnx_blocks.float_product
        return lambda op, x: onnx_blocks.write_block(op, layer, x, example.shape[1], product)
    # In pieces, these would each break a run of convolutions in ONNX Runtime's own layout.
    activation = layer.activation if isinstance(layer, keras.layers.Activation) else None
    if activation is keras.activations.hard_sigmoid:
        return _hard_sigmoid
    if activation is keras.activations.hard_silu:
        return lambda op, x: op("Mul", x, _hard_sigmoid(op, x))
    return None


def _hard_sigmoid(op: onnx_blocks.NodeWriter, x: str) -> str:
    return op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


def _smallest_kernels(kernels: list[keras.Variable]) -> list[keras.Variable]:
    """Returns the smallest kernels, as many as may stay in float32.

    Rounding a narrow or a depthwise convolution saves the least room, and harms the most.
    """
    kernels = sorted(kernels, key=lambda kernel: math.prod(kernel.shape))
    sizes = [math.prod(kernel.shape) for kernel in kernels]
    budget = min(MAX_UNROUNDED_SHARE * sum(sizes), MAX_UNROUNDED_WEIGHTS)
    return list(itertools.compress(kernels, np.cumsum(sizes) <= budget))


def _replace_items(field: Any, items: list[Any]) -> None:
    """Replaces the contents of a repeated protobuf field, which cannot be assigned to."""
    del field[:]
    field.extend(items)


def _convert(model: keras.Model, kernels: dict[str, keras.Variable]) -> onnx.ModelProto:
    """Runs tf2onnx on the model, with its `kernels` as further inputs of the graph."""
    inputs = by_name(model.input) | kernels

    def forward(*values: Tensor) -> dict[str, Tensor]:
        given = dict(zip(inputs, values, strict=True))
        kernel_values = [(kernel, given.pop(name)) for name, kernel in kernels.items()]
        with keras.StatelessScope(kernel_values):
            return model(given.get("pixels", given), training=False)

    signature = [tf.TensorSpec(x.shape, x.dtype, name) for name, x in inputs.items()]
    function = tf.function(forward, autograph=False)
    handlers: dict[str, Any] = {MARK: (lambda *_: None, []), "Erfc": (_convert_erfc, [])}
    converted, _ = tf2onnx.convert.from_function(
        function, signature, CONVERTED_OPSET, custom_op_handlers=handlers
    )
    _store_captures(converted.graph, function.get_concrete_function(*signature).graph)
    return converted


def _store_captures(graph: onnx.GraphProto, traced: tf.Graph) -> None:
    """Turns the inputs that stand for tensors which `traced` has captured into constants.

    tf2onnx takes a tensor that a layer keeps, as `Normalization` does, for one more input.
    """
    captured = {inner.name: outer for outer, inner in traced.captures}
    for tensor in graph.input:
        if tensor.name in captured:
            constant = numpy_helper.from_array(captured[tensor.name].numpy(), tensor.name)
            graph.initializer.append(constant)
    _replace_items(graph.input, [tensor for tensor in graph.input if tensor.name not in captured])


def _convert_erfc(graph: Any, node: Any, name: str, _: Any) -> None:
    """Rewrites an Erfc node as 1 − erf. TensorFlow's GELU uses erfc, and ONNX has only erf."""
    one = graph.make_const(f"{name}/one", np.float32(1))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


class _Mark(keras.Layer):
    """A numbered placeholder for a layer whose nodes are written after tf2onnx has run."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.built = True

    def call(self, tokens: Tensor) -> Tensor:
        return tf.raw_ops.PreventGradient(input=tokens, message=str(self.number))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def save_onnx(model: keras.Model, path: Path, int8: bool) -> None:
    """Saves a model as ONNX, with its weights in a file beside `path` to lift the size limit."""
    onnx.save(to_onnx(model, int8), path, save_as_external_data=True, location="weights")
