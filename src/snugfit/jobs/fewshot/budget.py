"""Time estimates for few-shot plans, and the choice of the largest that fits in --budget."""

from typing import NamedTuple

from snugfit.jobs.fewshot import plan as planning
from snugfit.jobs.fewshot.plan import (
    ADAPT_BATCH,
    HEAD_ROWS,
    MOST_SHOTS,
    WARM_START_ROWS,
    FewshotSizes,
    Plan,
)
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.training.costs import Cost

_START_SECONDS, _MODEL_SECONDS = 8.0, 1.5  # importing, and loading or saving a model
_MARGIN = 0.85  # of the budget, since an estimate is rough


class Costs(NamedTuple):
    cloze: Cost
    student: Cost
    encoder: Cost  # --model, which embeds the rows for `auto`
    nli: Cost


def allowed(options: FewshotOptions) -> float:
    """Return the most seconds that a plan may be estimated at."""
    return _MARGIN * 60 * options.budget


def choose_plan(options: FewshotOptions, sizes: FewshotSizes, costs: Costs) -> Plan:
    plans = list(planning.candidates(options, sizes))
    fitting = (plan for plan in plans if estimate(plan, options, sizes, costs) <= allowed(options))
    return next(fitting, plans[-1])


def estimate(plan: Plan, options: FewshotOptions, sizes: FewshotSizes, costs: Costs) -> float:
    """Estimate a plan's seconds in one process, leaving out the scoring of --eval."""
    cloze, student, shots = costs.cloze, costs.student, min(sizes.shots, MOST_SHOTS)
    masked = 0.15 * cloze.tokens
    seconds = _START_SECONDS + cloze.training(options.adapt, ADAPT_BATCH, masked)
    if sizes.method == "setfit":
        return seconds + student.training(plan.steps[0], 2 * plan.batch_size) + shots * student.row
    distil = student.training(plan.student_steps, plan.student_batch_size) + _MODEL_SECONDS
    if sizes.method == "auto":
        return seconds + _teaching(plan, sizes, costs) + distil

    words: float = 0 if list(sizes.word_sizes) == [1] else max(sizes.word_sizes)
    scoring = plan.pool_rows * len(sizes.word_sizes) * (cloze.row + words * cloze.word)
    scoring *= options.distill or len(plan.steps) > 1
    rows = min(plan.batch_size, max(sizes.shots, 1)) if len(plan.steps) == 1 else plan.batch_size
    if plan.mlm_weight:
        rows, words = rows * (2 if sizes.method == "adapet" else 4), words + masked / 2
    for steps in plan.steps:
        each = cloze.training(steps, rows, words) + scoring
        seconds += plan.patterns * (plan.repetitions if steps else 1) * (each + 2 * _MODEL_SECONDS)
    return seconds + options.distill * (distil + min(plan.pool_rows, WARM_START_ROWS) * student.row)


def _teaching(plan: Plan, sizes: FewshotSizes, costs: Costs) -> float:
    """Estimate the seconds of `auto` before its student trains."""
    rows = plan.pool_rows + min(sizes.shots, MOST_SHOTS)
    head = sizes.student_infers * (min(rows, HEAD_ROWS) * costs.student.row + _MODEL_SECONDS)
    if plan.keeps_head:
        return head
    passes = sizes.has_nli * max(len(plan.hypotheses), 1)
    each = (1 + plan.compares) * costs.encoder.row + plan.patterns * costs.cloze.row
    loads = plan.patterns + bool(passes)
    return rows * (each + passes * costs.nli.row) + loads * _MODEL_SECONDS + head
