"""CUDA graphs against plain passes. Without a GPU, `cuda_operators.Graph` stands in."""

import copy
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import count

import cuda_operators
import numpy as np
import pytest
import tiny
import torch
from test_cuda import PACKED, assert_near, build, learner, on
from test_learner import LABELS, UNEVEN

from snugfit.engine import reducer
from snugfit.engine.device import choose_device
from snugfit.engine.micro_batches import in_micro_batches
from snugfit.models.embedding import training_used_rows
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.lora import training_adapters
from snugfit.models.ops.cuda.graphs import use_graphs
from snugfit.tasks.supervised.classify import Classify

pytestmark = pytest.mark.slow  # without a GPU, its work is emulated


def both(model, wrap, task, where, precision):
    """A learner with graphs, and one that fills its batches in the same way but has none."""
    ours = learner(copy.deepcopy(model), wrap, task, where, precision)
    ours = replace(ours, bucket_tokens=use_graphs(ours.model, at_any_size=False))
    return ours, learner(model, wrap, task, where, precision, ours.bucket_tokens)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_same_steps(ours, plain, batches, error):
    """The first steps check the kernels and the first graph, which does wait."""
    for step, examples in enumerate(batches):
        plain.optimizer.weights.copy_(ours.optimizer.weights)
        expected = plain.backward(examples, step)
        with never_waiting() if ours.model.backbone.graphs.recordings else nullcontext():
            loss, gradients = ours.backward(examples, step), ours.optimizer.gradients.clone()
            ours.optimizer.step(1e-2)
        assert_near(loss, expected, 1e-4)
        assert_near(gradients, plain.optimizer.gradients, error)


@pytest.mark.parametrize(
    ("kind", "precision", "error"),
    [*((kind, "fp16", 1e-2) for kind in PACKED), ("bert+pair", "fp32", 1e-4), ("t5", "fp32", 1e-4)],
    ids=str,
)
def test_replays_give_the_plain_gradients_and_no_step_waits(where, kind, precision, error):
    """With dropout, in two buckets by turns, while the weights, rows and lengths change."""
    model, wrap, task, examples = build(kind, dropout=0.1)
    rows = [[0, 1, 2], [1, 2], [0, 3, 4], [2, 4, 6], [0, 2, 6], [4, 2], [4, 0], [1, 2, 6]]
    if kind == "mean":
        rows = [[1, 0, 2], [0, 2], [1, 2, 2], [2, 2, 0], [1, 4], [0, 0], [2, 1], [2]]
    with on(where):
        ours, plain = both(model, wrap, task, where, precision)
        assert_same_steps(ours, plain, (examples.take(np.array(x)) for x in rows), error)
    assert ours.model.backbone.graphs.replays >= 3


@pytest.mark.parametrize("rank", [None, 2])
def test_micro_batches_add_up_with_adapters_or_only_some_embedding_rows(where, rank):
    made = []
    with on(where), ExitStack() as stack:
        for _ in range(2):
            model = tiny.classifier("bert").float().to(where)
            swap = (
                training_adapters(model, rank) if rank else training_used_rows(model, np.arange(30))
            )
            stack.enter_context(swap)
            made.append(learner(model, wrap_classifier, Classify(LABELS), where, "fp16", 999))
            made[-1].device.micro_batch_tokens = 200
        ours, plain = made
        use_graphs(ours.model, at_any_size=False)
        assert_same_steps(ours, plain, (tiny.examples(UNEVEN, seed=n) for n in range(4)), 1e-2)
    assert ours.model.backbone.graphs.replays > 4


def test_a_worker_sends_no_gradient_before_the_replay_has_made_it(where, monkeypatch):
    monkeypatch.setattr(reducer, "BUCKET_VALUES", 1)
    model, wrap, task, examples = build("bert+pair")
    sent = []

    class Pair:
        rank, size, all_reduce_sum = 0, 2, staticmethod(list)

        def all_reduce_async(self, tensor):
            sent.append((tensor, tensor.clone()))
            return lambda: None

    with on(where):
        ours, _ = both(model, wrap, task, where, "fp16")
        ours.optimizer.comm = Pair()
        for step in range(4):
            sent.clear()
            ours.backward(examples, step)
    assert (ours.model.backbone.graphs.replays, len(sent) > 10) == (2, True)
    assert all(torch.equal(final, when_sent) for final, when_sent in sent)


@pytest.mark.gpu
def test_a_large_batch_replays_in_the_default_precision():
    """Above 3,072 tokens, an embedding's backward pass takes another kernel."""
    precision = choose_device("cuda", "auto", None, training=True).precision
    model, batches = tiny.classifier("bert"), (tiny.examples([125] * 32, seed=n) for n in range(5))
    ours, plain = both(model, wrap_classifier, Classify(LABELS), "cuda", precision)
    assert_same_steps(ours, plain, batches, 1e-2)
    assert ours.model.backbone.graphs.replays == 3


def test_a_wrong_replay_is_noticed_and_changes_no_gradient(monkeypatch, said):
    monkeypatch.setattr(cuda_operators.Graph, "replay", lambda _: None)
    with on("cpu"):
        ours, plain = both(
            tiny.classifier("bert"), wrap_classifier, Classify(LABELS), "cpu", "fp32"
        )
        ours.device.micro_batch_tokens = plain.device.micro_batch_tokens = 200
        assert_same_steps(ours, plain, [tiny.examples([40] * 20)], 1e-6)
    assert said().count("cannot be recorded (it is off by") == 1


@pytest.mark.parametrize(("free", "recorded"), [(2999, 0), (3000, 1)])
def test_graphs_need_room_and_go_first_when_memory_runs_out(free, recorded, monkeypatch):
    model, examples, used = tiny.classifier("bert"), tiny.examples([9, 5]), count(step=1000)
    with on("cpu"), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "memory_allocated", lambda: next(used))
        patch.setattr(torch.cuda, "mem_get_info", lambda: (free, 10**9))
        ours, _ = both(model, wrap_classifier, Classify(LABELS), "cpu", "fp32")
        graphs = ours.model.backbone.graphs
        for step in range(3):
            ours.backward(examples, step)
    assert len(graphs.recordings) == recorded

    def needs_their_memory(cuts):
        if graphs.recordings:
            raise torch.OutOfMemoryError
        return len(cuts)

    ours.device.release = graphs.release
    assert in_micro_batches(examples, ours.device, needs_their_memory) == 1


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pass_that_cannot_be_recorded_goes_on_without_graphs(where, said):
    with on(where):
        ours, plain = both(
            tiny.classifier("bert"), wrap_classifier, Classify(LABELS), where, "fp16"
        )
        norm = ours.model.hf_model.bert.embeddings.LayerNorm
        norm.register_forward_hook(lambda _, __, output: output.abs().sum().item() and None)
        for step in range(5):
            losses = (each.backward(tiny.examples(UNEVEN), step) for each in (ours, plain))
            assert_near(*losses, 1e-4)
    assert said().count("cannot be recorded") == 1
