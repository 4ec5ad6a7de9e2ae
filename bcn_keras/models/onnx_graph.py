"""A Keras model as an ONNX graph.

tf2onnx converts its shape, but is kept from the large weights, which it would copy dozens of times.
It sees kernels as inputs, and the layers that are better written by hand as marks. Both are filled
in afterwards.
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
from bcn_keras.models.graphs import SENSITIVE, for_converters, rewritten, sensitive_kernels
from bcn_keras.ops import Shape, Tensor

CONVERTED_OPSET, OPSET, IR_VERSION = 18, 20, 9  # tf2onnx ends at 18, and Gelu begins at 20.
EXACT_SHARE, MOST_EXACT = 1 / 6, 500_000  # Of the weights, where the others are stored as int8.
MARK = "PreventGradient"  # An operator that carries a text, and that no model uses.

Written = Callable[[onnx_blocks.Writer, str], str]  # Adds a layer's nodes, and gives their output.

logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)


def to_onnx(model: keras.Model, int8: bool = False, small: bool = False) -> onnx.ModelProto:
    """`model` takes `pixels`, or a dict of features, and gives a dict.

    Args:
        int8: Whether a transformer's blocks multiply in int8.
        small: Whether the other large kernels are stored as int8. They still run in float32.
    """
    marks: list[Written] = []

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        if not (written := _by_hand(layer, x, int8)):
            return layer(x, **kwargs)
        marks.append(written)
        return _Mark(len(marks) - 1)(x)

    marked = rewritten(for_converters(model), call)
    kernels = {f"kernel_{i}": w for i, w in enumerate(marked.weights) if w.name == "kernel"}
    converted = _convert(marked, kernels)
    graph, op = converted.graph, onnx_blocks.Writer(converted.graph)
    exact = set(map(id, sensitive_kernels(model) + _smallest([*kernels.values()])))
    for name, kernel in kernels.items():
        is_small = small and id(kernel) not in exact
        op.alias(name, op.as_int8(kernel.numpy()) if is_small else kernel.numpy())
    for node in graph.node:
        if node.op_type != MARK:
            op.nodes.append(node)
            continue
        written = marks[int(helper.get_node_attr_value(node, "message"))]
        op.alias(node.output[0], written(op, node.input[0]))
    _replace(graph.node, op.nodes)
    _replace(graph.input, [each for each in graph.input if each.name not in kernels])
    _replace(converted.opset_import, [helper.make_opsetid("", OPSET)])
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "pictures"
    converted.ir_version = IR_VERSION
    return converted


def _by_hand(layer: keras.Layer, example: Tensor, int8: bool) -> Written | None:
    if isinstance(layer, TransformerBlock):
        is_rounded = int8 and layer.name not in SENSITIVE
        product = onnx_blocks.int8_product if is_rounded else onnx_blocks.float_product
        return lambda op, x: onnx_blocks.write_block(op, layer, x, example.shape[1], product)
    # In pieces, these would each break a run of convolutions in ONNX Runtime's own layout.
    activation = layer.activation if isinstance(layer, keras.layers.Activation) else None
    if activation is keras.activations.hard_sigmoid:
        return _hard_sigmoid
    if activation is keras.activations.hard_silu:
        return lambda op, x: op("Mul", x, _hard_sigmoid(op, x))
    return None


def _hard_sigmoid(op: onnx_blocks.Writer, x: str) -> str:
    return op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


def _smallest(kernels: list[keras.Variable]) -> list[keras.Variable]:
    """Rounding a narrow or a depthwise convolution saves the least room, and harms the most."""
    kernels = sorted(kernels, key=lambda kernel: math.prod(kernel.shape))
    totals = np.cumsum([0, *(math.prod(kernel.shape) for kernel in kernels)])
    is_exact = totals[1:] <= min(EXACT_SHARE * totals[-1], MOST_EXACT)
    return list(itertools.compress(kernels, is_exact))


def _replace(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)


def _convert(model: keras.Model, kernels: dict[str, keras.Variable]) -> onnx.ModelProto:
    """The `kernels` become inputs."""

    inputs = by_name(model.input) | kernels

    def forward(*values: Tensor) -> dict[str, Tensor]:
        own = dict(zip(inputs, values, strict=True))
        with keras.StatelessScope([(kernel, own.pop(name)) for name, kernel in kernels.items()]):
            return model(own.get("pixels", own), training=False)

    signature = [tf.TensorSpec(each.shape, each.dtype, name) for name, each in inputs.items()]
    function = tf.function(forward, autograph=False)
    handlers: dict[str, Any] = {MARK: (lambda *_: None, []), "Erfc": (_erfc, [])}
    converted, _ = tf2onnx.convert.from_function(
        function, signature, CONVERTED_OPSET, custom_op_handlers=handlers
    )
    # It takes a tensor that a layer keeps, as `Normalization` does, for one more input.
    graph, captures = converted.graph, function.get_concrete_function(*signature).graph.captures
    kept = {inner.name: outer for outer, inner in captures}
    for name in (each.name for each in graph.input if each.name in kept):
        graph.initializer.append(numpy_helper.from_array(kept[name].numpy(), name))
    _replace(graph.input, [each for each in graph.input if each.name not in kept])
    return converted


def _erfc(graph: Any, node: Any, name: str, _: Any) -> None:
    """TensorFlow writes GELU with it, and ONNX has only erf."""
    one = graph.make_const(f"{name}/one", np.float32(1))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


class _Mark(keras.Layer):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.built = True

    def call(self, tokens: Tensor) -> Tensor:
        return tf.raw_ops.PreventGradient(input=tokens, message=str(self.number))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def save_onnx(model: keras.Model, path: Path, int8: bool) -> None:
    """With its weights in a file beside `path`, so that their size has no limit."""
    onnx.save(to_onnx(model, int8), path, save_as_external_data=True, location="weights")
