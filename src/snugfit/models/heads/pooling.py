"""Mean pooling for a `transformers` classifier that would read only its first token's state.

Sentence encoders are trained through that mean, and from a few rows it classifies about five
points better. No stock BERT head takes a mean, but a stock layer can: with no queries or keys it
attends to every token alike.
"""

import copy
from typing import Any

import torch
from torch import nn

from snugfit.models.heads.classifier import Classifier, PackedClassifier, wrap_classifier

_GAIN = 128.0  # so that the mean drowns the first token's own state; exact in half precision
# MPNet adds a bias for distance to all its attention, and ALBERT shares its layers. DeBERTa could
# average, but its stored runs have no such layer.
_UNSUPPORTED = ("mpnet", "albert", "deberta-v2")


def mean_pooled(model: Classifier) -> Classifier:
    """Give a classifier a frozen last layer that averages, if its architecture allows one."""
    hf_model, config = model.hf_model, model.hf_model.config
    if config.model_type == "modernbert":
        config.classifier_pooling = "mean"
        return wrap_classifier(hf_model)
    if not isinstance(model, PackedClassifier) or config.model_type in _UNSUPPORTED:
        return model
    base = hf_model.base_model
    layers = (base.transformer if config.model_type == "distilbert" else base.encoder).layer
    if model.encoder.layers[-1].query.weight.any():  # or else it has one already
        layers.append(copy.deepcopy(layers[-1], {id(config): config}))
        config.num_hidden_layers = len(layers)
    for module in layers[-1].requires_grad_(False).modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    pooled: Any = wrap_classifier(hf_model)
    last = pooled.encoder.layers[-1]
    for parameter in layers[-1].parameters():
        parameter.zero_()
    for norm in (last.attention_norm, last.output_norm):
        norm.weight.fill_(1.0)
    last.value.weight.copy_(torch.eye(len(last.value.weight)))
    last.out_proj.weight.copy_(_GAIN * last.value.weight)
    return pooled
