"""Quantising an ONNX graph to int8, with standard operators and no calibration data.

Weights get a scale for each output. Activations get one for each token, when the graph runs, so
no token's rounding depends on another's.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

_Floats = NDArray[np.float32]

_TINY = np.float32(1e-30)  # the scale of a vector of zeros
# Activations that are hardly ever negative get a low zero point, and so nearly a bit more. Their
# least scale is the one at which it reaches their minimum.
_ONE_SIDED = {"Relu": (0, _TINY), "Gelu": (24, np.float32(0.171 / 24))}
_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0}
_MIGRATION = 0.6  # SmoothQuant's strength: between the best for MiniLM and for DistilBERT


def quantise(model: ir.Model, keep: Container[ir.Node] = ()) -> ir.Model:
    """Turn a float32 model's linear layers and embeddings into int8, in place, and return it.

    Those are the `MatMul`, `Gemm` and `Gather` nodes of the main graph that read a constant
    matrix. The model must have opset 18 or later. Its inputs and outputs stay as they are.

    Args:
        keep: Nodes to leave in float32.
    """
    editor, by_input = _Editor(model.graph), defaultdict(list)
    for node in [node for node in model.graph if node not in keep]:
        if layer := _as_linear(node):
            by_input[node.inputs[0]].append(layer)
        elif node.op_type == "Gather":
            editor.replace_embedding(node)
        elif node.op_type == "Gelu":  # quicker, and off by far less than the rounding after it
            node.attributes["approximate"] = ir.AttrString("approximate", "tanh")
    for layers in by_input.values():
        editor.replace_linears(layers)
    return RemoveUnusedNodesPass()(model).model


def quantise_weight(weight: _Floats) -> tuple[NDArray[np.int8], _Floats]:
    """Return [inputs, outputs] as integers that no processor overflows with, and [outputs] scales.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, which saturate. An
    input is at most 255, so neighbouring weights may sum to 128: here to 127, before both round.
    That keeps more precision than the usual 7 bits for each.
    """
    largest, pairs = np.abs(weight).max(0), np.abs(weight[:-1] + weight[1:]).max(0, initial=0)
    scales = np.maximum(np.maximum(largest, pairs) / 127, _TINY)
    return np.rint(weight / scales).astype(np.int8), scales


def _smoothing(source: Any, weights: Sequence[_Floats]) -> tuple[float, ...]:
    """Return a factor for each channel of a layer norm's output; none for another `source`.

    A few channels are many times larger than the rest, and would set every token's scale. They
    are divided by their factor, and the weights that read them are multiplied by it (SmoothQuant,
    arXiv 2211.10438). Their size is judged from the norm's own gain and bias, which on three
    models halved the error as well as measuring it did.
    """
    if source is None or source.op_type != "LayerNormalization":
        return ()
    gain, *bias = (_array(value) for value in source.inputs[1:] if value is not None)
    if gain is None or any(each is None for each in bias):
        return ()
    size = 3 * np.abs(gain) + sum(map(np.abs, bias)) + 1e-9
    ratio = size / (np.linalg.norm(np.hstack(weights), axis=1) + 1e-9)
    return tuple(np.maximum(ratio / np.median(ratio), 1) ** _MIGRATION)


class _Linear(NamedTuple):
    node: Any
    weight: ir.Value
    is_transposed: bool

    def matrix(self) -> _Floats:
        """Return the weight as [inputs, outputs]."""
        return _array(self.weight).T if self.is_transposed else _array(self.weight)


def _as_linear(node: Any) -> _Linear | None:
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    stated = {name: each.value for name, each in node.attributes.items()}
    weight, is_transposed = node.inputs[1], bool(stated.get("transB"))
    if _swaps_two_axes(source := weight.producer()):  # as tracing leaves a shared weight
        weight, is_transposed = source.inputs[0], not is_transposed
    is_plain = all(stated.get(name, usual) == usual for name, usual in _PLAIN_GEMM.items())
    return _Linear(node, weight, is_transposed) if is_plain and _is_matrix(weight) else None


class _Editor:
    """Replaces a graph's nodes. A matrix that several of them share is stored once."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._pending = graph, list[ir.Node]()
        self._names = (f"int8_{number}" for number in count())
        self._weights: dict[Any, list[ir.Value]] = {}
        self._table = cache(self._add_table)

    def replace_linears(self, layers: Sequence[_Linear]) -> None:
        """Replace linear layers that read the same input, which is quantised once."""
        op, x = self._op, layers[0].node.inputs[0]
        factors = _smoothing(x.producer(), [layer.matrix() for layer in layers])
        flat, axes = op("Flatten", x, axis=-1), op("Shape", x, end=-1)
        if factors:
            flat = op("Mul", flat, 1 / np.array(factors, np.float32))
        tokens, token_scales, zero_point = self._add_tokens(flat, x.producer())
        for layer in layers:
            integers, scales, width = self._weight(layer, factors)
            y = op("MatMulInteger", tokens, integers, zero_point)
            # One scale at a time: ONNX Runtime would fuse a product of both with the bias, and
            # then apply the tokens' scales to the bias too.
            y = op("Mul", op("DequantizeLinear", y, token_scales, axis=0), scales)
            y, bias = op("Reshape", y, op("Concat", axes, width, axis=0)), layer.node.inputs[2:]
            self._replace(layer.node, op("Add", y, *bias) if any(bias) else y)

    def replace_embedding(self, node: Any) -> None:
        op, (table, ids) = self._op, node.inputs
        if _is_matrix(table) and node.attributes.get_int("axis", 0) == 0:
            rows, scales = (op("Gather", each, ids) for each in self._table(table))
            self._replace(node, op("Mul", op("Cast", rows, to=ir.DataType.FLOAT), scales))

    def _add_tokens(self, x: ir.Value, source: ir.Node | None) -> tuple[ir.Value, ...]:
        """Quantise [tokens, width]. Return it as uint8, its [tokens] scales and its zero point."""
        op, kind = self._op, source.op_type if source else ""
        zero, least = _ONE_SIDED.get(kind, (128, _TINY))
        ends = {"ReduceMax": 255 - zero} | ({} if kind in _ONE_SIDED else {"ReduceMin": -zero})
        needed = [op("Div", op(k, x, [1], keepdims=0), np.float32(v)) for k, v in ends.items()]
        scales, zero_point = op("Max", *needed, least), self._constant(np.uint8(zero))
        zero_points = op("Expand", zero_point, op("Shape", scales))
        return op("QuantizeLinear", x, scales, zero_points, axis=0), scales, zero_point

    def _weight(self, layer: _Linear, factors: tuple[float, ...]) -> list[ir.Value]:
        """Return a layer's integers, their scales and the number of those."""
        if (key := (layer.weight, layer.is_transposed, factors)) not in self._weights:
            smoothed = layer.matrix() * np.array(factors or [1], np.float32)[:, None]
            integers, scales = quantise_weight(smoothed)
            self._weights[key] = list(map(self._constant, (integers, scales, [len(scales)])))
        return self._weights[key]

    def _add_table(self, table: ir.Value) -> list[ir.Value]:
        matrix = _array(table)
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


def _array(value: ir.Value) -> Any:
    """Return a constant's content; None for any other value."""
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_matrix(value: ir.Value) -> bool:
    array = _array(value)
    return array is not None and array.dtype == np.float32 and array.ndim == 2


def _swaps_two_axes(node: Any) -> bool:
    if node is None or node.op_type != "Transpose":
        return False
    return tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
