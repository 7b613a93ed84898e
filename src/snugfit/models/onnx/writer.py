"""Writing a model as an ONNX graph, in float32 or int8."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import onnx_ir as ir
import torch

from snugfit.core.errors import UserError, first_line
from snugfit.models.heads.classifier import Headed
from snugfit.models.onnx.int8 import quantise
from snugfit.models.onnx.padded import Padded
from snugfit.models.onnx.runner import STATES

_OPSET = 20  # the first with GELU
_NORM = "LayerNormalization"
_OUTPUTS = {"qa": ["start_logits", "end_logits"], "embed": ["sentence_embedding"]}  # by head
_ONE_FILE = 1536 * 2**20  # bytes of weights; a protobuf message ends at 2 GB


def write_graph(
    path: Path, model: Headed, has_segments: bool, head: str, layer: int | None = None
) -> None:
    """Export a model with `transformers`' input and output names, for any batch size and length.

    The inputs of a classifier's `layer` get a name, by which `Graph` can ask for them too.
    """
    # DistilBERT's tokenizer gives token types, which its model does not take.
    has_segments &= "token_type_ids" in inspect.signature(model.hf_model.forward).parameters
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * has_segments
    example = tuple(torch.full((2, 9), value) for value in (5, 1, 0)[: len(names)])
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                Padded(model, layer).eval().requires_grad_(False),  # which traces sooner
                example,
                input_names=names,
                output_names=_OUTPUTS.get(head, ["logits"]) + [STATES] * (layer is not None),
                dynamic_shapes=[{0: "rows", 1: "length"}] * len(names),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot turn a {model.hf_model.config.model_type} model into ONNX: "
            f"{first_line(error.__cause__ or error)}.\nPredict with the model itself, or train "
            "one of the BERT family."
        ) from error
    assert program is not None
    if layer is not None:
        program.model.graph.outputs.pop()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    _keep_norms_unfused(program.model.graph)
    program.save(path)


def write_int8(source: Path, target: Path) -> None:
    """Quantise a written graph. The head, which is small and sensitive, stays in float32."""
    model = ir.load(source)
    head = set(takewhile(lambda node: node.op_type != _NORM, reversed(model.graph)))
    quantise(model, keep=head if len(head) < len(model.graph) else ())
    ir.external_data.load_to_model(model)  # what is left of a large source's file of weights
    size = sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value)
    ir.save(model, target, external_data=f"{target.name}.data" if size > _ONE_FILE else None)


def _keep_norms_unfused(graph: ir.Graph) -> None:
    """Write each residual `Add` before a layer norm as `Sum`, which means the same.

    ONNX Runtime would fuse it with the norm, into a kernel that is several times slower on a CPU.
    """
    for node in graph:
        if node.op_type == "Add" and _NORM in (x.op_type for x in node.successors()):
            node.op_type = "Sum"


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
