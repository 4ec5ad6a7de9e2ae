"""A `TransformerBlock` in ONNX's own operators, in float32 or with int8 products."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import onnx
from onnx import helper, numpy_helper

from bcn_keras.layers.transformer_block import TransformerBlock

# Seven bits: AVX2 adds two products of bytes in 16 bits, which eight would overflow.
MAX_PRODUCT_WEIGHT = 63


class NodeWriter:
    """Collects ONNX nodes. Each takes and gives tensors by name, and an array becomes a constant.

    Attributes:
        graph: The graph that the constants are added to.
        nodes: The nodes so far. The caller puts them into the graph.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"written/{number}" for number in itertools.count())

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node with one output, and returns that output's name."""
        return self.many(1, operator, *inputs, **attributes)[0]

    def many(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Adds a node with `count` outputs, and returns their names."""
        names = [
            tensor if isinstance(tensor, str) else self._add_constant(np.asarray(tensor))
            for tensor in inputs
        ]
        outputs = list(itertools.islice(self._names, count))
        self.nodes.append(helper.make_node(operator, names, outputs, outputs[0], **attributes))
        return outputs

    def alias(self, name: str, tensor: Any) -> None:
        """Makes a tensor or an array available to other nodes under `name`."""
        self("Identity", tensor)
        self.nodes[-1].output[0] = name

    def as_int8(self, kernel: np.ndarray) -> str:
        """Stores a kernel as int8, and returns the name of the float32 tensor made from that."""
        integers, scales = _quantize(kernel, 127)
        return self("Mul", self("Cast", integers, to=onnx.TensorProto.FLOAT), scales)

    def _add_constant(self, array: np.ndarray) -> str:
        name = next(self._names)
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name


WriteProduct = Callable[[NodeWriter, str, np.ndarray, np.ndarray], str]


def float_product(op: NodeWriter, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
    """Writes `x @ kernel + bias` in float32, and returns the result's name."""
    return op("Gemm", x, kernel, bias)


def int8_product(op: NodeWriter, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
    """Writes `x @ kernel + bias` with the product in int8, and returns the result's name.

    Each token has its own scale. With one for all, SigLIP's few huge tokens ruin the rest.
    """
    peaks = op("Max", op("ReduceMax", op("Abs", x), [1]), np.float32(1e-12))
    rounded, input_scale, zero_point = op.many(3, "DynamicQuantizeLinear", op("Div", x, peaks))
    weights, weight_scales = _quantize(kernel, MAX_PRODUCT_WEIGHT)
    sums = op("MatMulInteger", rounded, weights, zero_point)
    sums = op("Cast", sums, to=onnx.TensorProto.FLOAT)
    rescaled = op("Mul", sums, op("Mul", input_scale, weight_scales))
    return op("Add", op("Mul", rescaled, peaks), bias)


def _quantize(kernel: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel as integers up to ±`largest`, and the scale of each output channel."""
    scales = np.abs(kernel).reshape(-1, kernel.shape[-1]).max(axis=0).clip(1e-20) / largest
    return np.rint(kernel / scales).astype(np.int8), scales


def write_block(
    op: NodeWriter, block: TransformerBlock, tokens: str, length: int, product: WriteProduct
) -> str:
    """Writes a block's nodes, and returns the name of its output.

    Args:
        op: The writer that collects the nodes.
        block: The block, with its weights.
        tokens: The name of its input, (batch, length, width).
        length: The number of tokens in a picture.
        product: `float_product` or `int8_product`, for the dense layers.
    """
    width = block.query.units
    x = op("Reshape", tokens, [-1, width])
    x = op("Add", x, _write_attention(op, block, x, length, product))
    x = op("Add", x, _write_feed_forward(op, block, x, product))
    return op("Reshape", x, [-1, length, width])


def _write_attention(
    op: NodeWriter, block: TransformerBlock, x: str, length: int, product: WriteProduct
) -> str:
    """Writes the attention's residual branch, on (batch · length, width) tokens.

    It uses plain operators, since ONNX Runtime's fused attention was no faster on a Zen 3.
    """
    width = block.query.units
    heads = block.num_heads
    depth = width // heads

    # One product gives the queries, the keys and the values.
    projections = [
        _scaled_weights(block.query, depth**-0.5),
        _scaled_weights(block.key),
        _scaled_weights(block.value),
    ]
    kernels, biases = zip(*projections, strict=True)
    normalized = _write_norm(op, x, block.attention_norm)
    projected = product(op, normalized, np.hstack(kernels), np.hstack(biases))
    by_head = op("Reshape", projected, [-1, length, 3 * heads, depth])
    query, key, value = op.many(3, "Split", by_head, axis=2, num_outputs=3)
    query = op("Transpose", query, perm=[0, 2, 1, 3])
    value = op("Transpose", value, perm=[0, 2, 1, 3])
    key = op("Transpose", key, perm=[0, 2, 3, 1])

    attention = op("Softmax", op("MatMul", query, key))
    attended = op("Transpose", op("MatMul", attention, value), perm=[0, 2, 1, 3])
    kernel, bias = _scaled_weights(block.merge, block.attention_scale.gain)
    return product(op, op("Reshape", attended, [-1, width]), kernel, bias)


def _write_feed_forward(
    op: NodeWriter, block: TransformerBlock, x: str, product: WriteProduct
) -> str:
    """Writes the feed-forward's residual branch, on (batch · length, width) tokens."""
    kernel, bias = _scaled_weights(block.expand)
    hidden = product(op, _write_norm(op, x, block.mlp_norm), kernel, bias)
    if block.gated:
        gate, hidden = op.many(2, "Split", hidden, axis=1, num_outputs=2)
        hidden = op("Mul", op("Mul", gate, op("Sigmoid", gate)), hidden)
    else:
        hidden = op("Gelu", hidden, approximate="none" if block.activation == "gelu" else "tanh")
    kernel, bias = _scaled_weights(block.contract, block.mlp_scale.gain)
    return product(op, hidden, kernel, bias)


def _write_norm(op: NodeWriter, x: str, norm: keras.Layer) -> str:
    return op("LayerNormalization", x, *norm.get_weights(), epsilon=norm.epsilon)


def _scaled_weights(dense: keras.Layer, gain: Any = 1) -> list[np.ndarray]:
    """Returns a dense layer's kernel and bias, each multiplied by `gain`."""
    return [weight * np.asarray(gain, np.float32) for weight in dense.get_weights()]
