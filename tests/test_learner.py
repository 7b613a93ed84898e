"""One training step: accumulation, the optimizer, running out of memory, and other devices."""

import copy

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from snugfit import UserError
from snugfit.engine.device import Device, choose_device, copy_coalesced
from snugfit.engine.evaluation import forward
from snugfit.engine.learner import Learner
from snugfit.engine.micro_batches import cut_by_tokens
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.schedule import Schedule
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.embedding import UsedRows, training_used_rows
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.tasks.supervised.classify import Classify

LABELS = ("a", "b", "c")
UNEVEN = [2, 60, 5, 31] * 8


def without_dropout(family):
    names = [name for name in tiny.config(family).to_dict() if "dropout" in name]
    return tiny.classifier(family, **dict.fromkeys(names, 0.0))


def learner(model, tokens=10_000, weights=None, where="cpu", precision="fp32", **settings):
    device = Device(torch.device(where), precision, tokens)
    optimizer = Optimizer(model, OptimizerSettings(**settings))
    return Learner(wrap_classifier(model), Classify(LABELS, weights), optimizer, device)


def stock_loss(model, examples, weights=None):
    classes = torch.from_numpy(examples["class"].values).long()
    weights = None if weights is None else torch.from_numpy(weights).double()
    return cross_entropy(
        tiny.stock_logits(model, examples), classes, weights, reduction="sum"
    ) / len(examples)


@pytest.mark.parametrize("weights", [None, np.array([0.2, 1, 7], np.float32)])
@pytest.mark.parametrize(
    ("lengths", "tokens", "pieces"),
    [([8] * 32, 256, 1), ([8] * 32, 64, 4), (UNEVEN, 10_000, 1), (UNEVEN, 250, 4), (UNEVEN, 1, 32)],
)
def test_gradients_do_not_depend_on_the_micro_batches(lengths, tokens, pieces, weights):
    examples, reference = tiny.examples(lengths), without_dropout("bert")
    assert len(cut_by_tokens(np.array(lengths), tokens)) == pieces
    ours = learner(copy.deepcopy(reference), tokens, weights)
    loss = stock_loss(reference, examples, weights)
    loss.backward()

    torch.testing.assert_close(ours.backward(examples, seed=0), loss)
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    gradients = ours.optimizer.by_name(ours.optimizer.gradients)
    torch.testing.assert_close(gradients, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("family", [*tiny.PACKED, "deberta-v2"])
def test_fifty_steps_equal_the_stock_model_under_torch_adamw(family):
    reference = without_dropout(family)
    model = copy.deepcopy(reference)
    # The last ten tokens never occur, and most others only now and then.
    used = np.arange(len(tiny.WORDS) - 10)
    segments = family in tiny.WITH_SEGMENTS
    batches = [tiny.examples([7, 2, 4], segments, seed, len(used)) for seed in range(50)]
    schedule = Schedule(peak=2e-3, steps=50, warmup_steps=5)

    plain = {
        n: p
        for n, p in reference.named_parameters()
        if "bias" in n.split(".")[-1] or "norm" in n.lower()
    }
    decayed = [p for name, p in reference.named_parameters() if name not in plain]
    optimizer = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": 0.3}, {"params": plain.values(), "weight_decay": 0}]
    )
    clipped = 0
    for step, examples in enumerate(batches):
        optimizer.zero_grad()
        stock_loss(reference, examples).backward()
        clipped += torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0) > 1
        for group in optimizer.param_groups:
            group["lr"] = schedule.lr(step)
        optimizer.step()

    with training_used_rows(model, used):
        assert isinstance(model.get_input_embeddings(), UsedRows)
        ours = learner(model, weight_decay=0.3)
        for step, examples in enumerate(batches):
            ours.step(examples, schedule.lr(step), seed=step)
        unseen = tiny.examples([40], segments)  # as validation meets tokens that training did not
        logits = ours.model(ours.device.put(ours.task.collate(unseen)).inputs)

    assert clipped
    # The fused kernel takes the clipping factor in float32, which sets the tolerance.
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(logits, tiny.stock_logits(reference, unseen), rtol=1e-5, atol=1e-5)


def test_a_tied_embedding_is_trained_whole():
    model = transformers.AutoModelForMaskedLM.from_config(tiny.config("bert"))
    with training_used_rows(model, np.arange(5)):
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("max_grad_norm", [0, 1])
def test_a_non_finite_gradient_changes_nothing(poison, max_grad_norm):
    ours = learner(tiny.classifier("bert").float(), max_grad_norm=max_grad_norm)
    ours.step(tiny.examples([4, 5]), 1e-2, seed=0)
    before = copy.deepcopy(ours.optimizer.state())
    ours.optimizer.gradients[17] = poison
    assert not ours.optimizer.step(1e-2).isfinite()
    torch.testing.assert_close(ours.optimizer.state(), before, rtol=0, atol=0)


def test_a_gradient_too_long_for_one_dot_has_the_same_norm(monkeypatch):
    ours = learner(tiny.classifier("bert"))
    expected = ours.optimizer.gradients.normal_().norm()
    dot = torch.Tensor.dot
    monkeypatch.setattr("snugfit.engine.optim.optimizer._LONGEST_DOT", 1000)
    monkeypatch.setattr(torch.Tensor, "dot", lambda a, b: dot(a[:1000], b[:1000]))
    torch.testing.assert_close(ours.optimizer.step(1e-3), expected)


def run_out_of_memory(ours, limit, error):
    """Fail in the backward pass of any micro-batch over `limit`, with gradients half written."""

    def fail(_gradient):
        raise error

    def watch(_module, _inputs, output):
        if len(output) > limit:
            output.register_hook(fail)

    ours.model.hf_model.bert.embeddings.LayerNorm.register_forward_hook(watch)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
    ],
)
def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(error):
    examples = tiny.examples(UNEVEN)
    roomy, tight = learner(without_dropout("bert")), learner(without_dropout("bert"))
    run_out_of_memory(tight, 200, error)
    torch.testing.assert_close(tight.backward(examples, 0), roomy.backward(examples, 0))
    torch.testing.assert_close(tight.optimizer.gradients, roomy.optimizer.gradients)
    assert 90 <= tight.device.micro_batch_tokens <= 200


def test_a_row_that_never_fits_is_explained_and_other_errors_pass_through():
    ours = learner(tiny.classifier("bert"))
    run_out_of_memory(ours, 50, torch.OutOfMemoryError())
    with pytest.raises(UserError, match=r"One row of 60 tokens .* --max-length"):
        ours.backward(tiny.examples(UNEVEN), 0)
    ours = learner(tiny.classifier("bert"))
    run_out_of_memory(ours, 50, RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="a bug"):
        ours.backward(tiny.examples(UNEVEN), 0)


@given(st.lists(st.integers(1, 80), min_size=1, max_size=60), st.integers(1, 400))
def test_micro_batches_hold_each_row_once_within_the_limit(lengths, limit):
    lengths = np.array(lengths)
    cuts = cut_by_tokens(lengths, limit)
    assert sorted(np.concatenate(cuts)) == list(range(len(lengths)))
    assert all(len(rows) == 1 or lengths[rows].sum() <= limit for rows in cuts)


@pytest.mark.parametrize("family", tiny.PACKED)
def test_whole_steps_run_on_the_meta_device(family):
    """It holds no values, so reading one fails, and so does mixing in a tensor from the CPU."""
    model = tiny.classifier(family).float().to("meta")
    examples = tiny.examples(UNEVEN, segments=family in tiny.WITH_SEGMENTS)
    with training_used_rows(model, np.arange(30)):
        ours = learner(model, tokens=300, where="meta")
        assert ours.step(examples, 1e-3, seed=0).is_meta
        ours.model.eval()
        outputs = forward(
            lambda b: ours.task.outputs(ours.model, b), ours.task, examples, ours.device
        )
    assert (outputs.is_meta, outputs.shape) == (True, (32, 3))


def test_a_batch_moves_in_one_copy():
    copies = []
    batch = Classify(LABELS).collate(tiny.examples([3, 9, 1]))
    moved = copy_coalesced(batch, lambda buffer: copies.append(buffer) or buffer.clone())
    model = wrap_classifier(tiny.classifier("bert"))
    plain = choose_device("cpu", "fp32", None, training=False).put(batch)
    assert len(copies) == 1
    assert Classify(LABELS).losses(model, moved) == Classify(LABELS).losses(model, plain)


@pytest.mark.parametrize("family", tiny.PACKED)
@pytest.mark.parametrize(
    ("where", "precision", "error"),
    [
        ("cpu", "fp32", 1e-4),
        ("cpu", "bf16", 0.1),
        pytest.param("cuda", "fp32", 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", "bf16", 0.1, marks=pytest.mark.gpu),
    ],
)
def test_other_devices_and_precisions_stay_close(family, where, precision, error):
    examples = tiny.examples(UNEVEN[1:], segments=False)
    exact = learner(without_dropout(family))
    ours = learner(without_dropout(family).float().to(where), where=where, precision=precision)
    for each in (exact, ours):
        each.backward(examples, 0)
    difference = ours.optimizer.gradients.cpu() - exact.optimizer.gradients
    assert 0 < difference.norm() < error * exact.optimizer.gradients.norm()
    assert ours.optimizer.step(1e-3).isfinite()


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("linear", [2, 4, 6, 4, 2]), ("cosine", [2, 4, 6, 4.5, 1.5]), ("constant", [2, 4, 6, 6, 6])],
)
def test_schedules(decay, rates):
    schedule = Schedule(peak=6, steps=5, warmup_steps=2, decay=decay)
    assert [schedule.lr(step) for step in range(5)] == pytest.approx(rates)


def test_auto_takes_bf16_only_for_training_on_hardware_that_has_it(pretend_gpus):
    for generation, precision in ((6, "fp32"), (7, "fp16"), (8, "bf16")):
        pretend_gpus("", generation=generation)
        assert str(choose_device("auto", "auto", None, training=True)) == f"cuda:0 in {precision}"
        assert str(choose_device("auto", "auto", None, training=False)) == "cuda:0 in fp32"
