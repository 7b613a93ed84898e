"""Masked LM and T5 on packed batches, against the stock models on one row at a time."""

import copy
from functools import partial

import numpy as np
import pytest
import texts
import tiny
import torch
import transformers
from torch.nn.functional import cross_entropy

from snugfit.core.examples import Examples, Ragged
from snugfit.core.seeds import row_keys
from snugfit.engine.device import Device
from snugfit.engine.evaluation import evaluate, forward
from snugfit.engine.learner import Learner
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.heads.language import LanguageModel
from snugfit.models.ops import sparse_relu, vocabulary_loss
from snugfit.tasks.pretraining.denoising import Denoising
from snugfit.tasks.pretraining.masking import Masking
from snugfit.tasks.pretraining.vocabulary import Vocabulary

VOCABULARY = Vocabulary.of(texts.tokenizer(texts.WORDS[: len(tiny.WORDS) - 26]))
LENGTHS, TARGET_LENGTHS = [150, 9, 9, 8, 3, 70, 2], [4, 30, 1, 7, 7, 140, 2]
_T5 = {"d_model": 24, "d_kv": 6, "d_ff": 40, "num_heads": 3, "num_layers": 2}
T5 = {
    "t5": {"model_type": "t5"},
    "t5 1.1": {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": {"model_type": "mt5", "num_decoder_layers": 3},
}
KINDS = [*tiny.PACKED, "bert+pair", "albert+pair", *T5]


def build(kind, dropout=0.0):
    """The stock model, its task, and examples of uneven lengths."""
    torch.manual_seed(0)
    examples = tiny.examples(LENGTHS, segments="+" in kind)
    if kind in T5:
        sizes = _T5 | {"vocab_size": len(tiny.WORDS), "decoder_start_token_id": 0}
        config = transformers.AutoConfig.for_model(**sizes | T5[kind], dropout_rate=dropout)
        auto, task = transformers.AutoModelForSeq2SeqLM, Denoising(VOCABULARY, 0)
        examples.columns["targets"] = tiny.examples(TARGET_LENGTHS, seed=1)["tokens"]
    else:
        family = kind.removesuffix("+pair")
        names = [name for name in tiny.config(family).to_dict() if "dropout" in name]
        config = tiny.config(family, **{name: dropout * n for n, name in enumerate(names, 1)})
        auto, task = transformers.AutoModelForMaskedLM, Denoising(VOCABULARY)
        examples = Masking(VOCABULARY, 0.3).apply(examples, row_keys(0, np.arange(len(LENGTHS))))
        if "+" in kind:
            auto = transformers.AutoModelForPreTraining
            examples.columns["pair"] = Ragged.from_scalars(np.arange(len(LENGTHS)) % 2)
    return tiny.shaken(auto.from_config(config, attn_implementation="eager")), task, examples


def stock_logits(model, examples):
    """Of each target, and of each pair."""
    tokens, pairs = [], []
    for index in range(len(examples)):
        row = {n: torch.tensor(c.rows()[index])[None].long() for n, c in examples.columns.items()}
        if model.config.is_encoder_decoder:
            tokens.append(model(row["tokens"], labels=row["targets"]).logits[0])
            continue
        segments = {"token_type_ids": row["segments"]} if "segments" in row else {}
        outputs = model(row["tokens"], **segments)
        tokens.append(outputs[0][0, row["positions"][0]])
        pairs += [outputs[1]] if "pair" in row else []
    return torch.cat(tokens), torch.cat(pairs) if pairs else None


def labels(examples, name):
    return torch.from_numpy(examples[name].values).long()


def stock_loss(model, examples):
    tokens, pairs = stock_logits(model, examples)
    loss = cross_entropy(tokens, labels(examples, "targets"))
    return loss if pairs is None else loss + cross_entropy(pairs, labels(examples, "pair"))


def learner(model, task, tokens=10_000, where="cpu", precision="fp32", **settings):
    optimizer = Optimizer(model, OptimizerSettings(**settings))
    return Learner(
        LanguageModel(model), task, optimizer, Device(torch.device(where), precision, tokens)
    )


@pytest.mark.parametrize("tokens", [10_000, 80])
@pytest.mark.parametrize("kind", [*KINDS, "deberta-v2"])
def test_loss_and_gradients_equal_the_stock_models(kind, tokens, monkeypatch):
    tiny.scale_instead_of_dropping(monkeypatch)
    monkeypatch.setattr(vocabulary_loss, "_CHUNK_LOGITS", {"cpu": 1})  # chunks of 64 rows
    monkeypatch.setattr(sparse_relu, "_MOST_ACTIVE", 1)  # for T5's longer micro-batches
    reference, task, examples = build(kind, dropout=0.1 * (kind in KINDS))
    ours = learner(copy.deepcopy(reference), task, tokens)
    loss = stock_loss(reference.train(), examples)
    loss.backward()

    close = partial(torch.testing.assert_close, **tiny.tolerance(reference))
    close(ours.backward(examples, 0), loss.detach())
    expected = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    gradients = ours.optimizer.by_name(ours.optimizer.gradients)
    close({name: gradients.pop(name) for name in expected}, expected)
    assert not any(rest.any() for rest in gradients.values())
    assert ours.model.is_packed == (kind in KINDS)


@pytest.mark.parametrize("kind", ["bert+pair", "modernbert", "t5"])
def test_scores_equal_the_stock_models_however_rows_are_batched(kind):
    model, task, examples = build(kind, dropout=0.1)
    examples["targets"].values[::5] = VOCABULARY.separator  # like a sentinel, this is not text
    (logits, pairs), targets = stock_logits(model, examples), labels(examples, "targets")
    text = targets != VOCABULARY.separator
    expected = {
        "loss": stock_loss(model, examples),
        "token_loss": cross_entropy(logits[text], targets[text]),
        "token_accuracy": (logits.argmax(1) == targets)[text].double().mean(),
    }
    if pairs is not None:
        expected["pair_accuracy"] = (pairs.argmax(1) == labels(examples, "pair")).double().mean()
    for tokens in (10_000, 20):
        device = Device(torch.device("cpu"), "fp32", tokens)
        metrics = task.metrics(evaluate(LanguageModel(model), task, [examples], device))
        assert metrics == pytest.approx({name: x.item() for name, x in expected.items()}, rel=1e-5)


def test_scoring_keeps_nothing_for_each_row():
    model, task, examples = build("bert")
    model, device = LanguageModel(model), Device(torch.device("cpu"), "fp32", 10_000)
    few, many = (evaluate(model, task, [examples] * chunks, device) for chunks in (1, 10))
    assert {k: np.shape(x) for k, x in many.items()} == {k: np.shape(x) for k, x in few.items()}
    assert task.metrics(many) == pytest.approx(task.metrics(few))


def test_the_logits_of_all_targets_never_exist_at_once(monkeypatch):
    monkeypatch.setattr(vocabulary_loss, "_CHUNK_LOGITS", {"cpu": 100 * 5000})
    decoder, states = torch.nn.Linear(8, 5000), torch.randn(1000, 8, requires_grad=True)
    targets = torch.randint(5000, (1000,))
    with torch.profiler.profile(profile_memory=True) as profile:
        ours = vocabulary_loss.summed_loss(states, decoder, targets)
        gradients = torch.autograd.grad(ours, [states, *decoder.parameters()])
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 100 * 5000 * 4
    plain = cross_entropy(decoder(states), targets, reduction="sum")
    expected = torch.autograd.grad(plain, [states, *decoder.parameters()])
    torch.testing.assert_close((ours, *gradients), (plain, *expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_a_batch_without_targets_adds_nothing(kind):
    model, task, _ = build(kind, dropout=0.1)
    special = Examples({"tokens": Ragged.from_rows([[2, 3, 3]], np.int32)})
    examples = Masking(VOCABULARY).apply(special, row_keys(0, np.arange(1)))
    ours = learner(model, task)
    assert ours.step(examples, 1e-3, 0)[:2].tolist() == [0, 0]
    assert task.metrics(evaluate(ours.model, task, [examples], ours.device))["loss"] == 0


def test_spans_are_written_in_a_batch_as_for_each_row_alone():
    model, _, examples = build("t5 1.1")
    sources, write = tiny.as_lists(examples["tokens"]), LanguageModel(model).write
    end = write(sources[:1], 8, [1])[0][2][0]  # so that the rows end at different steps
    together = write(sources, 8, [end])
    assert len({len(row) for row in together}) > 1
    for row, source in zip(together, sources, strict=True):
        assert np.ravel(row) == pytest.approx(np.ravel(write([source], 8, [end])[0]), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_whole_steps_run_on_the_meta_device(kind):
    model, task, examples = build(kind, dropout=0.1)
    ours = learner(model.float().to("meta"), task, 200, "meta", rule="lamb-nvidia")
    assert ours.step(examples, 1e-3, seed=0).is_meta
    outputs = forward(partial(task.outputs, ours.model.eval()), task, examples, ours.device)
    assert outputs.shape == (len(examples["targets"].values) + len(examples) * ("+" in kind), 2)


@pytest.mark.parametrize("kind", ["bert+pair", "roberta", "modernbert", "t5 1.1"])
@pytest.mark.parametrize(
    ("where", "precision", "error"),
    [
        ("cpu", "fp32", 1e-4),
        ("cpu", "bf16", 0.2),
        pytest.param("cuda", "fp32", 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", "bf16", 0.2, marks=pytest.mark.gpu),
    ],
)
def test_other_devices_and_precisions_stay_close(kind, where, precision, error):
    model, task, examples = build(kind)
    ours = learner(copy.deepcopy(model).float().to(where), task, where=where, precision=precision)
    exact = learner(model, task)
    for each in (exact, ours):
        each.backward(examples, 0)
    difference = ours.optimizer.gradients.cpu() - exact.optimizer.gradients
    assert 0 < difference.norm() < error * exact.optimizer.gradients.norm()
    scores = [task.metrics(evaluate(x.model, task, [examples], x.device)) for x in (ours, exact)]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=error)
