"""Each native CPU kernel in float32, against plain torch in float64."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import test_language_models as language
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_attention import CPU, plain, positions
from torch.nn import functional

from snugfit.core.packed import attention_layout
from snugfit.engine.device import Device
from snugfit.engine.learner import Learner
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.heads.language import LanguageModel
from snugfit.models.ops import primitives
from snugfit.models.ops.attention import Attention
from snugfit.models.ops.native import gate
from snugfit.models.ops.recompute import recomputing

VECTORS = torch.backends.cpu.get_cpu_capability()
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or VECTORS not in ("AVX2", "AVX512"), reason="needs Linux on x86-64"
)


@pytest.fixture(autouse=True, scope="module")
def _at_any_size_on_any_processor():
    assert gate.works()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gate, "_FEWEST", 1)
        patch.setattr(gate, "_beats_mkl", lambda: True)
        yield


def drawn(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).double().requires_grad_() for shape in shapes]


def assert_same(ours, exact, inputs, error=2e-5):
    """Outputs and gradients."""
    assert ours.dtype == torch.float32
    grad = torch.randn(ours.shape)
    both = [
        [x.double(), *torch.autograd.grad(x, inputs, grad.to(x.dtype), materialize_grads=True)]
        for x in (ours, exact)
    ]
    torch.testing.assert_close(*both, rtol=error, atol=error)


@given(
    rows=st.integers(1, 20) | st.integers(380, 400),
    depth=st.integers(1, 40) | st.integers(760, 800),
    columns=st.integers(1, 140),
    turned=st.tuples(st.booleans(), st.booleans()),
    start=st.sampled_from(["none", "row", "in place"]),
)
def test_products(rows, depth, columns, turned, start):
    a, b, wider = (x.detach() for x in drawn((rows, depth), (depth, columns), (rows, columns + 1)))
    factors = [
        x.float().t().contiguous().t() if t else x.float()
        for x, t in zip((a, b), turned, strict=True)
    ]
    before = {"none": None, "row": wider[0, :-1], "in place": wider[:, :-1]}[start]
    if start == "in place":
        ours = primitives.product(*factors, out := (kept := wider.float())[:, :-1], out=out)
        assert torch.equal(kept[:, -1], wider[:, -1].float())
    else:
        ours = primitives.product(*factors, before if before is None else before.float())
    exact = a @ b + (0 if before is None else before)
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5 + 4e-7 * depth)


@pytest.mark.parametrize("size", [1, 17, 40_001])
def test_gelu(size):
    x = torch.linspace(-12, 12, size).double().requires_grad_()
    assert_same(primitives.activate(functional.gelu, x.float()), functional.gelu(x), [x], 1e-6)


def mask_of_attention(queries, keys, rate, seed):
    """With equal scores, and a value for each key, the output is the mask."""
    layout = CPU.put(attention_layout(positions([queries]), positions([keys])))
    q, v = torch.zeros(queries, 1, keys), torch.eye(keys)[:, None]
    torch.manual_seed(seed)
    return keys * Attention(layout, v)(q, v, v, 1.0, rate)[:, 0]


def test_masks_have_their_rate_and_no_pattern():
    first, second = (mask_of_attention(1000, 400, 0.25, seed) for seed in (1, 2))
    assert set(first.round(decimals=4).unique().tolist()) == {0, float(torch.tensor(1.3333))}
    assert first.mean() == pytest.approx(1, abs=0.004)
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(16, 1)):
        assert abs(((first - 1) * (other - 1)).mean()) < 0.003
    assert first.mean(0).std() == pytest.approx((1 / 3 / 1000) ** 0.5, rel=0.15)
    assert first.mean(1).std() == pytest.approx((1 / 3 / 400) ** 0.5, rel=0.15)


@given(
    lengths=st.lists(st.tuples(st.integers(0, 200), st.integers(1, 200)), min_size=1, max_size=4),
    width=st.sampled_from([3, 32, 49]),
    key_heads=st.sampled_from([1, 2]),
    cross=st.booleans(),
    biased=st.booleans(),
    window=st.none() | st.integers(0, 5),
    causal=st.booleans(),
    spare=st.integers(0, 2),
)
def test_attention(lengths, width, key_heads, cross, biased, window, causal, spare):
    keys = [pair[1] for pair in lengths]
    queries = [pair[0] for pair in lengths] if cross else keys
    window = None if cross else window
    q, k, v, table = drawn((sum(queries), 2, width), *[(sum(keys), key_heads, width)] * 2, (7, 2))
    bias = (lambda distance: table[distance.clamp(-3, 3) + 3]) if biased else None

    layout = CPU.put(attention_layout(positions(queries), positions(keys)))
    inputs = [torch.cat([x, x.new_ones(spare, *x.shape[1:])]).float() for x in (q, k, v)]
    attention = Attention(layout, inputs[1], bias, window, causal)
    ours, rest = attention(*inputs, 0.7).split([len(q), spare])
    assert type(attention._general.__self__).__name__ == "Native"
    assert not rest.any()
    rows = zip(q.split(queries), *(x.expand(-1, 2, -1).split(keys) for x in (k, v)), strict=True)
    exact = torch.cat([plain(*row, bias, window, causal) for row in rows])
    assert_same(ours, exact, [q, k, v, table], 3e-4)


def test_attention_drops_the_same_weights_in_both_passes():
    layout = CPU.put(attention_layout(positions([100]), positions([21])))
    q, k, v = drawn((100, 2, 21), (21, 2, 21), (21, 2, 21))

    def attend(*inputs):
        torch.manual_seed(1)
        return Attention(layout, k.float())(*(x.float() for x in inputs), 0.3, 0.25)

    # With equal scores, and a value for each key, the output is the mask.
    mask = 21 * attend(0 * q, k, torch.eye(21)[:, None].expand_as(v)).detach().transpose(0, 1)
    assert (mask == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(mask[0], mask[1])
    weights = (torch.einsum("qhd,khd->hqk", q, k) * 0.3).softmax(-1) * mask
    assert_same(attend(q, k, v), torch.einsum("hqk,khd->qhd", weights, v), [q, k, v])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_is_carried_on_so_that_its_step_is_skipped(bad):
    x = torch.ones(5, 1, 4)
    x[2, 0, 1] = bad
    layout = CPU.put(attention_layout(positions([5]), positions([5])))
    assert (
        not Attention(layout, x)(x.isfinite() * 1.0, x.abs(), torch.ones_like(x), 1)
        .isfinite()
        .all()
    )
    assert not primitives.activate(functional.gelu, x).isfinite().all()


def gradients(kind, dtype, dropout=0.0, recomputes=False):
    model, task, examples = language.build(kind, dropout)
    optimizer = Optimizer(model.to(dtype), OptimizerSettings())
    ours = Learner(LanguageModel(model), task, optimizer, Device(CPU.where, "fp32", 10_000))
    with recomputing(ours.model) if recomputes else nullcontext():
        ours.backward(examples, 0)
    return optimizer.gradients


@pytest.mark.parametrize("kind", language.KINDS)
def test_whole_models(kind):
    exact = gradients(kind, torch.float64)
    assert 0 < (gradients(kind, torch.float32) - exact).norm() < 2e-4 * exact.norm()


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_layer_that_runs_again_drops_the_same_elements(kind):
    torch.testing.assert_close(*(gradients(kind, torch.float32, 0.1, x) for x in (False, True)))


def test_no_bit_depends_on_the_threads():
    def run(threads):
        torch.set_num_threads(threads)  # of this thread alone
        q, table = (torch.arange(size * 2.0).sin().requires_grad_() for size in (450 * 40, 400))
        layout = CPU.put(attention_layout(*[positions([200, 150, 99, 1])] * 2))
        q = q.view(450, 2, 40)
        seen = Attention(layout, q, lambda d: table.view(400, 2)[d + 199])(q, q, q, 0.1).flatten(1)
        grads = torch.autograd.grad(seen, [q, table], seen.detach())
        return [*grads, primitives.product(seen.detach(), seen.detach().t())]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run, [1, 2, 3, 5])
    torch.set_num_threads(1)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_failed_check_is_said_and_torch_takes_over(monkeypatch, said):
    monkeypatch.setattr("snugfit.models.ops.native.products.product", lambda a, b: 2 * a @ b)
    assert not gate.works.__wrapped__()
    assert "The CPU kernels fail their check" in said()
    monkeypatch.undo()
    monkeypatch.setenv("SNUGFIT_NATIVE", "0")
    assert not gate.works.__wrapped__()


@pytest.mark.skipif(VECTORS != "AVX512", reason="the other tests use AVX2 here")
def test_with_the_narrower_vectors_of_avx2():
    chosen = "test_products or test_gelu or test_attention or test_masks"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
