"""fp16 and its loss scale."""

import pytest
import tiny
import torch
import transformers
from test_learner import UNEVEN, learner, without_dropout

from snugfit import UserError
from snugfit.engine.device import choose_device
from snugfit.engine.optim import loss_scale
from snugfit.engine.state import State
from snugfit.models.config import fits_fp16


def test_a_scaled_loss_gives_the_same_steps():
    plain, scaled = (learner(without_dropout("bert"), scales_loss=x) for x in (False, True))
    for seed in range(5):
        figures = [
            each.step(tiny.examples([7, 2, 4], seed=seed), 1e-2, 0) for each in (plain, scaled)
        ]
        torch.testing.assert_close(figures[0][:2], figures[1][:2])
    torch.testing.assert_close(scaled.optimizer.weights, plain.optimizer.weights)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_small_gradients_survive_fp16_only_when_scaled(where):
    def gradients(precision, scales_loss):
        model = without_dropout("bert").float().to(where)
        weights = torch.full((3,), 1e-6).numpy()
        ours = learner(model, 10_000, weights, where, precision, scales_loss=scales_loss)
        ours.backward(tiny.examples(UNEVEN[:4]), 0)
        return ours.optimizer.gradients / (ours.optimizer.loss_scale.factor if scales_loss else 1)

    exact = gradients("fp32", False)
    lost, kept = ((gradients("fp16", x) - exact).norm() / exact.norm() for x in (False, True))
    assert kept < 0.02 < 0.1 < lost


def test_the_scale_halves_at_an_overflow_and_doubles_after_calm(monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_TO_GROW", 3)
    scale, powers = loss_scale.LossScale(torch.device("cpu")), []
    for skipped in (0, 0, 1, 1, 0, 0, 0, 0, 0, 0):
        scale.update(torch.tensor(float(skipped)))
        powers.append(scale.factor.log2().item())
    assert powers == [14, 14, 13, 12, 12, 12, 13, 13, 13, 14]


def test_overflows_count_as_divergence_only_once_the_scale_is_spent():
    state = State()
    for step in range(1, 15):
        state.note_step(step, 0.7, torch.inf, 2 ** (15 - step))
    for step in range(15, 19):
        state.note_step(step, 0.7, torch.inf, 1)
    with pytest.raises(UserError, match="diverged"):
        state.note_step(19, 0.7, torch.inf, 1)


def test_t5_takes_fp16_only_when_forced(pretend_gpus, said):
    pretend_gpus("", generation=7)

    def chosen(kind, precision):
        fits = fits_fp16(transformers.AutoConfig.for_model(kind))
        return choose_device("auto", precision, None, training=True, fits_fp16=fits).precision

    assert [chosen(kind, "auto") for kind in ("bert", "t5", "mt5")] == ["fp16", "fp32", "fp32"]
    assert chosen("t5", "fp16") == "fp16"
    assert "known to overflow" in said()


def test_a_run_in_fp16_resumes_with_its_scale(train, tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr(loss_scale, "_START", 2.0**24)  # so that the first steps overflow
    options = {"precision": "fp16", "checkpoint_every": 3, "epochs": 3}
    assert train(out="unbroken", **options)["metrics"]["accuracy"] > 0.8
    with stop_at(8):
        train(**options)
    assert train(**options)["resumed_from_step"] == 6
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_may_change_to_fp16_and_back(train, stop_at):
    for precision, step in (("fp32", 4), ("fp16", 4)):
        with stop_at(step):
            train(precision=precision, checkpoint_every=3)
    assert train(precision="fp32")["resumed_from_step"] == 6
