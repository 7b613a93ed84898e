"""Each task's loss on packed batches, against the stock model's own on one row at a time."""

import copy
from contextlib import nullcontext
from functools import partial

import made_up
import numpy as np
import pytest
import tiny
import torch
import transformers

from snugfit.core.examples import Examples, Ragged
from snugfit.engine.device import Device
from snugfit.engine.evaluation import forward, outputs_in_order
from snugfit.engine.learner import Learner
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.heads.seq2seq import Seq2SeqModel
from snugfit.models.heads.tagger import Tagger
from snugfit.models.lora import training_adapters
from snugfit.tasks.registry import new_task

LENGTHS = [150, 9, 9, 8, 3, 70, 2]
CPU = Device(torch.device("cpu"), "fp32", 10_000)
HEADS = {
    "multilabel": ("SequenceClassification", wrap_classifier, 3, "multi_label_classification"),
    "regress": ("SequenceClassification", wrap_classifier, 1, "regression"),
    "tag": ("TokenClassification", Tagger, 3, None),
    "qa": ("QuestionAnswering", Tagger, 2, None),
}
EACH_TASK = [(task, "bert") for task in HEADS] + [("seq2seq", "t5")]
PACKED = sorted({*EACH_TASK, *((task, name) for task in ("tag", "qa") for name in tiny.PACKED)})
STOCK = [("tag", "deberta-v2"), ("qa", "deberta-v2"), ("tag", "fnet"), ("seq2seq", "bart")]


def build(name, family, dropout=0.0):
    """The stock model, what wraps it, the task, and examples of uneven lengths."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    columns = {"tokens": tiny.examples(LENGTHS)["tokens"]}
    if name == "seq2seq":
        rate = {"dropout_rate" if family == "t5" else "dropout": dropout}
        model, wrap, labels = made_up.writer(family, **rate), Seq2SeqModel, 0
        columns["targets"] = tiny.examples([4, 30, 1, 7, 7, 140, 2], seed=1)["tokens"]
    else:
        head, wrap, labels, problem = HEADS[name]
        names = [key for key in tiny.config(family).to_dict() if "dropout" in key]
        rates = {key: dropout * n for n, key in enumerate(names, 1)}
        config = tiny.config(family, num_labels=labels, problem_type=problem, **rates)
        auto = getattr(transformers, f"AutoModelFor{head}")
        model = auto.from_config(config, attn_implementation="eager")
    if name == "multilabel":
        columns["classes"] = Ragged.from_rows([range(n % 4) for n in LENGTHS], np.int32)
    elif name == "regress":
        columns["value"] = Ragged.from_scalars(rng.integers(0, 9, len(LENGTHS)) / 4)
    elif name == "tag":
        columns["positions"] = Ragged.from_rows([range(1, n, 2) for n in LENGTHS], np.int32)
        columns["tags"] = Ragged.from_rows([rng.integers(0, 3, n // 2) for n in LENGTHS], np.int32)
    elif name == "qa":
        columns["span"] = Ragged.from_rows([(n // 3, n - 1) for n in LENGTHS], np.int32)
    task = new_task(name, ("O", "B-x", "I-x")[:labels], model.config)
    return tiny.shaken(model), wrap, task, Examples(columns)


def stock_loss(model, task, examples):
    """The mean over all targets, from the loss that the stock model gives for each row."""
    total = 0
    for index in range(len(examples)):
        one = examples.take(np.array([index]))
        row = {name: torch.tensor(column.values) for name, column in one.columns.items()}
        tokens = row["tokens"].long()[None]
        if "span" in row:
            start, end = row["span"].long()[:, None]
            wanted = {"start_positions": start, "end_positions": end}
        elif "tags" in row:
            wanted = {"labels": torch.full_like(tokens, -100)}
            wanted["labels"][0, row["positions"].long()] = row["tags"].long()
        elif "classes" in row:
            wanted = {"labels": torch.isin(torch.arange(3), row["classes"]).to(model.dtype)[None]}
        else:
            wanted = {"labels": row["value"] if "value" in row else row["targets"].long()[None]}
        total += model(tokens, **wanted).loss * sum(task.counts(one).values())
    return total / sum(task.counts(examples).values())


def learner(model, wrap, task, tokens=10_000, where="cpu"):
    device = Device(torch.device(where), "fp32", tokens)
    return Learner(wrap(model), task, Optimizer(model, OptimizerSettings()), device)


def assert_same_step(ours, reference, task, examples):
    loss = stock_loss(reference, task, examples)
    loss.backward()
    limits = tiny.tolerance(reference, 1e-6)
    torch.testing.assert_close(ours.backward(examples, seed=0), loss, **limits)
    expected = {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in reference.named_parameters()
        if p.requires_grad
    }
    torch.testing.assert_close(ours.optimizer.by_name(ours.optimizer.gradients), expected, **limits)


@pytest.mark.parametrize(("name", "family"), PACKED)
def test_loss_gradients_and_dropout_equal_the_stock_models(name, family, monkeypatch):
    tiny.scale_instead_of_dropping(monkeypatch)
    model, wrap, task, examples = build(name, family, dropout=0.1)
    ours = learner(copy.deepcopy(model), wrap, task)
    assert ours.model.is_packed
    assert_same_step(ours, model.train(), task, examples)


@pytest.mark.parametrize(("name", "family"), EACH_TASK + STOCK)
@pytest.mark.parametrize("tokens", [10_000, 80])
def test_any_model_and_micro_batch_gives_that_gradient(name, family, tokens):
    model, wrap, task, examples = build(name, family)
    assert_same_step(learner(copy.deepcopy(model), wrap, task, tokens), model, task, examples)


@pytest.mark.parametrize(("name", "family"), [*EACH_TASK, ("tag", "modernbert"), *STOCK[-2:]])
def test_adapters_alone_are_trained_and_merge_into_the_same_model(name, family):
    model, wrap, task, examples = build(name, family)
    before, wrapped = copy.deepcopy(model.state_dict()), wrap(model)
    with training_adapters(model, rank=2):
        ours = learner(model, lambda _: wrapped, task)
        assert len(ours.optimizer.weights) < 0.4 * sum(p.numel() for p in model.parameters())
        for step in range(3):
            ours.step(examples, 1e-2, step)
        reference = copy.deepcopy(model)
        reference.zero_grad()
        assert_same_step(ours, reference, task, examples)
        adapted = stock_loss(model, task, examples)
    torch.testing.assert_close(stock_loss(model, task, examples), adapted, rtol=1e-5, atol=1e-5)
    after = model.state_dict()
    assert after.keys() == before.keys()
    ranks = {
        key: int(torch.linalg.matrix_rank(torch.atleast_2d(after[key] - before[key]), atol=1e-9))
        for key in after
        if not any(part in key for part in ("pooler", "classifier", "qa_outputs", "head.dense"))
    }
    assert max(ranks.values()) == 2
    assert not any(
        rank for key, rank in ranks.items() if "embeddings.weight" in key or "lm_head" in key
    )


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize(("name", "family"), [*EACH_TASK, ("qa", "modernbert")])
def test_whole_steps_run_on_the_meta_device(name, family, rank):
    model, wrap, task, examples = build(name, family, dropout=0.1)
    model = model.float().to("meta")
    with training_adapters(model, rank) if rank else nullcontext():
        ours = learner(model, wrap, task, tokens=100, where="meta")
        assert ours.step(examples, 1e-3, seed=0).is_meta
        outputs = forward(partial(task.outputs, ours.model.eval()), task, examples, ours.device)
    assert (outputs.is_meta, len(outputs)) == (True, task.sizes(examples).sum())


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", made_up.WRITERS)
def test_a_batch_is_written_as_each_of_its_rows_alone(family, beams):
    model, wrap, task, examples = build("seq2seq", family)
    wrap(model).set_generation(None, None)
    task = type(task)(task.decoder_start, beams=beams, max_new_tokens=6)
    sources = Examples({"tokens": examples["tokens"]})
    written = outputs_in_order(wrap(model), task, CPU, sources).values
    for row, source in zip(written, tiny.as_lists(sources["tokens"]), strict=True):
        alone = model.generate(torch.tensor([source]), num_beams=beams, max_new_tokens=6)[0, 1:]
        assert row[row >= 0].tolist() == [token for token in alone.tolist() if token != 3]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "family"), EACH_TASK)
def test_a_gpu_gives_the_same_gradient(name, family):
    model, wrap, task, examples = build(name, family)
    exact = learner(copy.deepcopy(model), wrap, task)
    ours = learner(model.float().cuda(), wrap, task, where="cuda")
    for each in (exact, ours):
        each.backward(examples, 0)
    difference = ours.optimizer.gradients.cpu() - exact.optimizer.gradients
    assert difference.norm() < 1e-3 * exact.optimizer.gradients.norm()
