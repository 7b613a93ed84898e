"""Writing a model as an ONNX graph, and quantising that."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from snugfit.core.errors import UserError, first_line
from snugfit.models.heads.classifier import Headed
from snugfit.models.onnx.padded import Padded

_OPSET = 20  # the first with GELU


def write_graph(path: Path, model: Headed, has_segments: bool, is_answerer: bool) -> None:
    """Export a model with `transformers`' input and output names, for any batch size and length."""
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * has_segments
    example = tuple(torch.full((2, 9), value) for value in (5, 1, 0)[: len(names)])
    try:
        with _quiet():
            program = torch.onnx.export(
                Padded(model).eval(),
                example,
                input_names=names,
                output_names=["start_logits", "end_logits"] if is_answerer else ["logits"],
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
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def quantise(source: Path, target: Path) -> None:
    """Quantise weights to int8, with a scale for each output, and activations at run time."""
    from onnxruntime.quantization import quantize_dynamic

    with _quiet():
        # Without VNNI, x86 overflows in a sum of two products unless weights keep to 7 bits.
        quantize_dynamic(source, target, ["MatMul", "Gather"], per_channel=True, reduce_range=True)


@contextmanager
def _quiet() -> Iterator[None]:
    root = logging.getLogger()
    before, handlers = root.manager.disable, list(root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
        root.handlers[:] = handlers  # the quantiser sets up the root logger
