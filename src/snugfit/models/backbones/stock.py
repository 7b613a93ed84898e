"""The fallback for other architectures: their `transformers` module, run on length groups."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.core.packed import Packed, Padding
from snugfit.models.config import position_limit
from snugfit.models.ops.grouped_attention import groups_of
from snugfit.models.ops.primitives import with_rows


def padded_inputs(batch: Packed, config: Any) -> Iterator[dict[str, Tensor]]:
    """Yield the model's padded keyword arguments for each group of the batch's layout, in order.

    A group whose width was rounded up past the model's last position is cut back to that.
    """
    padding, pad, limit = batch.layout.keys, config.pad_token_id, position_limit(config)
    inputs = {
        "input_ids": batch.tokens[padding.sources].masked_fill(~padding.real, pad),
        "attention_mask": padding.real.long(),
    }
    if batch.segments is not None:
        inputs["token_type_ids"] = batch.segments[padding.sources] * padding.real
    for group in zip(*(groups_of(slots, padding) for slots in inputs.values()), strict=True):
        yield {name: slots[:, :limit] for name, slots in zip(inputs, group, strict=True)}


def unpad(groups: Iterable[Tensor], padding: Padding) -> Tensor:
    """Gather [tokens, ...] from one [sequences, width or less, ...] for each group."""
    slots = [
        with_rows(group.transpose(0, 1), width).transpose(0, 1).flatten(0, 1)
        for group, (_, width) in zip(groups, padding.shapes, strict=True)
    ]
    return torch.cat(slots).index_select(0, padding.slots)


def unpadded_inputs(batch: Packed) -> Iterator[dict[str, Tensor]]:
    """Yield the model's keyword arguments for each run of equal-length sequences, unpadded."""
    inputs = {"input_ids": batch.tokens, "attention_mask": torch.ones_like(batch.tokens)}
    if batch.segments is not None:
        inputs["token_type_ids"] = batch.segments
    start = 0
    for length, run in groupby(batch.lengths):
        end = start + length * len(list(run))
        yield {name: values[start:end].view(-1, length) for name, values in inputs.items()}
        start = end


def token_states(model: Any) -> Callable[[Packed, bool], Tensor]:
    """Build a function that gives a masked LM's output-layer inputs at a batch's read positions.

    Raises:
        ValueError: If the logits are not simply that layer's output.
    """
    decoder = model.get_output_embeddings()
    if not isinstance(decoder, nn.Linear) or not gives_logits(model, decoder):
        raise ValueError("its logits do not come straight from one linear layer")

    def states(batch: Packed, _training: bool) -> Tensor:
        received: list[Tensor] = []

        def intercept(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            received.append(inputs[0].flatten(0, 1))
            return inputs[0][:, :0]  # so that no logits are worked out

        # Pre-training rows are nearly all of one length, so there is nothing to gain by padding.
        with decoder.register_forward_pre_hook(intercept):
            for inputs in unpadded_inputs(batch):
                model(**inputs)
        return torch.cat(received)[batch.reads]

    return states


def ignores_padding(model: Any) -> bool:
    """Test whether padding on the right leaves a model's logits unchanged.

    Not so for one that reads the last slot (XLNet), or mixes tokens outside attention (FNet,
    ConvBERT).
    """
    if model.config.pad_token_id is None:
        return False
    alone, padded = _probe(model), _probe(model, padding=8)
    padded = padded[:, : alone.shape[1]]  # of a tagger, those of the real tokens
    return bool((alone - padded).abs().max() <= 1e-4 * alone.abs().max())


def gives_logits(model: Any, layer: nn.Linear) -> bool:
    """Test whether `layer` outputs the model's logits, with nothing picked or pooled after it."""
    outputs: list[Tensor] = []
    with layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)):
        logits = _probe(model)
    return len(outputs) == 1 and torch.equal(outputs[0], logits)


@torch.no_grad()
def _probe(model: Any, padding: int = 0) -> Tensor:
    """Return the logits of one synthetic row, and leave the model in evaluation mode."""
    pad, end = model.config.pad_token_id, getattr(model.config, "eos_token_id", None)
    ordinary = [token for token in range(4, 16) if token not in (pad, end)][:7]
    row = [*ordinary, end if isinstance(end, int) else ordinary[0]]  # BART reads its end token
    tokens = torch.tensor([row + [pad] * padding], device=model.device)
    mask = torch.tensor([[1] * len(row) + [0] * padding], device=model.device)
    return logits_of(model.eval()(input_ids=tokens, attention_mask=mask))


def logits_of(output: Any) -> Tensor:
    """Return an output's logits, or a bare encoder's states. A QA model's two are stacked."""
    if "start_logits" in output:
        return torch.stack([output.start_logits, output.end_logits], -1)
    return output.logits if "logits" in output else output.last_hidden_state
