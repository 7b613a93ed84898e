"""The warm start: fit a classifier's head on frozen features, before anything else is trained.

A random head sends noise back through the encoder for the first few hundred steps. One that is
already right lets a single epoch do the work of several (Kumar et al. 2022, "LP-FT").
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.core.console import log
from snugfit.models.heads.classifier import Classifier

# From strong to weak, each fit starting from the last. They apply to a summed loss, on features
# of unit variance.
PENALTIES = (1e4, 1e3, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
_FOLDS = 5
BIAS_INPUT = 10.0  # the constant feature that carries the bias; large, so it is barely penalised
# A confident head learns only from the few rows that it gets wrong, and
# its large weights magnify every change in the encoder. With the logits cut to a third, which
# changes no prediction, an epoch of Banking77 ends with a held-out loss of 0.30 instead of 0.36.
SOFTENING = 1 / 3
ROUGH_TOLERANCE = 1e-4
# The regression computes every row's logits hundreds of times, and L-BFGS keeps some 32 copies of
# the head. Where either is more numbers than this, the head is made of class means instead.
_MOST_NUMBERS, _HEAD_COPIES = 1 << 26, 32
_SHARPNESSES = 2 ** (torch.arange(-8, 9) / 2)
_SCORED_ROWS = 256  # to choose among those

_Regression = Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor]


def fit_head(
    model: Classifier,
    features: Tensor,
    classes: Tensor,
    weights: Tensor,
    scale: float,
    precise: bool = False,
    rough: bool = False,
) -> None:
    """Make the head a logistic regression on `features`, [rows, width], from `model.features`.

    `classes` has each row's, or its probability of each. The logits are multiplied by `scale`.
    The quick fit ends short of the optimum, at a point that a rounding in the inputs can move by
    1e-2. Inputs that depend on the number of workers need the `precise` one, which takes up to
    four times as long. The `rough` one takes half as long.
    """
    output = model.output
    assert output is not None
    where = "cpu" if output.weight.is_mps else output.weight.device  # MPS has no float64
    features, classes, weights = (x.to(where) for x in (features, classes, weights))
    inputs = model.adapt_head(features)
    # A head without a bias cannot centre its input.
    mean = inputs.mean(0) if output.bias is not None else inputs.new_zeros(inputs.shape[1])
    spread = (inputs - mean).square().mean().sqrt().clamp_min(1e-6)
    bias_input = BIAS_INPUT * (output.bias is not None)
    inputs = functional.pad((inputs - mean) / spread, (0, 1), value=bias_input)

    labels = output.out_features
    if is_too_wide(labels, *inputs.shape):
        log.info(f"With {labels:,} labels, the head starts from each one's mean features.")
        fitted = _imprint(inputs, _likeliest(classes), weights, labels) * scale
    else:
        roughly = partial(_regress_quickly, tolerance=ROUGH_TOLERANCE)
        regress = _regress_precisely if precise else roughly if rough else _regress_quickly
        penalty, start = _choose_penalty(regress, inputs, classes, weights, labels)
        fitted = regress(inputs, classes, weights, penalty, start) * scale
    with torch.no_grad():
        slopes = fitted[:, :-1] / spread
        output.weight.copy_(slopes)
        if output.bias is not None:
            output.bias.copy_(BIAS_INPUT * fitted[:, -1] - slopes @ mean)


def is_too_wide(labels: int, rows: int, width: int) -> bool:
    """Whether a regression for so many labels would take too much time and memory."""
    return labels * max(rows, _HEAD_COPIES * width) > _MOST_NUMBERS


def _choose_penalty(
    regress: _Regression, inputs: Tensor, classes: Tensor, weights: Tensor, labels: int
) -> tuple[float, Tensor]:
    """Weaken the penalty for as long as that lowers the loss on a fifth of each class.

    A head that merely memorised a small set would leave fine-tuning no error to learn from.
    """
    held_out = _held_out(_likeliest(classes))
    best = 10.0, inputs.new_zeros(labels, inputs.shape[1])
    if not held_out.any():
        return best
    train, lowest = ~held_out, float("inf")
    for penalty in PENALTIES:
        fitted = regress(inputs[train], classes[train], weights[train], penalty, best[1])
        loss = float(_loss(inputs[held_out] @ fitted.T, classes[held_out], weights[held_out]))
        if loss >= lowest:
            break
        lowest, best = loss, (penalty, fitted)
    return best


def _likeliest(classes: Tensor) -> Tensor:
    return classes if classes.ndim == 1 else classes.argmax(1)


def _held_out(classes: Tensor) -> Tensor:
    """Mark a fifth of each class's rows, but never a class's only one."""
    held_out = torch.zeros_like(classes, dtype=torch.bool)
    held_out[classes.argsort(stable=True)[_FOLDS // 2 :: _FOLDS]] = True
    return held_out & (classes.bincount()[classes] > 1)


def _imprint(inputs: Tensor, classes: Tensor, weights: Tensor, labels: int) -> Tensor:
    """Point each label's weights at its class's mean (Qi et al. 2018, "imprinted weights").

    The cost grows with rows plus labels. The bias is the log prior, and the weights' length is the
    one with the lowest loss on a few held-out rows.
    """
    features, rows = inputs[:, :-1], _held_out(classes).nonzero()[:, 0]
    prior = weights.new_ones(labels).index_add_(0, classes, weights).log()
    prior, sharpness = prior - prior.mean(), 1.0
    if len(rows := rows[:: len(rows) // _SCORED_ROWS + 1]):
        rest = torch.ones_like(classes, dtype=torch.bool).index_fill_(0, rows, False)
        logits = features[rows] @ _directions(features[rest], classes[rest], labels).T
        bias = inputs[rows, -1:] / BIAS_INPUT * prior
        sharpness = min(
            _SHARPNESSES.tolist(),
            key=lambda each: float(_loss(each * logits + bias, classes[rows], weights[rows])),
        )
    slopes = sharpness * _directions(features, classes, labels)
    return torch.cat([slopes, prior[:, None] / BIAS_INPUT], 1)


def _directions(features: Tensor, classes: Tensor, labels: int) -> Tensor:
    """Return [labels, width]: the class means, at length 1 where the classes' spread is white."""
    counts, width = classes.bincount(minlength=labels), features.shape[1]
    means = features.new_zeros(labels, width).index_add_(0, classes, features)
    means /= counts.clamp_min(1)[:, None]
    residuals = (features - means[classes]).double()
    scatter = residuals.T @ residuals
    scatter.diagonal().add_(width)  # as if `width` more rows had varied alike in every direction
    covariance = scatter / (len(features) - counts.count_nonzero() + width)
    whiten = torch.linalg.cholesky(covariance).inverse().to(features.dtype)
    return functional.normalize(means @ whiten.T) @ whiten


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
    inputs: Tensor,
    classes: Tensor,
    weights: Tensor,
    penalty: float,
    start: Tensor,
    tolerance: float = 1e-6,
) -> Tensor:
    return minimise(_objective(inputs, classes, weights, penalty), start, tolerance)


def _regress_precisely(
    inputs: Tensor, classes: Tensor, weights: Tensor, penalty: float, start: Tensor
) -> Tensor:
    """Fit in float64, preconditioned so that the curvature is similar in every direction."""
    inputs, weights = inputs.double(), weights.double()
    curvature = (inputs.T * weights) @ inputs / len(start)
    curvature.diagonal().add_(penalty)
    there = torch.linalg.cholesky(curvature / len(inputs))
    back, objective = there.inverse(), _objective(inputs, classes, weights, penalty)
    found = minimise(lambda point: objective(point @ back), start.double() @ there, 1e-12)
    return (found @ back).float()


def minimise(objective: Callable[[Tensor], Tensor], start: Tensor, tolerance: float) -> Tensor:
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
