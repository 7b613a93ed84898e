"""T5 as two ONNX graphs: the encoder, and one step of the decoder over cached keys and values.

They are built node by node, so that no step copies the cache. `docs/generation.md`
lists their inputs and outputs.
"""

import hashlib
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from snugfit.core.errors import UserError
from snugfit.models.backbones import t5
from snugfit.models.onnx.int8 import quantise
from snugfit.models.onnx.t5_runner import DECODER, ENCODER

_OPSET, _IR_VERSION = 20, 10
_WEIGHTS = "weights.onnx_data"
_SMALLEST_STORED = 1024  # bytes: shape inference reads smaller tensors, and only from the graph
_FLOAT, _INT, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
_GELU = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}
_HIDDEN = np.float32(-np.inf)


def write_graphs(folder: Path, model: Any, int8: bool) -> None:
    """Write a stock T5 model's two graphs, and the file of weights that they share."""
    graphs = {ENCODER: _encoder_graph(model), DECODER: _decoder_graph(model, balanced=int8)}
    _save(folder, {name: quantise(graph) if int8 else graph for name, graph in graphs.items()})


def _encoder_graph(model: Any) -> ir.Model:
    """Map rows of one length to the keys and values of every layer's cross-attention."""
    net = _Stack(model.encoder, "length")
    positions = net.op("Range", 0, net.op("Gather", net.shape, 1), 1)
    bias = net.position_bias(net.op("Sub", positions, net.op("Unsqueeze", positions, [1])))
    for own, last in (block.layer for block in model.encoder.block):
        query, key, value = net.project(own)
        weights = net.op("Softmax", net.op("Add", net.scores(query, key), bias))
        net.add_attended(net.op("MatMul", weights, value), own.SelfAttention)
        net.add_feed_forward(last)
    crossing = [block.layer[1].EncDecAttention for block in model.decoder.block]
    states = net.normed(model.encoder.final_layer_norm)
    projected = net.linear(states, *(part for layer in crossing for part in (layer.k, layer.v)))
    net.output("key_values", net.unflatten(projected, -1))
    return net.model("encoder")


def _decoder_graph(model: Any, balanced: bool) -> ir.Model:
    """Map one token for each beam to logits, and to keys and values for the caller to store.

    Args:
        balanced: Whether to rescale the output layer's inputs so that all have weights of one size.
            A few of them are a hundred times the others and have tiny weights, which would
            otherwise cause most of the error in int8.
    """
    net, config = _Stack(model.decoder, "beams"), model.config
    op, cached = net.op, {"target": "slots", "source": "length"}
    mask = net.input("target_mask", _BOOL, "rows", 1, "beams", "slots_and_beams")
    bias = net.position_bias(net.input("distances", _INT, 1, "slots_and_beams"))
    bias = op("Where", mask, bias, _HIDDEN)
    mask = net.input("source_mask", _BOOL, "rows", 1, 1, "length")
    source_bias, new = op("Where", mask, np.float32(0), _HIDDEN), list[ir.Value]()
    for depth, (own, cross, last) in enumerate(block.layer for block in model.decoder.block):
        keys, values, source_keys, source_values = (
            net.input(f"{side}_{kind}.{depth}", _FLOAT, "rows", config.num_heads, size, config.d_kv)
            for side, size in cached.items()
            for kind in ("keys", "values")
        )
        query, key, value = net.project(own)
        new += key, value
        scores = op("Concat", net.scores(query, keys), net.scores(query, key), axis=3)
        sizes = op("Concat", *(op("Shape", x, start=2, end=3) for x in (keys, key)), axis=0)
        earlier, latest = net.split(op("Softmax", op("Add", scores, bias)), 2, sizes, axis=3)
        attended = op("Add", op("MatMul", earlier, values), op("MatMul", latest, value))
        net.add_attended(attended, own.SelfAttention)

        query = net.by_head(net.linear(net.normed(cross.layer_norm), cross.EncDecAttention.q))
        weights = op("Softmax", op("Add", net.scores(query, source_keys), source_bias))
        net.add_attended(op("MatMul", weights, source_values), cross.EncDecAttention)
        net.add_feed_forward(last)
    net.output("logits", _logits(net, model, balanced))
    joined = op("Transpose", op("Concat", *new, axis=1), perm=[0, 2, 1, 3])
    net.output("key_values", net.unflatten(joined, -1))
    return net.model("decoder")


def _logits(net: "_Stack", model: Any, balanced: bool) -> ir.Value:
    weight, scale = model.lm_head.weight, np.float32(t5.output_scale(model.config))
    if balanced:
        sizes = weight.square().mean(0).sqrt().clamp_min(1e-12)
        weight, scale = weight / sizes, sizes * float(scale)
    states = net.op("Mul", net.normed(model.decoder.final_layer_norm), scale)
    return net.unflatten(net.op("Gemm", states, weight, transB=1), -1)


def _save(folder: Path, graphs: dict[str, ir.Model]) -> None:
    """Write graphs by file name, with one file of weights that holds equal tensors only once."""
    equal = defaultdict[tuple[Any, ...], list[Any]](list)
    for value in (x for model in graphs.values() for x in model.graph.initializers.values()):
        if (array := np.asarray(value.const_value)).nbytes >= _SMALLEST_STORED:
            equal[array.shape, array.dtype, hashlib.sha256(array.data).digest()].append(value)
    tensors = [values[0].const_value for values in equal.values()]
    stored = ir.external_data.convert_tensors_to_external(tensors, folder, _WEIGHTS)
    for values, tensor in zip(equal.values(), stored, strict=True):
        for value in values:
            value.const_value = tensor
    for name, model in graphs.items():
        ir.save(model, folder / name)


class _Stack:
    """The graph of an encoder or a decoder, while it is built.

    Attributes:
        shape: That of `input_ids`.
        hidden: [tokens, width]. The residual stream so far.
    """

    def __init__(self, stack: Any, second_axis: str) -> None:
        self._stack, self._axes, self._numbers = stack, ("rows", second_axis), count()
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET})
        tokens = self.input("input_ids", _INT, *self._axes)
        self.shape = self.op("Shape", tokens)
        self.hidden = self.op("Gather", stack.embed_tokens.weight, self.op("Reshape", tokens, [-1]))

    def position_bias(self, distances: ir.Value) -> ir.Value:
        """Map key position minus query position, [...], to the bias, [heads, ...]."""
        far = self._stack.config.relative_attention_max_distance  # from here on, one bucket
        table = t5.position_bias(self._stack, torch.arange(-far, far + 1)).t()
        places = self.op("Add", self.op("Clip", distances, -far, far), far)
        return self.op("Gather", table, places, axis=1)

    def normed(self, norm: Any) -> ir.Value:
        op, x = self.op, self.hidden
        mean = op("ReduceMean", op("Pow", x, np.float32(2)), [-1])
        root = op("Sqrt", op("Add", mean, np.float32(norm.variance_epsilon)))
        return op("Mul", op("Div", x, root), norm.weight)

    def linear(self, x: ir.Value, *layers: Any) -> ir.Value:
        """Apply linear layers in one product, which has their outputs side by side."""
        weight = torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight
        return self.op("Gemm", x, weight, transB=1)

    def project(self, own: Any) -> list[ir.Value]:
        """Make self-attention's queries, keys and values, [rows, heads, tokens, head width]."""
        layer = own.SelfAttention
        joined = self.linear(self.normed(own.layer_norm), layer.q, layer.k, layer.v)
        return self.split(self.by_head(joined), 3, [layer.n_heads] * 3, axis=1)

    def scores(self, query: ir.Value, key: ir.Value) -> ir.Value:
        return self.op("MatMul", query, self.op("Transpose", key, perm=[0, 1, 3, 2]))

    def add_attended(self, attended: ir.Value, layer: Any) -> None:
        joined = self.op("Flatten", self.op("Transpose", attended, perm=[0, 2, 1, 3]), axis=2)
        self.hidden = self.op("Add", self.hidden, self.linear(joined, layer.o))

    def add_feed_forward(self, last: Any) -> None:
        x, layer = self.normed(last.layer_norm), last.DenseReluDense
        if hasattr(layer, "wi"):
            inner = self._activate(self.linear(x, layer.wi))
        else:
            gate = self._activate(self.linear(x, layer.wi_0))
            inner = self.op("Mul", gate, self.linear(x, layer.wi_1))
        self.hidden = self.op("Add", self.hidden, self.linear(inner, layer.wo))

    def _activate(self, x: ir.Value) -> ir.Value:
        name = self._stack.config.dense_act_fn
        if name == "relu":
            return self.op("Relu", x)
        if name in _GELU:
            return self.op("Gelu", x, approximate=_GELU[name])
        if name in ("silu", "swish"):
            return self.op("Mul", x, self.op("Sigmoid", x))
        raise UserError(f"An export has no {name} activation. Predict with the model itself.")

    def by_head(self, x: ir.Value) -> ir.Value:
        heads = self.unflatten(x, -1, self._stack.config.d_kv)
        return self.op("Transpose", heads, perm=[0, 2, 1, 3])

    def unflatten(self, x: ir.Value, *last: int) -> ir.Value:
        """Reshape x to the axes of `input_ids`, and then these."""
        return self.op("Reshape", x, self.op("Concat", self.shape, last, axis=0))

    def split(self, x: ir.Value, parts: int, sizes: Any, axis: int) -> list[ir.Value]:
        return list(self._node("Split", (x, sizes), {"axis": axis}, parts).outputs)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node. Inputs that are tensors, arrays or integers become constants."""
        return self._node(kind, inputs, attributes, 1).outputs[0]

    def _node(self, kind: str, inputs: Any, attributes: dict[str, Any], outputs: int) -> ir.Node:
        values = [x if isinstance(x, ir.Value) else self._constant(x) for x in inputs]
        self._graph.append(node := ir.node(kind, values, attributes, num_outputs=outputs))
        return node

    def _constant(self, x: Any) -> ir.Value:
        array = np.asarray(x.detach() if isinstance(x, torch.Tensor) else x, order="C")
        value = ir.val(f"constant_{next(self._numbers)}", const_value=ir.tensor(array))
        self._graph.register_initializer(value)
        return value

    def input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        self._graph.inputs.append(value := ir.val(name, dtype, shape))
        return value

    def output(self, name: str, value: ir.Value) -> None:
        value.name, value.dtype, value.shape = name, _FLOAT, ir.Shape([*self._axes, None])
        self._graph.outputs.append(value)

    def model(self, name: str) -> ir.Model:
        self._graph.name = name
        return ir.Model(self._graph, ir_version=_IR_VERSION)
