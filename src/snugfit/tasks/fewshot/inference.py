"""Using a model trained on natural language inference (NLI) for a user's own labels.

Its `relations` are the names of its classes, such as entailment, neutral and contradiction.
"""

from collections.abc import Sequence

import numpy as np

from snugfit.core.examples import Indices
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.fewshot.experts import Features, Matrix, anchored

RELATIONS = ("contradiction", "entailment", "neutral")
OPINION = ("It was great.",)  # a hypothesis that needs no names, and one pass for any labels
EXPERT = "inference"
_SPREAD = 4.0  # the usual size of such a model's logits
_TRUST = 0.5  # in the logit that a label is named after, before any labelled row is seen
_BIAS_INPUT = 3.0  # large, so that the bias is barely penalised
_ITERATIONS = 300


def _stem(name: str) -> str:
    """Make names such as "entails" and "ENTAILMENT" agree."""
    name = name.casefold()
    return next(filter(name.startswith, ("entail", "contradict")), name)


def can_infer(relations: Sequence[str]) -> bool:
    return "entail" in map(_stem, relations)


def name_hypotheses(names: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return a hypothesis for each label, from the phrases of its name."""
    return tuple(f"This example is {' or '.join(phrases)}." for phrases in names)


def name_weights(labels: Sequence[str], relations: Sequence[str]) -> Matrix:
    """Map relations to the labels that are named after them, as [labels, relations].

    One other label, such as not_entailment, stands for the remaining relations. All the weights
    are 0 if there are more.
    """
    weights = np.array([[_stem(a) == _stem(b) for b in relations] for a in labels], float)
    others = ~weights.any(1)
    weights[others] = ~weights.any(0)
    return weights / np.maximum(weights.sum(1, keepdims=True), 1) * (others.sum() <= 1)


def text_experts(
    logits: Matrix, relations: Sequence[str], hypotheses: Sequence[str], classes: Indices
) -> Features:
    """Score how far each text entails each hypothesis, given [rows, hypotheses, relations]."""
    stems = list(map(_stem, relations))
    entailed = stems.index("entail")
    denied = stems.index("contradict") if "contradict" in stems else entailed - 1
    margins = logits[..., entailed] - logits[..., denied]
    if tuple(hypotheses) == OPINION:
        return {EXPERT: anchored(margins, classes)}, {}
    return {}, {EXPERT: margins}


def pair_experts(
    logits: Matrix, relations: Sequence[str], labels: Sequence[str], classes: Indices
) -> Features:
    """Use a pair's logits, [rows, relations], as a view; or without labelled rows, by name."""
    logits = logits - logits.mean(1, keepdims=True)
    if len(classes):
        return {EXPERT: anchored(logits, classes)}, {}
    return {}, {EXPERT: logits @ name_weights(labels, relations).T}


def regress_on_logits(logits: Matrix, classes: Indices, prior: Matrix) -> tuple[Matrix, Matrix]:
    """Fit a logistic regression from relations to labels, penalised for leaving `prior`.

    Args:
        logits: [rows, relations].
        prior: [labels, relations], from `name_weights`. With no rows, it decides alone.

    Returns:
        The slopes, [labels, relations], and the biases, [labels].
    """
    labels, relations = prior.shape
    centring = (np.eye(relations) - 1 / relations) / _SPREAD
    inputs = np.column_stack([logits @ centring, np.full(len(logits), _BIAS_INPUT)])
    fitted = start = np.column_stack([_TRUST * _SPREAD * prior, np.zeros(labels)])
    # Newton's steps under a fixed bound on the curvature (Böhning 1992), so none overshoots.
    step = np.linalg.inv(inputs.T @ inputs / 2 + np.eye(relations + 1))
    for _ in range(_ITERATIONS):
        errors = softmax(inputs @ fitted.T)
        errors[np.arange(len(classes)), classes] -= 1
        fitted = fitted - (errors.T @ inputs + fitted - start) @ step
    return fitted[:, :-1] @ centring, _BIAS_INPUT * fitted[:, -1]
