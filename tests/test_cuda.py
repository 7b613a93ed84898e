"""The CUDA path. Without a GPU, CPU tensors take it, and plain kernels stand in for torch's."""

import copy
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import cuda_operators
import launches
import pytest
import test_language_models as language
import test_task_models as task_models
import tiny
import torch
import transformers
from test_learner import LABELS, UNEVEN

from snugfit import UserError
from snugfit.core.examples import Ragged
from snugfit.core.packed import attention_layout
from snugfit.engine.device import Device
from snugfit.engine.learner import Learner
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.heads.language import LanguageModel
from snugfit.models.ops.cuda import gate, varlen
from snugfit.models.ops.cuda.varlen import Varlen
from snugfit.models.ops.grouped_attention import Grouped
from snugfit.models.ops.recompute import recomputing
from snugfit.tasks.supervised.classify import Classify


@contextmanager
def posing(**kernels):
    """Afterwards no check's result is remembered."""
    gate.passes.cache_clear()
    with (
        launches.posing_as_cuda(),
        cuda_operators.on_cpu(**kernels),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(gate, "has_triton", lambda: False)
        yield
    gate.passes.cache_clear()


def on(where):
    return posing() if where == "cpu" else nullcontext()


def learner(model, wrap, task, where, precision, bucket_tokens=0):
    kind = launches.PosingDevice if where == "cpu" else Device
    model, device = model.float().to(where), kind(torch.device(where), precision, 10_000)
    return Learner(wrap(model), task, Optimizer(model, OptimizerSettings()), device, bucket_tokens)


def exact_gradients(model, wrap, task, examples):
    exact = task_models.learner(copy.deepcopy(model), wrap, task)
    exact.backward(examples, 0)
    return exact.optimizer.gradients


def assert_near(ours, exact, error):
    assert (ours.cpu().double() - exact.cpu()).norm() <= error * exact.norm()


def build(kind, dropout=0.0):
    if isinstance(kind, tuple):
        return task_models.build(*kind, dropout)
    if kind == "mean":
        model = tiny.classifier("modernbert", classifier_pooling="mean", attention_dropout=dropout)
        return model, wrap_classifier, Classify(LABELS), tiny.examples(UNEVEN, segments=False)
    model, task, examples = language.build(kind, dropout)
    return model, LanguageModel, task, examples


PACKED = ["bert+pair", "roberta", "albert", "mpnet", "modernbert", "mean", "t5", "t5 1.1"]
PACKED += task_models.EACH_TASK


@pytest.mark.parametrize(
    ("precision", "bucket_tokens", "error"),
    [("fp32", 0, 1e-3), ("fp32", 999, 1e-3), ("fp16", 999, 0.1)],
)
@pytest.mark.parametrize("kind", PACKED + task_models.STOCK, ids=str)
def test_gradients_stay_close_to_exact_ones(where, kind, precision, bucket_tokens, error):
    model, wrap, task, examples = build(kind)
    if kind == ("tag", "fnet") and precision == "fp16":
        precision = "fp32"  # it has no Fourier transform in 16 bits
    exact = exact_gradients(model, wrap, task, examples)
    with on(where):
        ours = learner(model, wrap, task, where, precision, bucket_tokens)
        ours.backward(examples, 0)
    assert_near(ours.optimizer.gradients, exact, error)


@pytest.mark.parametrize(
    ("family", "precision", "rate", "has_flash", "calls"),
    [
        ("bert", "bf16", 0.1, True, ["flash"] * 2),
        ("bert", "fp16", 0.1, True, ["flash"] * 2),
        ("modernbert", "bf16", 0.1, True, ["flash"] * 2),
        ("bert", "fp16", 0, False, ["efficient"] * 2),
        ("bert", "fp32", 0, False, ["efficient"] * 2),
        ("bert", "fp16", 0.1, False, ["padded"] * 2),
        ("modernbert", "fp32", 0, False, ["efficient", "padded"]),
        ("mpnet", "bf16", 0.1, True, ["padded"] * 2),
    ],
)
def test_each_layer_makes_one_attention_call(
    where, family, precision, rate, has_flash, calls, monkeypatch
):
    if where == "cuda" and has_flash and not varlen.has_flash(torch.device(where), torch.half):
        pytest.skip("this GPU has no flash attention")
    names = [name for name in tiny.config(family).to_dict() if "dropout" in name]
    model, seen = tiny.classifier(family, **dict.fromkeys(names, float(rate))), []

    def noting(name, call):
        return lambda *args, **more: seen.append(name) or call(*args, **more)

    with on(where), monkeypatch.context() as patch:
        patch.setattr(varlen, "has_flash", lambda *_: has_flash)
        ours = learner(model, wrap_classifier, Classify(LABELS), where, precision)
        ours.backward(examples := tiny.examples(UNEVEN, segments=False), 0)  # with the checks
        for name in ("flash", "efficient"):
            patch.setattr(Varlen, name, noting(name, getattr(Varlen, name)))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        patch.setattr(torch.nn.functional, sdpa.__name__, noting("padded", sdpa))
        assert ours.backward(examples, 0).isfinite()
    assert seen == calls


@pytest.mark.parametrize(
    ("dtype", "window", "causal", "rate"),
    [
        (torch.float16, None, False, 0.3),
        (torch.float16, 20, False, 0.3),
        (torch.float16, None, True, 0.3),
        (torch.float16, "across", False, 0.3),
        (torch.float32, None, False, 0),
        (torch.float32, None, True, 0),
        (torch.float32, "across", False, 0),
    ],
)
def test_packed_attention_equals_plain_attention_under_its_own_mask(
    where, dtype, window, causal, rate
):
    if where == "cuda" and rate and not varlen.has_flash(torch.device(where), dtype):
        pytest.skip("this GPU has no flash attention")
    keys = [300, 1, 129, 64, 7]
    queries, window = ([1, 3, 0, 200, 0], None) if window == "across" else (keys, window)
    sides = {id(x): Ragged.from_rows([range(n) for n in x], int) for x in (queries, keys)}
    device = Device(torch.device(where), "fp32", 1)
    layout = device.put(attention_layout(sides[id(queries)], sides[id(keys)]))
    q, k, v = (gate.draw(device.where, dtype, sum(x), 2, 64) for x in (queries, keys, keys))
    v = v.flip(0)
    with on(where):
        packed = Varlen.of(layout, window, causal)

        def attend(values):
            torch.manual_seed(0)
            return packed.attend(q, k, values, 0.1, rate)

        # One-hot values show the weights that dropout has left, for 64 positions at a time.
        one_hot = torch.cat([torch.eye(n, 320) for n in keys])[:, None].repeat(1, 2, 1).to(v)
        kept = torch.cat([attend(part.contiguous()) for part in one_hot.split(64, 2)], 2) > 0
        rows = zip(q.split(queries), k.split(keys), v.split(keys), kept.split(queries), strict=True)
        plain = [
            varlen.plain(
                *(x.float() for x in row),
                0.1,
                packed.window,
                mask.transpose(0, 1)[..., : len(row[1])],
            )
            for *row, mask in rows
        ]
        torch.full((1 << 20,), torch.nan, device=where)  # which an unwritten result would reuse
        both = attend(v), torch.cat(plain) / (1 - rate)
        results = [(x, *torch.autograd.grad(x.float().sin().sum(), (q, k, v))) for x in both]
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact.double(), 3e-3 if rate else 1e-4)
    if window is None and not causal:
        first = kept[: queries[0], :, :300].float()
        assert first.mean().item() == pytest.approx(1 - rate, abs=0.06)
        assert torch.equal(first[:, 0], first[:, 1]) == (not rate)  # each head has its own mask


def _forgetting_dropout(grad, q, k, v, output, weights, *_, scale, **__):
    return cuda_operators.gradients(grad, q, k, v, weights, 1, scale)


@pytest.mark.parametrize(
    "kernels",
    [
        {"_flash_attention_forward": lambda *_, **__: 1 / 0},
        {"_flash_attention_backward": _forgetting_dropout},
    ],
)
def test_a_wrong_kernel_is_named_once_and_left_out(kernels, monkeypatch, said):
    model, examples, both = tiny.classifier("bert"), tiny.examples(UNEVEN), []
    for has_flash in (True, False):
        with posing(**kernels), monkeypatch.context() as patch:
            patch.setattr(varlen, "has_flash", lambda *_, answer=has_flash: answer)
            ours = learner(copy.deepcopy(model), wrap_classifier, Classify(LABELS), "cpu", "bf16")
            ours.backward(examples, 0)
        both.append(ours.optimizer.gradients)
    assert torch.equal(*both)  # so the check also drew no random number
    assert said().count("Flash attention fails its check") == 1


def test_kernels_are_first_checked_inside_a_checkpointed_layer_unharmed(where):
    model, examples, both = tiny.classifier("bert"), tiny.examples(UNEVEN), []
    gate.passes.cache_clear()
    with on(where):
        for checkpointed in (True, False):
            ours = learner(copy.deepcopy(model), wrap_classifier, Classify(LABELS), where, "fp16")
            with recomputing(ours.model) if checkpointed else nullcontext():
                ours.backward(examples, 0)
            both.append(ours.optimizer.gradients)
    assert_near(*both, 1e-3)


def test_padded_attention_has_few_shapes(monkeypatch):
    call, shapes = Grouped.__call__, set()
    monkeypatch.setattr(
        Grouped, "__call__", lambda own, *x: shapes.add(own._layout.keys.shapes) or call(own, *x)
    )
    with posing():
        ours = learner(tiny.classifier("mpnet"), wrap_classifier, Classify(LABELS), "cpu", "fp32")
        for longest in range(20, 100, 3):
            ours.backward(tiny.examples([longest, 12, 3], segments=False), 0)
    assert shapes == {((3, width),) for width in (32, 48, 64, 96, 128)}


@pytest.mark.slow
def test_bert_base_launches_no_more_than_the_stock_model_and_never_waits():
    config = transformers.BertConfig()
    lengths = list(launches.LENGTHS.values())
    ours = [launches.trace(launches.our_step, each, config) for each in lengths[1:]]
    stock = launches.trace(launches.stock_step, lengths[1], config)
    assert all(count.operators == ours[0].operators and count.waits == 0 for count in ours)
    assert ours[0].operators.total() <= stock.operators.total()
    attention = {name: n for name, n in ours[0].operators.items() if "attention" in name}
    assert attention == {"_flash_attention_forward": 12, "_flash_attention_backward": 12}


def test_the_trace_notices_a_wait():
    x = torch.ones(3)
    with launches.Count() as count:
        x[x.long()], x[x > 0], x.sum().item(), x.nonzero()
    assert count.waits == 3


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_cpu():
    script = Path(launches.__file__).with_name("gpu.py")
    done = subprocess.run([sys.executable, script, "--device=cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if "snugfit" in line]
    assert [row[0] for row in rows] == ["| Fine-tuning", "| Pre-training"]
    assert all(float(row[3]) > 0 for row in rows)


def test_a_run_that_cannot_compile_says_so(train, said):
    with pytest.raises(UserError, match="--compile does not go with"):
        train(compile=True, activation_checkpointing=True)
    train(compile=True)
    assert "Not compiling: CUDA graphs are for packed models on a GPU" in said()
