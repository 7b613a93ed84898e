"""Sequence classifiers: a `transformers` model, run on packed batches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.core.packed import Packed
from snugfit.models.backbones import modernbert, stock
from snugfit.models.backbones.backbone import Backbone, backbone_of, is_packed
from snugfit.models.backbones.families import FAMILIES, apply_head
from snugfit.models.backbones.layers import Layers
from snugfit.models.ops.primitives import dropout


class Headed(nn.Module):
    """A model with a head that gives a logit for each label.

    Attributes:
        hf_model: The `transformers` model that owns every parameter.
        is_packed: Whether the forward pass is ours, and so there is a `backbone`.
    """

    is_packed = True
    backbone: Backbone

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.hf_model = model

    @property
    def output(self) -> nn.Linear | None:
        """The layer that gives the logits, if it is a linear one."""
        base = set(self.hf_model.base_model.modules())
        head = [x for x in self.hf_model.modules() if isinstance(x, nn.Linear) and x not in base]
        labels = self.hf_model.config.num_labels
        return head[-1] if head and head[-1].out_features == labels else None

    @property
    def has_bias(self) -> bool:
        return self.output is not None and self.output.bias is not None

    def set_bias(self, logits: Sequence[float]) -> None:
        if (output := self.output) is not None and self.has_bias:
            output.bias.data.copy_(torch.tensor(logits))


class Classifier(Headed):
    """A map from a batch that reads each sequence's first token to logits, [sequences, labels].

    Attributes:
        can_warm_start: Whether the logits are `output` applied to one vector for each sequence.
        topic_layer: The layer whose inputs best show what a text is about, two thirds of the way
            up: the last ones keep little but the class. None unless the model `is_packed`.
    """

    can_warm_start = True
    topic_layer: int | None = None

    def features(self, batch: Packed) -> Tensor:
        """Return the head's input, [sequences, width]."""
        raise NotImplementedError

    def with_states(self, batch: Packed, layer: int) -> Tensor:
        """Return [sequences, labels + width]: the logits, and the mean of a layer's inputs."""
        hidden = self.backbone.encode(batch, False, Layers(stop=layer))
        logits = self._logits(self.backbone.encode(batch, False, Layers(layer, hidden=hidden)))
        means = torch.stack([row.mean(0) for row in hidden.float().split(list(batch.lengths))])
        return torch.cat([logits.float(), means], 1)

    def _logits(self, states: Tensor) -> Tensor:
        """Apply the head to the backbone's outputs."""
        raise NotImplementedError

    def output_inputs(self, features: Tensor) -> Tensor:
        """Return what the output layer receives for these features, without dropout."""
        return features

    def adapt_head(self, features: Tensor) -> Tensor:
        """Set the head's inner layer, if we know it, to suit these features.

        Returns:
            Their `output_inputs`.
        """
        return features


class PackedClassifier(Classifier):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        family = FAMILIES[model.config.model_type]
        self.encoder, self.head = family.encoder(model.base_model), family.head(model)
        self.backbone, self.topic_layer = backbone_of(model), 2 * len(self.encoder.layers) // 3

    def features(self, batch: Packed) -> Tensor:
        return self.backbone(batch, self.training)

    def forward(self, batch: Packed) -> Tensor:
        return self._logits(self.features(batch))

    def _logits(self, states: Tensor) -> Tensor:
        return apply_head(self.head, states, self.training)

    def output_inputs(self, features: Tensor) -> Tensor:
        return self.head.activation(self.head.dense(features))

    @torch.no_grad()
    def adapt_head(self, features: Tensor) -> Tensor:
        # Centre each feature and scale it into the range where the activation is nearly linear.
        # Dropout before the dense layer adds to the spread that it will see.
        dense, rate = self.head.dense, self.head.input_dropout
        variance = features.var(0, correction=0) + features.square().mean(0) * rate / (1 - rate)
        gain = 0.3 * variance.clamp_min(1e-2 * float(variance.mean()) + 1e-12).rsqrt()
        shift = -gain * features.mean(0)
        dense.weight.copy_(gain.diag())
        dense.bias.copy_(shift)
        return self.head.activation(features * gain + shift)


class ModernBertClassifier(Classifier):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        is_first = model.config.classifier_pooling == "cls"
        encode = modernbert.encode if is_first else modernbert.encode_mean
        self.backbone = Backbone(partial(encode, model.base_model))
        self.topic_layer = 2 * model.config.num_hidden_layers // 3

    def features(self, batch: Packed) -> Tensor:
        return self.hf_model.head(self.backbone(batch, self.training))

    def forward(self, batch: Packed) -> Tensor:
        return self._logits(self.backbone(batch, self.training))

    def _logits(self, states: Tensor) -> Tensor:
        rate = self.hf_model.drop.p * self.training
        return self.hf_model.classifier(dropout(self.hf_model.head(states), rate))


class StockClassifier(Classifier):
    is_packed = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.pads = stock.ignores_padding(model)
        self.can_warm_start = self.output is not None and stock.gives_logits(model, self.output)

    def forward(self, batch: Packed) -> Tensor:
        config = self.hf_model.config
        calls = stock.padded_inputs(batch, config) if self.pads else stock.unpadded_inputs(batch)
        return torch.cat([self.hf_model(**inputs).logits for inputs in calls])

    def features(self, batch: Packed) -> Tensor:
        assert self.output is not None
        received: list[Tensor] = []
        with self.output.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0])):
            self(batch)
        return torch.cat(received)


def wrap_classifier(model: Any) -> Classifier:
    """Wrap a classifier in our forward pass where we have one, and else in its own."""
    if model.config.model_type == "modernbert":
        return ModernBertClassifier(model).eval()
    packed = model.config.model_type in FAMILIES and is_packed(model.config)
    return (PackedClassifier if packed else StockClassifier)(model).eval()
