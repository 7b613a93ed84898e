"""Adding classes to a trained classifier, without changing the logits of those that it has."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.errors import UserError
from snugfit.models.heads.classifier import Classifier

_CEDED = 0.04  # the share of the new classes' rows that are left to the old ones


def widen_head(model: Classifier, labels: Sequence[str]) -> None:
    """Give the output layer a row for each added label, at first the mean of the others."""
    output, config = model.output, model.hf_model.config
    if output is None or not model.can_warm_start:
        raise UserError("This model's head is not one that can take more classes. Pass --new-head.")
    added = len(labels) - output.out_features
    for name, old in list(output.named_parameters()):
        new = old.mean(0, keepdim=True).expand(added, *old.shape[1:])
        setattr(output, name, nn.Parameter(torch.cat([old, new]).detach()))
    output.out_features = model.hf_model.num_labels = len(labels)
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


@torch.no_grad()
def imprint(model: Classifier, features: Tensor, classes: Tensor, known: int) -> None:
    """Point each added class's weights at the mean of its rows (Qi et al. 2018).

    Their biases are then as low as lets them win nearly all their rows. The old classes may have
    no rows here, and so cannot defend theirs in a fit.

    Args:
        features: From `model.features`, [rows, width].
        known: How many classes come before the added ones.
    """
    output, is_new = model.output, classes >= known
    assert output is not None
    inputs = model.output_inputs(features[is_new].to(output.weight))
    sums = inputs.new_zeros(output.out_features - known, inputs.shape[1])
    sums.index_add_(0, classes[is_new].to(inputs.device) - known, inputs)
    old = output.weight[:known]
    output.weight[known:] += functional.normalize(sums) * (old - old.mean(0)).norm(dim=1).mean()
    if output.bias is not None and len(inputs):
        logits = output(inputs)
        leads = logits[:, known:].amax(1) - logits[:, :known].amax(1)
        output.bias[known:] -= leads.quantile(_CEDED, interpolation="lower") - 1e-3
