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
MAX_WEIGHT = 63


class Writer:
    """Collects nodes. Each takes and gives tensors by name, and an array becomes a constant."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"written/{number}" for number in itertools.count())

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(1, operator, *inputs, **attributes)[0]

    def many(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        outputs = list(itertools.islice(self._names, count))
        self.nodes.append(helper.make_node(operator, names, outputs, outputs[0], **attributes))
        return outputs

    def alias(self, name: str, x: Any) -> None:
        self("Identity", x)
        self.nodes[-1].output[0] = name

    def as_int8(self, kernel: np.ndarray) -> str:
        whole, steps = _quantized(kernel, 127)
        return self("Mul", self("Cast", whole, to=onnx.TensorProto.FLOAT), steps)

    def _constant(self, array: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return name


WriteProduct = Callable[[Writer, str, np.ndarray, np.ndarray], str]


def float_product(op: Writer, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
    return op("Gemm", x, kernel, bias)


def int8_product(op: Writer, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
    """Each token has its own scale. With one for all, SigLIP's few huge ones ruin the rest."""
    peaks = op("Max", op("ReduceMax", op("Abs", x), [1]), np.float32(1e-12))
    rounded, step, zero = op.many(3, "DynamicQuantizeLinear", op("Div", x, peaks))
    weights, steps = _quantized(kernel, MAX_WEIGHT)
    sums = op("Cast", op("MatMulInteger", rounded, weights, zero), to=onnx.TensorProto.FLOAT)
    return op("Add", op("Mul", op("Mul", sums, op("Mul", step, steps)), peaks), bias)


def _quantized(kernel: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers up to `largest`, and the step of each output channel."""
    steps = np.abs(kernel).reshape(-1, kernel.shape[-1]).max(axis=0).clip(1e-20) / largest
    return np.rint(kernel / steps).astype(np.int8), steps


def write_block(
    op: Writer, block: TransformerBlock, tokens: str, length: int, product: WriteProduct
) -> str:
    width = block.query.units
    heads, depth = block.num_heads, width // block.num_heads

    def normalized(x: str, norm: keras.Layer) -> str:
        return op("LayerNormalization", x, *norm.get_weights(), epsilon=norm.epsilon)

    def scaled(dense: keras.Layer, gain: Any = 1) -> list[np.ndarray]:
        return [weight * np.asarray(gain, np.float32) for weight in dense.get_weights()]

    x = op("Reshape", tokens, [-1, width])
    parts = scaled(block.query, depth**-0.5), scaled(block.key), scaled(block.value)
    joined = map(np.hstack, zip(*parts, strict=True))
    all_three = product(op, normalized(x, block.attention_norm), *joined)
    by_head = op("Reshape", all_three, [-1, length, 3 * heads, depth])
    query, key, value = op.many(3, "Split", by_head, axis=2, num_outputs=3)
    query, value = (op("Transpose", part, perm=[0, 2, 1, 3]) for part in (query, value))
    attention = op("Softmax", op("MatMul", query, op("Transpose", key, perm=[0, 2, 3, 1])))
    attended = op("Transpose", op("MatMul", attention, value), perm=[0, 2, 1, 3])
    merge = scaled(block.merge, block.attention_scale.gain)
    x = op("Add", x, product(op, op("Reshape", attended, [-1, width]), *merge))

    hidden = product(op, normalized(x, block.mlp_norm), *scaled(block.expand))
    if block.gated:
        gate, hidden = op.many(2, "Split", hidden, axis=1, num_outputs=2)
        hidden = op("Mul", op("Mul", gate, op("Sigmoid", gate)), hidden)
    else:
        hidden = op("Gelu", hidden, approximate="none" if block.activation == "gelu" else "tanh")
    x = op("Add", x, product(op, hidden, *scaled(block.contract, block.mlp_scale.gain)))
    return op("Reshape", x, [-1, length, width])
