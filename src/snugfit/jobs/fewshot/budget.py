"""How long a plan will take, and so the richest one that fits in a budget."""

from typing import Any, NamedTuple, Self

from snugfit.engine.speed import Speed
from snugfit.jobs.fewshot.plan import ADAPT_BATCH, MOST_SHOTS, WARM_START_ROWS, Plan, Shape, candidates
from snugfit.jobs.options import FewshotOptions

_START_SECONDS, _MODEL_SECONDS = 8.0, 1.5  # importing, and loading or saving a model
_MARGIN = 0.85  # of the budget, since an estimate is rough
_OTHER_WORK = 1.3  # a real layer, against the bare products that `Speed` is timed on


class Cost(NamedTuple):
    """Of one model, in seconds."""

    row: float  # a forward pass
    update: float  # the optimizer's part of a step
    word: float  # the logits of the whole vocabulary, at one place
    tokens: float  # in a row

    @classmethod
    def of(cls, config: Any, tokens: float, speed: Speed) -> Self:
        width, depth = getattr(config, "hidden_size", 768), getattr(config, "num_hidden_layers", 12)
        body = depth * width * (4 * width + 2 * getattr(config, "intermediate_size", 4 * width))
        table = width * getattr(config, "vocab_size", 0)
        row = _OTHER_WORK * tokens * (body + 4 * depth * width * tokens) / speed.products
        return cls(row, (body + table) / speed.updates, table / speed.products, tokens)

    def training(self, steps: int, rows: float, words: float = 0) -> float:
        return steps * (3.5 * rows * (self.row + words * self.word) + self.update)


Costs = tuple[Cost, Cost]  # of the masked LM and the student


def choose_plan(options: FewshotOptions, shape: Shape, costs: Costs) -> Plan:
    plans = list(candidates(options, shape))
    seconds = _MARGIN * 60 * options.budget
    return next((plan for plan in plans if estimate(plan, options, shape, costs) <= seconds), plans[-1])


def estimate(plan: Plan, options: FewshotOptions, shape: Shape, costs: Costs) -> float:
    """In seconds, for one process, without the scoring of --eval."""
    (cloze, student), shots = costs, min(shape.shots, MOST_SHOTS)
    hidden = 0.15 * cloze.tokens
    seconds = _START_SECONDS + cloze.training(options.adapt, ADAPT_BATCH, hidden)
    if shape.method == "setfit":
        return seconds + student.training(plan.steps[0], 2 * plan.batch_size) + shots * student.row
    taught = student.training(plan.student_steps, plan.student_batch_size) + _MODEL_SECONDS
    if shape.method == "auto":
        each = student.row + plan.patterns * cloze.row
        return seconds + (plan.pool_rows + shots) * each + taught + plan.patterns * _MODEL_SECONDS

    words: float = 0 if list(shape.word_sizes) == [1] else max(shape.word_sizes)
    scoring = plan.pool_rows * len(shape.word_sizes) * (cloze.row + words * cloze.word)
    scoring *= options.distill or len(plan.steps) > 1
    rows = min(plan.batch_size, max(shape.shots, 1)) if len(plan.steps) == 1 else plan.batch_size
    if plan.mlm_weight:
        rows, words = rows * (2 if shape.method == "adapet" else 4), words + hidden / 2
    for steps in plan.steps:
        each = cloze.training(steps, rows, words) + scoring
        seconds += plan.patterns * (plan.repetitions if steps else 1) * (each + 2 * _MODEL_SECONDS)
    return seconds + options.distill * (taught + min(plan.pool_rows, WARM_START_ROWS) * student.row)


