"""The warm start: fit a classifier's head on frozen features, before anything else is trained.

A random head sends noise back through the encoder for the first few hundred steps. One that is
already right lets a single epoch do the work of several (Kumar et al. 2022, "LP-FT").
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.models.heads.classifier import Classifier

# From strong to weak, each fit starting from the last. They apply to a summed loss, on features
# of unit variance.
_PENALTIES = (1e4, 1e3, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
_FOLDS = 5
_BIAS_INPUT = 10.0  # the constant feature that carries the bias; large, so it is barely penalised
# A confident head learns only from the few rows that it gets wrong, and
# its large weights magnify every change in the encoder. With the logits cut to a third, which
# changes no prediction, an epoch of Banking77 ends with a held-out loss of 0.30 instead of 0.36.
SOFTENING = 1 / 3

_Regression = Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor]


def fit_head(
    model: Classifier,
    features: Tensor,
    classes: Tensor,
    weights: Tensor,
    scale: float,
    precise: bool = False,
) -> None:
    """Make the head a logistic regression on `features`, [rows, width], from `model.features`.

    `classes` has each row's, or its probability of each. The logits are multiplied by `scale`.
    The quick fit ends short of the optimum, at a point that a rounding in the inputs can move by
    1e-2. Inputs that depend on the number of workers need the `precise` one, which takes up to
    four times as long.
    """
    output = model.output
    assert output is not None
    where = "cpu" if output.weight.is_mps else output.weight.device  # MPS has no float64
    features, classes, weights = (x.to(where) for x in (features, classes, weights))
    inputs = model.adapt_head(features)
    # A head without a bias cannot centre its input.
    mean = inputs.mean(0) if output.bias is not None else inputs.new_zeros(inputs.shape[1])
    spread = (inputs - mean).square().mean().sqrt().clamp_min(1e-6)
    bias_input = _BIAS_INPUT * (output.bias is not None)
    inputs = functional.pad((inputs - mean) / spread, (0, 1), value=bias_input)

    regress = _regress_precisely if precise else _regress_quickly
    penalty, start = _choose_penalty(regress, inputs, classes, weights, output.out_features)
    fitted = regress(inputs, classes, weights, penalty, start) * scale
    with torch.no_grad():
        slopes = fitted[:, :-1] / spread
        output.weight.copy_(slopes)
        if output.bias is not None:
            output.bias.copy_(_BIAS_INPUT * fitted[:, -1] - slopes @ mean)


def _choose_penalty(
    regress: _Regression, inputs: Tensor, classes: Tensor, weights: Tensor, labels: int
) -> tuple[float, Tensor]:
    """Weaken the penalty for as long as that lowers the loss on a fifth of each class.

    A head that merely memorised a small set would leave fine-tuning no error to learn from.
    """
    likeliest = classes if classes.ndim == 1 else classes.argmax(1)
    order = likeliest.argsort(stable=True)
    held_out = torch.zeros_like(likeliest, dtype=torch.bool)
    held_out[order[_FOLDS // 2 :: _FOLDS]] = True
    held_out &= likeliest.bincount()[likeliest] > 1
    best = 10.0, inputs.new_zeros(labels, inputs.shape[1])
    if not held_out.any():
        return best
    train, lowest = ~held_out, float("inf")
    for penalty in _PENALTIES:
        fitted = regress(inputs[train], classes[train], weights[train], penalty, best[1])
        loss = float(_loss(inputs[held_out] @ fitted.T, classes[held_out], weights[held_out]))
        if loss >= lowest:
            break
        lowest, best = loss, (penalty, fitted)
    return best


def _loss(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    return functional.cross_entropy(logits, classes, reduction="none") @ weights


def _objective(
    inputs: Tensor, classes: Tensor, weights: Tensor, penalty: float
) -> Callable[[Tensor], Tensor]:
    def of(fitted: Tensor) -> Tensor:
        loss = _loss(inputs @ fitted.T, classes, weights) + penalty / 2 * fitted.square().sum()
        return loss / len(classes)

    return of


def _regress_quickly(
    inputs: Tensor, classes: Tensor, weights: Tensor, penalty: float, start: Tensor
) -> Tensor:
    return _minimise(_objective(inputs, classes, weights, penalty), start, 1e-6)


def _regress_precisely(
    inputs: Tensor, classes: Tensor, weights: Tensor, penalty: float, start: Tensor
) -> Tensor:
    """Fit in float64, preconditioned so that the curvature is similar in every direction."""
    inputs, weights = inputs.double(), weights.double()
    curvature = (inputs.T * weights) @ inputs / len(start)
    curvature.diagonal().add_(penalty)
    there = torch.linalg.cholesky(curvature / len(inputs))
    back, objective = there.inverse(), _objective(inputs, classes, weights, penalty)
    found = _minimise(lambda point: objective(point @ back), start.double() @ there, 1e-12)
    return (found @ back).float()


def _minimise(objective: Callable[[Tensor], Tensor], start: Tensor, tolerance: float) -> Tensor:
    point = start.clone().requires_grad_()
    solver = torch.optim.LBFGS(
        [point],
        max_iter=60,
        history_size=10,
        tolerance_change=tolerance,
        line_search_fn="strong_wolfe",
    )

    def measure() -> Tensor:
        solver.zero_grad()
        loss = objective(point)
        loss.backward()
        return loss.detach()

    solver.step(measure)
    return point.detach()
