"""The entry point to a packed forward pass, for any architecture and head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.core.packed import Packed, PackedPair
from snugfit.models.backbones import bert, deberta, modernbert, t5
from snugfit.models.backbones.families import FAMILIES
from snugfit.models.backbones.layers import Layers
from snugfit.models.ops.cuda.graphs import Graphs


@dataclass
class Backbone:
    """A map from a batch to the final states of the tokens that it reads, [reads, width].

    Attributes:
        encode: Does the same for a batch as it is, given whether dropout is on. An encoder's also
            takes the `Layers` to run.
        graphs: Set while the model trains with CUDA graphs.
        frozen: Set while the outputs of its frozen layers are stored. Gives the layers above.
    """

    encode: Callable[..., Tensor]
    graphs: Graphs | None = None
    frozen: Callable[[Any], Layers] | None = None

    def __call__(self, batch: Packed | PackedPair, training: bool) -> Tensor:
        if self.frozen:
            return self.encode(batch, training, self.frozen(batch))
        if batch.bucketed is None:
            return self.encode(batch, training)
        if self.graphs and training and torch.is_grad_enabled():
            states = self.graphs.run(lambda inputs: self.encode(inputs, True), batch.bucketed)
        else:
            states = self.encode(batch.bucketed, training)
        return states[: len(batch.reads)]


def is_packed(config: Any) -> bool:
    """Return whether there is a packed forward pass for this architecture."""
    if config.model_type == deberta.MODEL_TYPE:
        return deberta.is_covered(config)
    if config.model_type in FAMILIES:
        return not getattr(config, "is_decoder", False)
    return config.model_type in ("modernbert", *t5.MODEL_TYPES)


def backbone_of(model: Any) -> Backbone:
    """Build the backbone of a model that `is_packed`. T5's reads all of its decoder's tokens."""
    kind = model.config.model_type
    if kind in t5.MODEL_TYPES:
        return Backbone(partial(t5.decode, model))
    if kind == "modernbert":
        return Backbone(partial(modernbert.encode, model.base_model))
    encoder = FAMILIES[kind].encoder(model.base_model)
    if kind == deberta.MODEL_TYPE:
        return Backbone(partial(deberta.encode, model.base_model, encoder))
    return Backbone(partial(bert.encode, encoder))
