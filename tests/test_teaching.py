"""The arithmetic between a few-shot run's models, against examples small enough to work by hand."""

import math
import tracemalloc

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from snugfit.core.examples import Examples, Ragged
from snugfit.data.dataset.pool import spread_sample
from snugfit.engine.device import choose_device
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.heads.pooling import mean_pooled
from snugfit.tasks.fewshot import ensemble, experts
from snugfit.tasks.fewshot.contrast import Contrast, Pairs, paired
from snugfit.tasks.fewshot.label_words import best_words, word_sums
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.distil import Distil

CPU = choose_device("cpu", "fp32", None, training=False)
LABELS = tuple("abc")


def test_logits_are_merged_by_weight_or_else_evenly():
    logits = [np.array([[2.0, 0.0]]), np.array([[0.0, 4.0]])]
    assert ensemble.merged(logits, [0.6, 0.2]) == pytest.approx(np.array([[1.5, 1.0]]))
    assert ensemble.merged(logits, [0, 0]).tolist() == [[1.0, 2.0]]


def test_the_distillation_loss_of_a_worked_example():
    # At temperature 2 the teacher says 3/4 and 1/4, and the student 1/2 and 1/2.
    logits = Ragged.from_rows([[2 * math.log(3), 0]], np.float32)
    task, examples = Distil(("a", "b")), Examples(tiny.examples([3]).columns | {"logits": logits})
    loss = task.losses(lambda _: torch.ones(1, 2), CPU.put(task.collate(examples)))["class"]
    assert loss.item() == pytest.approx(4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)))


def test_quotas_keep_the_labels_proportions():
    assert [ensemble.quotas([3, 3, 2, 2], n, 5) for n in (1, 2)] == [
        [12, 12, 8, 8],
        [72, 72, 48, 48],
    ]
    assert [ensemble.quotas([0] * 4, n, 5) for n in (1, 2)] == [[3, 3, 2, 2], [13, 13, 12, 12]]


@given(st.integers(1, 20), st.integers(0, 99))
def test_a_model_is_taught_by_a_quarter_of_the_others(models, seed):
    chosen = ensemble.annotators(seed % models, models, np.random.default_rng(seed))
    assert len(set(chosen)) == max(round((models - 1) / 4), 1)
    assert seed % models not in chosen or models == 1


def test_rows_are_drawn_by_confidence_and_no_label_goes_without():
    logits = np.log([[0.9, 0.05, 0.05], [0.45, 0.3, 0.25], [0.1, 0.8, 0.1]])
    rng = np.random.default_rng(0)
    draws = [
        ensemble.draw_rows([logits[:1], logits[1:]], [1, 3, 2], rng, False) for _ in range(900)
    ]
    assert np.mean([first == 0 for (first,), _, _ in draws]) == pytest.approx(2 / 3, abs=0.05)
    assert all(
        repeated.tolist() == [2, 2, 2] and len(set(never)) == 2 for _, repeated, never in draws
    )


def test_petal_prefers_a_word_that_is_likely_for_one_label_alone():
    chances = np.array([[0.6, 0.3, 0.01, 0.09], [0.6, 0.01, 0.3, 0.09]])
    sums = word_sums(np.log(chances), np.array([0, 1]), 2)
    assert best_words(sums, np.array([1, 1]), 1) == [[1], [2]]


@given(st.lists(st.integers(0, 4), min_size=2).filter(lambda x: len(set(x)) > 1), st.integers(0, 9))
def test_a_partner_is_of_the_same_class_or_not_as_asked(classes, seed):
    classes, rng = np.array(classes), np.random.default_rng(seed)
    rows, alike = np.arange(len(classes)), rng.random(len(classes)) < 0.5
    partners = Pairs(classes).partners(rows, alike, rng)
    assert ((classes[partners] == classes) == alike).all()
    assert ((partners != rows) | (np.bincount(classes)[classes] == 1)).all()


def test_the_pairs_of_100_000_rows_are_never_listed():
    rng = np.random.default_rng(0)
    classes, rows = rng.integers(0, 77, 100_000), np.arange(16)
    tracemalloc.start()
    partners = Pairs(classes).partners(rows, rows % 2 == 1, rng)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(partners) == 16
    assert peak < 64 * len(classes)


def test_setfits_loss_is_on_the_cosine_of_the_stock_models_vectors():
    model, task = wrap_classifier(tiny.classifier("bert")), Contrast(LABELS)
    examples = tiny.examples([3, 9, 7, 4, 5, 5])
    ours = task.losses(model, CPU.put(task.collate(paired(examples))))["class"]
    columns = (map(torch.tensor, examples[name].rows()) for name in ("tokens", "segments"))
    vectors = torch.cat(
        [
            model.hf_model.bert(ids[None], token_type_ids=kinds[None].long())[0][:, 0]
            for ids, kinds in zip(*columns, strict=True)
        ]
    )
    alike = torch.tensor(np.equal(*examples["class"].values.reshape(-1, 2).T)).double()
    expected = (torch.cosine_similarity(vectors[::2], vectors[1::2]) - alike).square().sum()
    tiny.assert_same_outputs_and_gradients(model.hf_model, ours, expected)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra"])
@torch.no_grad()
def test_a_stock_layer_gives_the_head_the_mean_of_the_tokens(family):
    stock, examples = tiny.classifier(family), tiny.examples([9], segments=False)
    mean = stock.base_model(torch.tensor(examples["tokens"].values)[None])[0].mean(1)
    pooled, batch = mean_pooled(wrap_classifier(stock)), CPU.put(Classify(LABELS).collate(examples))
    assert torch.cosine_similarity(pooled.features(batch.inputs), mean - mean.mean()) > 0.999
    torch.testing.assert_close(pooled(batch.inputs), tiny.stock_logits(stock, examples))
    assert mean_pooled(pooled).hf_model.config.num_hidden_layers == 3


def test_leaving_a_row_out_equals_fitting_without_it():
    rng = np.random.default_rng(0)
    inputs, targets, weights = rng.normal(size=(9, 4)), rng.normal(size=(9, 2)), rng.random(9) + 1
    plain = Ridge(0.5, fit_intercept=False).fit(inputs[1:], targets[1:], weights[1:])
    ours = experts._Ridge(inputs, weights, 0.5).left_out(targets)
    np.testing.assert_allclose(ours[:1], plain.predict(inputs[:1]))


def clusters(labels, rows, noise):
    rng, true = np.random.default_rng(0), np.arange(rows) % labels
    view = rng.normal(size=(labels, 30))[true] + noise * rng.normal(size=(rows, 30))
    return experts.unit(experts.centred(view)), true, rng


def test_a_misleading_name_or_a_noisy_view_gets_little_weight():
    view, true, rng = clusters(4, 400, 1)
    views = {"good": view, "noise": experts.unit(rng.normal(size=view.shape))}
    scores, weights, accuracy = experts.stack_experts(
        views, {"wrong": np.eye(4)[true - 1]}, true[:32], 4
    )
    assert weights["good"] > 0.7
    assert min(accuracy, (scores.argmax(1) == true).mean()) > 0.9


@pytest.mark.parametrize("shots", [3, 6])
def test_self_training_improves_on_a_few_rows(shots):
    view, true, _ = clusters(3, 900, 2)
    first = experts.stack_experts({"view": view}, {}, true[:shots], 3).scores
    last = experts.self_trained(view, first, true[:shots])
    last = experts.propagated(view, experts.label_probs(last, true[:shots]), shots)
    assert (last.argmax(1) == true).mean() > (first.argmax(1) == true).mean() + 0.05


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 9))
def test_a_sample_takes_one_row_from_each_stretch(count, size, seed):
    taken, size = list(spread_sample(range(count), count, size, seed)), min(size, count)
    assert len(taken) == size
    assert all(n * count // size <= row < (n + 1) * count // size for n, row in enumerate(taken))
