"""The Triton kernels against torch. Without a GPU, Triton's interpreter runs them."""

import pytest
import test_language_models as language
import tiny
import torch
from test_cuda import assert_near, exact_gradients, learner, on
from torch.nn import functional

from snugfit.models.heads.language import LanguageModel
from snugfit.models.ops.cuda import cross_entropy, gate, norm

pytest.importorskip("triton")

pytestmark = pytest.mark.slow  # without a GPU, its work is emulated


@pytest.fixture(autouse=True)
def _kernels_run_there(where):
    if where == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")


def assert_same_with_gradients(fast, plain, inputs, error):
    # Divided so that a loss lies far below the sine's peak, where any rounding would look large.
    results = [
        (y, *torch.autograd.grad(y.float().div(20).sin().sum(), inputs)) for y in (fast, plain)
    ]
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact.double(), error)


@pytest.mark.parametrize(("rows", "width", "rate"), [(1, 6, 0), (45, 768, 0.1)])
def test_the_fused_norm_equals_torchs(where, rows, width, rate, monkeypatch):
    monkeypatch.setattr(norm, "_MOST_BLOCKS", 7)
    x, update = gate.draw(torch.device(where), torch.half, 2, rows, width)
    layer = tiny.shaken(torch.nn.LayerNorm(width)).float().to(where)
    fast = norm.add_and_norm(x + 3, update, rate, layer)
    kept = torch.autograd.grad(fast, update, 100 * x.flip(1), retain_graph=True)[0] != 0
    plain = layer((x + 3).float() + update.float() * kept / (1 - rate))
    assert_same_with_gradients(fast, plain, (x, update, *layer.parameters()), 1e-2)
    assert kept.float().mean().item() == pytest.approx(1 - rate, abs=0.01)
    for shift, axis in ((1, 0), (1, 1), (2, 1), (4, 1), (8, 1)):  # neighbours are independent
        both = (kept & kept.roll(shift, axis)).float().mean().item()
        assert both == pytest.approx((1 - rate) ** 2, abs=0.015)


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_fused_loss_equals_torchs_over_several_chunks(where, has_bias, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_LOGITS", 40_000)
    layer = torch.nn.Linear(64, 9001, has_bias, where)
    states = gate.draw(torch.device(where), torch.float32, 11, 64)
    targets = torch.arange(11, device=where) * 900
    with on(where), torch.autocast(where, torch.half):
        fast = cross_entropy.summed_loss(4 * states, layer.weight, layer.bias, targets)
    plain = functional.cross_entropy(layer(4 * states), targets, reduction="sum")
    assert_same_with_gradients(fast / 11, plain / 11, (states, *layer.parameters()), 3e-3)


def test_a_masked_lm_has_the_same_gradient_with_both_kernels(where, monkeypatch):
    model, task, examples = language.build("bert")
    examples = examples.take(torch.arange(1, 5).numpy())
    exact, checked = exact_gradients(model, LanguageModel, task, examples), []
    with on(where), monkeypatch.context() as patch:
        patch.setattr(gate, "has_triton", lambda: True)
        patch.setattr(gate, "passes", lambda name, *_: checked.append(name) or True)
        ours = learner(model, LanguageModel, task, where, "fp16")
        ours.backward(examples, 0)
    assert {"The fused layer norm", "The fused cross-entropy"} < set(checked)
    assert_near(ours.optimizer.gradients, exact, 0.02)


def test_the_start_up_checks_pass(where):
    with on(where):
        assert gate.passes("norm", norm._check, torch.device(where), torch.half, 768)
        assert gate.passes("loss", cross_entropy._check, torch.device(where), torch.half, 5003)
