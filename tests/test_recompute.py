"""Activation checkpointing keeps less and changes no gradient, dropout included."""

from contextlib import nullcontext

import pytest
import test_language_models as language
import tiny
import torch
from test_learner import UNEVEN, learner

from snugfit.engine.device import Device
from snugfit.engine.learner import Learner
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.heads.language import LanguageModel
from snugfit.models.ops.recompute import recomputing


def build(kind):
    if kind == "t5":
        model, task, examples = language.build(kind, dropout=0.1)
        optimizer = Optimizer(model.float(), OptimizerSettings())
        device = Device(torch.device("cpu"), "fp32", 10_000)
        return Learner(LanguageModel(model), task, optimizer, device), examples
    return learner(tiny.classifier(kind).float()), tiny.examples(UNEVEN, kind in tiny.WITH_SEGMENTS)


@pytest.mark.parametrize(
    "kind", ["bert", "albert", "mpnet", "modernbert", "t5", "deberta-v2", "deberta-v3"]
)
@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_same_gradients_from_half_the_activations(kind):
    def backward(recomputes):
        ours, examples = build(kind)
        kept = []
        watch = torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.numel()) or x, lambda x: x
        )
        with recomputing(ours.model) if recomputes else nullcontext(), watch:
            ours.backward(examples, seed=3)
        return ours.optimizer.gradients, sum(kept)

    (expected, usual), (gradients, less) = backward(False), backward(True)
    torch.testing.assert_close(gradients, expected)
    assert less < usual / 2


@pytest.mark.parametrize("lora", [None, 2])
def test_the_option_changes_no_weight(train, tmp_path, lora):
    train(lora=lora, activation_checkpointing=True)
    train(lora=lora, out="plain")
    torch.testing.assert_close(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "plain"))
