"""Quantising an ONNX graph to int8, with standard operators and no calibration data.

Weights get a scale for each output. Activations get one for each token, when the graph runs, so
no token's rounding depends on another's.
"""

from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

_TINY = np.float32(1e-30)  # the scale of a vector of zeros
# Activations that are hardly ever negative get a low zero point, and so nearly a bit more. Their
# least scale is the one at which it reaches their minimum.
_ONE_SIDED = {"Relu": (0, _TINY), "Gelu": (24, np.float32(0.171 / 24))}
_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0}


def quantise(model: ir.Model) -> ir.Model:
    """Turn a float32 model's linear layers and embeddings into int8, in place, and return it.

    Those are the `MatMul`, `Gemm` and `Gather` nodes of the main graph that read a constant
    matrix. The model must have opset 18 or later. Its inputs and outputs stay as they are.
    """
    editor = _Editor(model.graph)
    for node in list(model.graph):
        if node.op_type in ("MatMul", "Gemm"):
            editor.replace_linear(node)
        elif node.op_type == "Gather":
            editor.replace_embedding(node)
        elif node.op_type == "Gelu":  # quicker, and off by far less than the rounding after it
            node.attributes["approximate"] = ir.AttrString("approximate", "tanh")
    return RemoveUnusedNodesPass()(model).model


def quantise_weight(weight: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return [inputs, outputs] as integers that no processor overflows with, and [outputs] scales.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, which saturate. An
    input is at most 255, so neighbouring weights may sum to 128: here to 127, before both round.
    That keeps more precision than the usual 7 bits for each.
    """
    largest, pairs = np.abs(weight).max(0), np.abs(weight[:-1] + weight[1:]).max(0, initial=0)
    scales = np.maximum(np.maximum(largest, pairs) / 127, _TINY)
    return np.rint(weight / scales).astype(np.int8), scales


class _Tokens(NamedTuple):
    """A linear layer's quantised input."""

    integers: ir.Value  # [tokens, width], uint8
    scales: ir.Value  # [tokens]
    zero_point: ir.Value
    axes: ir.Value  # the shape that it had, without the width


class _Editor:
    """Replaces nodes. An input or a matrix that several of them share is quantised once."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._pending = graph, list[ir.Node]()
        self._names = (f"int8_{number}" for number in count())
        self._tokens = cache(self._add_tokens)
        self._weight = cache(self._add_weight)
        self._table = cache(self._add_table)

    def replace_linear(self, node: Any) -> None:
        op, (x, weight, *bias) = self._op, node.inputs
        is_transposed = bool(node.attributes.get_int("transB", 0))
        if _swaps_two_axes(source := weight.producer()):  # as tracing leaves a shared weight
            weight, is_transposed = source.inputs[0], not is_transposed
        stated = {name: each.value for name, each in node.attributes.items()}
        if not _is_matrix(weight) or any(stated.get(k, v) != v for k, v in _PLAIN_GEMM.items()):
            return
        tokens, (integers, scales, width) = self._tokens(x), self._weight(weight, is_transposed)
        y = op("MatMulInteger", tokens.integers, integers, tokens.zero_point)
        # One scale at a time: ONNX Runtime would fuse a product of both with the bias, and then
        # apply the tokens' scales to the bias too.
        y = op("Mul", op("DequantizeLinear", y, tokens.scales, axis=0), scales)
        y = op("Reshape", y, op("Concat", tokens.axes, width, axis=0))
        self._replace(node, op("Add", y, *bias) if bias else y)

    def replace_embedding(self, node: Any) -> None:
        op, (table, ids) = self._op, node.inputs
        if _is_matrix(table) and node.attributes.get_int("axis", 0) == 0:
            rows, scales = (op("Gather", each, ids) for each in self._table(table))
            self._replace(node, op("Mul", op("Cast", rows, to=ir.DataType.FLOAT), scales))

    def _add_tokens(self, x: ir.Value) -> _Tokens:
        op, source = self._op, getattr(x.producer(), "op_type", "")
        zero, least = _ONE_SIDED.get(source, (128, _TINY))
        flat = op("Flatten", x, axis=-1)
        ends = {"ReduceMax": 255 - zero} | ({} if source in _ONE_SIDED else {"ReduceMin": -zero})
        needed = [op("Div", op(k, flat, [1], keepdims=0), np.float32(v)) for k, v in ends.items()]
        scales, zero_point = op("Max", *needed, least), self._constant(np.uint8(zero))
        zero_points = op("Expand", zero_point, op("Shape", scales))
        integers = op("QuantizeLinear", flat, scales, zero_points, axis=0)
        return _Tokens(integers, scales, zero_point, op("Shape", x, end=-1))

    def _add_weight(self, weight: ir.Value, is_transposed: bool) -> list[ir.Value]:
        matrix = _tensor(weight).numpy()
        integers, scales = quantise_weight(matrix.T if is_transposed else matrix)
        return [self._constant(each) for each in (integers, scales, [len(scales)])]

    def _add_table(self, table: ir.Value) -> list[ir.Value]:
        matrix = _tensor(table).numpy()
        scales = np.maximum(np.abs(matrix).max(1, keepdims=True) / 127, _TINY)
        return [self._constant(each) for each in (np.rint(matrix / scales).astype(np.int8), scales)]

    def _op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Make a node for the next replacement. Inputs that are not values become constants."""
        values = [x if isinstance(x, ir.Value) else self._constant(x) for x in inputs]
        output = ir.Value(name=next(self._names))
        self._pending.append(ir.node(kind, values, attributes, outputs=[output], name=output.name))
        return output

    def _constant(self, array: Any) -> ir.Value:
        value = ir.val(next(self._names), const_value=ir.tensor(np.asarray(array, order="C")))
        self._graph.register_initializer(value)
        return value

    def _replace(self, node: ir.Node, output: ir.Value) -> None:
        new, self._pending = self._pending, []
        ir.convenience.replace_nodes_and_values(
            self._graph, node, [node], new, node.outputs, [output]
        )


def _tensor(value: ir.Value) -> Any:
    return ir.convenience.get_const_tensor(value)


def _is_matrix(value: ir.Value) -> bool:
    tensor = _tensor(value)
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2


def _swaps_two_axes(node: Any) -> bool:
    if node is None or node.op_type != "Transpose":
        return False
    return tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
