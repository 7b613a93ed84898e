"""TensorBoard and `on_log` show what metrics.jsonl holds."""

import json

import pytest


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_on_log_gets_every_line(train, tmp_path):
    lines = []
    train(epochs=4, on_log=lines.append)
    assert lines == logged(tmp_path / "run")
    assert len(lines) > 3


def test_a_tracker_that_is_down_costs_one_warning(train, said):
    assert train(epochs=4, on_log=lambda _: 1 / 0)["steps"] == 24
    assert said().count("on_log failed") == 1


def test_tensorboard_shows_each_step_once_after_a_resume(train, tmp_path, stop_at):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"epochs": 5, "tensorboard": True, "checkpoint_every": 15}
    with stop_at(25):
        train(**options)
    accuracy = train(**options)["metrics"]["accuracy"]
    board = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    losses = [line["train_loss"] for line in logged(tmp_path / "run") if "train_loss" in line]
    assert [event.step for event in board.Scalars("train/loss")] == [10, 20, 30]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses)
    assert board.Scalars("validation/accuracy")[-1].value == pytest.approx(accuracy)
