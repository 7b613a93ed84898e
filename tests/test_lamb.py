import numpy as np
import pytest
import torch

from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.schedule import Phases, Schedule
from snugfit.engine.optim.updates import OptimizerSettings

LR, DECAY, EPSILON, BETA1, BETA2 = 0.01, 0.05, 1e-6, 0.9, 0.98


def plain_lamb(weights, steps, variant):
    """As the two libraries' kernels have it, one tensor at a time, in float64."""
    means, squares = ({name: 0 * w for name, w in weights.items()} for _ in range(2))
    for t, gradients in enumerate(steps, 1):
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        for name, w in weights.items():
            g, decayed = gradients[name] / max(1, norm), w.ndim > 1
            m = means[name] = BETA1 * means[name] + (1 - BETA1) * g
            v = squares[name] = BETA2 * squares[name] + (1 - BETA2) * g**2
            if variant == "nvidia":
                m, v = m / (1 - BETA1**t), v / (1 - BETA2**t)
            u = m / (np.sqrt(v) + EPSILON) + DECAY * decayed * w
            ratio = np.linalg.norm(w) / np.linalg.norm(u) if w.any() and u.any() else 1
            if variant == "nvidia" and not decayed:
                ratio = 1
            elif variant == "deepspeed" and w.any() and u.any():
                ratio = min(max(ratio, 0.01), 0.3)
            weights[name] = w - LR * ratio * u
    return weights


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-7), (torch.float32, 1e-5)])
@pytest.mark.parametrize("variant", ["nvidia", "deepspeed"])
def test_lamb_equals_the_plain_version_and_passes_over_a_bad_step(variant, dtype, error):
    rng = np.random.default_rng(0)
    # Sizes that put the ratio of the norms under, inside and over DeepSpeed's limits, and at zero.
    shapes = {"tiny": (5, 7), "usual": (3, 11), "large": (9, 2), "zero": (4, 4), "bias": (6,)}
    scales = {"tiny": 1e-4, "usual": 0.05, "large": 5, "zero": 0, "bias": 0.1}
    weights = {name: rng.normal(size=shape) * scales[name] for name, shape in shapes.items()}
    weights["idle"] = np.ones(3)
    steps = [
        {name: rng.normal(size=w.shape) * scale * (name != "idle") for name, w in weights.items()}
        for scale in [0.01, 3] * 10  # clipped every other time
    ]
    model = torch.nn.ParameterDict({n: torch.tensor(w, dtype=dtype) for n, w in weights.items()})
    settings = OptimizerSettings(DECAY, EPSILON, 1.0, (BETA1, BETA2), f"lamb-{variant}")
    optimizer = Optimizer(model, settings)

    for index, gradients in enumerate(steps):
        if index % 7 == 0:
            optimizer.gradients[3] = torch.nan if index else torch.inf
            assert not optimizer.step(LR).isfinite()
        optimizer.gradients.zero_()
        for name, gradient in gradients.items():
            model[name].grad.copy_(torch.from_numpy(gradient))
        optimizer.step(LR)
    for name, expected in plain_lamb(weights, steps, variant).items():
        np.testing.assert_allclose(model[name].detach(), expected, rtol=error, atol=error)


def test_the_polynomial_schedule_is_nvidias():
    schedule = Schedule(6e-3, 7038, 2001, "polynomial", power=0.5)
    assert schedule.lr(1000) == pytest.approx(3e-3, rel=1e-3)
    assert schedule.lr(2001) == pytest.approx(0.846 * 6e-3, rel=1e-3)
    assert 0 < schedule.lr(7037) < 1e-4


def test_wsd_holds_the_peak_and_then_falls():
    schedule = Schedule(6, 10, 2, "wsd", decay_share=0.4)
    falling = [6 * (1 - (done / 4) ** 0.5) for done in (1, 2, 3)]
    assert [schedule.lr(step) for step in range(10)] == pytest.approx([2, 4, *[6] * 5, *falling])


def test_each_phase_warms_up_again():
    phases = Phases((Schedule(4, 3, 1), Schedule(2, 2, 1)))
    assert [phases.lr(step) for step in range(phases.steps)] == [2, 4, 2, 1, 2]
    assert [taken for taken in range(1, 6) if phases.ends_phase(taken)] == [3, 5]
