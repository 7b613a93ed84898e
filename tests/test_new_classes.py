"""Continuing from a trained classifier with classes that it does not have."""

import pytest
import tiny
import torch
import transformers

import snugfit
from snugfit import UserError

OLD, NEW = ("fruit", "river"), ("metal",)


@pytest.fixture(scope="module")
def two(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    options = {"lr": 5e-3, "epochs": 6, "eval_share": 0, "precision": "fp32"}
    snugfit.train(tiny.rows(80, labels=OLD), folder, model=base, **options)
    return folder


def accuracy(folder, labels):
    return snugfit.evaluate(folder, tiny.rows(60, seed=1, labels=labels))["metrics"]["accuracy"]


def test_with_rows_of_every_class_it_is_fine_tuned(train, two, tmp_path):
    result = train(tiny.rows(90, seed=2), model=two, epochs=6)
    assert 'Adding "metal" to the 2 classes' in result["warnings"][0]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run")
    assert stock.config.label2id == {"fruit": 0, "river": 1, "metal": 2}
    assert accuracy(tmp_path / "run", OLD + NEW) > 0.95


def test_without_rows_of_the_old_classes_their_weights_stay(train, two, tmp_path):
    result = train(tiny.rows(40, labels=NEW), model=two, epochs=None)
    before, after = tiny.weights(two), tiny.weights(tmp_path / "run")
    assert result["steps"] == 0
    assert all(torch.equal(old, after[name][: len(old)]) for name, old in before.items())
    assert accuracy(tmp_path / "run", NEW) > 0.8
    assert accuracy(tmp_path / "run", OLD) > 0.6


def test_absent_classes_are_not_trained_against(train, two, tmp_path, stop_at):
    rows = tiny.rows(40, labels=("fruit", "metal"))
    options = {"model": two, "weight_decay": 0, "adam_epsilon": 1e-3, "checkpoint_every": 1}
    train(rows, **options)
    river = [tiny.weights(folder)["classifier.weight"][1] for folder in (two, tmp_path / "run")]
    torch.testing.assert_close(*river, atol=1e-5, rtol=0)
    with stop_at(3):
        train(rows, out="stopped", **options)
    train(rows, out="stopped", **options)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "stopped")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*tiny.rows(20, labels=OLD), {"text": "a fig", "label": "fruits"}], 'mean "fruit"'),
        ([row | {"label": n % 2} for n, row in enumerate(tiny.rows(20))], "--new-head"),
        ([{"text": row["text"], "kind": row["label"][0]} for row in tiny.rows(20)], "--new-head"),
    ],
)
def test_a_slip_or_another_job_is_refused(train, two, rows, message):
    with pytest.raises(UserError, match=message):
        train(rows, model=two)
