"""The GPU's attention and CUDA graphs. Without a GPU, a plain kernel stands in for torch's."""

import copy
from contextlib import ExitStack
from itertools import pairwise

import pytest
import test_language_models as language
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_learner import UNEVEN, learner

from snugfit import UserError
from snugfit.engine.device import Device
from snugfit.engine.learner import Learner
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.updates import OptimizerSettings
from snugfit.models import compiled, varlen
from snugfit.models.grouped_attention import Grouped
from snugfit.models.language import LanguageModel
from snugfit.models.varlen import Spans, Varlen

KERNEL = "torch.nn.attention.varlen.varlen_attn"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def stand_in(query, key, value, queries, keys, _most_queries, _most_keys, scale, window_size):
    """One masked product, so that it can be compiled."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert queries.dtype == keys.dtype == torch.int32
    rows, columns = (torch.arange(len(x))[:, None] for x in (query, key))
    visible = (rows >= queries).sum(1)[:, None] == (columns >= keys).sum(1)
    if window_size[0] >= 0:
        visible = visible & (rows - columns.t() <= window_size[0])
    if window_size[1] >= 0:
        visible = visible & (columns.t() - rows <= window_size[1])
    scores = torch.einsum("qhd,khd->hqk", query, key).float().masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", (scores * scale).softmax(-1).to(value.dtype), value)


@pytest.fixture
def where(request, monkeypatch):
    varlen.works.cache_clear()
    if request.param == "cpu":
        monkeypatch.setattr(KERNEL, stand_in)
        monkeypatch.setattr(varlen, "_DEVICES", ("cpu",))
        monkeypatch.setattr(compiled, "_HOW", {"backend": "aot_eager"})
    yield request.param
    varlen.works.cache_clear()
    compiled._compile.cache_clear()


def assert_close(ours, exact, error):
    difference = ours.optimizer.gradients.cpu() - exact.optimizer.gradients.cpu()
    assert difference.norm() < error * exact.optimizer.gradients.norm()


@pytest.mark.parametrize("where", DEVICES, indirect=True)
@pytest.mark.parametrize("kind", ["bert", "bert+pair", "modernbert"])
def test_gradients_stay_close_to_exact_ones(where, kind, monkeypatch):
    assert varlen.works(torch.device(where), torch.bfloat16)
    model, task, examples = language.build(kind)

    def backward(model, device):
        ours = Learner(LanguageModel(model), task, Optimizer(model, OptimizerSettings()), device)
        ours.backward(examples, 0)
        return ours

    exact = backward(copy.deepcopy(model), Device(torch.device("cpu"), "fp32", 10_000))
    monkeypatch.setattr(Grouped, "__call__", _only_for_some_reads(kind))
    assert_close(
        backward(model.float().to(where), Device(torch.device(where), "bf16", 10_000)), exact, 0.2
    )


def _only_for_some_reads(kind):
    """A window around scattered queries is the one thing here that the kernel cannot do."""
    call = Grouped.__call__

    def checked(self, *inputs):
        assert (kind, self._layout.symmetric) == ("modernbert", False)
        return call(self, *inputs)

    return checked


@pytest.mark.parametrize("where", DEVICES, indirect=True)
def test_compiled_layers_give_the_same_gradients_at_each_size(where, said):
    model = tiny.classifier("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0).float()
    plain, ours = (
        learner(copy.deepcopy(model).to(where), where=where, precision="bf16") for _ in "ab"
    )
    for lengths in (UNEVEN, [7, 3], UNEVEN, UNEVEN, UNEVEN[1:]):
        plain.backward(examples := tiny.examples(lengths), 0)
        with ExitStack() as stack:
            with ours.device.autocast():
                stack.enter_context(compiled.compiling(ours.model))
            ours.backward(examples, 0)
        assert_close(ours, plain, 0.05)
    assert compiled._compile.cache_info().hits == 4
    assert "Not compiling" not in said()


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_step_never_waits_for_the_gpu(dropout):
    model = tiny.classifier("bert", attention_probs_dropout_prob=dropout).float().cuda()
    ours, examples = learner(model, where="cuda", precision="bf16"), tiny.examples(UNEVEN)
    ours.step(examples, 1e-3, 0)  # which checks the kernel
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = ours.step(examples, 1e-3, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()


def test_torchs_own_kernel_accepts_the_call():
    x = torch.empty(12, 2, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    spans = Spans(torch.empty(3, dtype=torch.int32, device="meta"), 10, 7)
    seen = Varlen(spans, spans, (3, 0))(x, x, x, 0.1)
    assert seen.shape == torch.autograd.grad(seen.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("where", ["cpu"], indirect=True)
@pytest.mark.parametrize("kernel", [lambda query, *_, **__: query, lambda *_, **__: 1 / 0])
def test_a_wrong_kernel_is_named_once_and_left_out(where, kernel, monkeypatch, said):
    examples, both = tiny.examples(UNEVEN), []
    for devices in [(), ("cpu",)]:
        monkeypatch.setattr(KERNEL, kernel)
        monkeypatch.setattr(varlen, "_DEVICES", devices)
        model = tiny.classifier("bert", attention_probs_dropout_prob=0).float()
        both.append(learner(model, precision="bf16"))
        both[-1].backward(examples, 0)
    assert torch.equal(*(each.optimizer.gradients for each in both))
    assert said().count("Flash attention fails its check") == 1


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40))
def test_filling_keeps_the_sequences_and_covers_every_spare_token(lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    filled = compiled.filled(Spans(offsets, sum(lengths), max(lengths)))
    edges = filled.offsets.tolist()
    assert edges[: len(offsets)] == offsets.tolist()
    assert all(0 <= stop - start <= filled.longest for start, stop in pairwise(edges))
    assert edges[-1] == filled.tokens < sum(lengths) + max(128, sum(lengths) / 8)


def test_a_run_that_cannot_compile_says_so(train, said):
    with pytest.raises(UserError, match="--compile does not go with"):
        train(compile=True, activation_checkpointing=True)
    train(compile=True)
    assert "Not compiling: that is for the BERT family on CUDA" in said()
