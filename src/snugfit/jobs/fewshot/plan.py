"""The hyperparameters of a few-shot run, as a series of ever cheaper candidate plans."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from snugfit.core.errors import counted, listed
from snugfit.jobs.fewshot.models import Models
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.training.spec import from_json
from snugfit.tasks.fewshot.ensemble import quotas

MOST_SHOTS = 10_000  # labelled rows that a regression or a sampler of pairs holds in memory
WARM_START_ROWS = 2048
HEAD_ROWS = 512  # that the head is fitted on, when the student is an inference model
ADAPT_BATCH = 16
PAIRS = 40  # for each row, in an epoch of SetFit
_FRAGMENTS = 8  # for each labelled row, when there is no pool


class PlanSize(NamedTuple):
    pool_rows: int
    epochs: float  # of the student; for SetFit, the share of its usual pairs
    patterns: int = 1
    repetitions: int = 1


class Approach(NamedTuple):
    """What `auto` asks of its models.

    Attributes:
        hypotheses: The inference model reads a single text with each. A pair needs none.
        keeps_head: Whether that model is itself the classifier, and needs no pool.
        compares: Whether the encoder compares the two texts of a pair.
    """

    hypotheses: tuple[str, ...] = ()
    keeps_head: bool = False
    compares: bool = False


_TRAINED = (
    *(PlanSize(rows, 3) for rows in (20_000, 14_000, 10_000, 7000, 5000, 3500, 2500, 2000)),
    *(PlanSize(2000, epochs) for epochs in (2, 1)),
    *(PlanSize(rows, 1) for rows in (1500, 1000)),
)
_AUTO = (*_TRAINED, *(PlanSize(rows, 0, patterns=0) for rows in (2000, 1000, 500, 200)))
_KEPT_HEAD = tuple(PlanSize(0, epochs, patterns=0) for epochs in (4, 2, 1, 0))
_PATTERNS = (
    *(PlanSize(rows, 2, 6, 3) for rows in (1_000_000, 200_000, 40_000, 10_000)),
    *(PlanSize(rows, 2, 6) for rows in (10_000, 5000, 3000, 2000)),
    *(PlanSize(rows, 2, 4) for rows in (2000, 1000)),
    *(PlanSize(rows, 2, 3) for rows in (1000, 700)),
    *(PlanSize(rows, 2, 2) for rows in (700, 500)),
    *(PlanSize(rows, 2, 1) for rows in (500, 200)),
)


@dataclass(frozen=True)
class Plan:
    """A few-shot run's hyperparameters, stored so that it resumes unchanged on any machine.

    Attributes:
        pool_rows: The size of the pool's sample or, without a pool, the number of fragments.
        patterns: How many of the run's patterns are used, from the first on.
        steps: The steps of each generation's pattern models, or of SetFit's one model.
        is_published: Whether to follow the papers exactly, with none of snugfit's additions.
        hypotheses, keeps_head, compares: See `Approach`.
    """

    pool_rows: int
    patterns: int
    repetitions: int
    steps: Sequence[int]
    batch_size: int
    lr: float
    mlm_weight: float
    student_steps: int
    student_batch_size: int
    student_lr: float
    temperature: float
    warmup: float
    is_published: bool
    hypotheses: Sequence[str]
    keeps_head: bool
    compares: bool

    @classmethod
    def stored(cls, values: dict[str, Any]) -> Self:
        """Read a manifest's plan. A field that is newer than the run had its default there."""
        return from_json(cls, Approach()._asdict() | values)

    @property
    def approach(self) -> Approach:
        return Approach(tuple(self.hypotheses), self.keeps_head, self.compares)


@dataclass(frozen=True)
class FewshotSizes:
    """The facts about the data and the models on which a plan depends.

    Attributes:
        word_sizes: The distinct lengths of the label words, in tokens.
        lrs: The default fine-tuning rates of the masked LM and of the student.
        student_infers: Whether the student starts from the inference model.
    """

    method: str
    counts: Sequence[int]
    pool: int
    patterns: int
    word_sizes: Sequence[int]
    lrs: tuple[float, float]
    approach: Approach
    has_nli: bool
    student_infers: bool

    @property
    def shots(self) -> int:
        return sum(self.counts)


def candidates(options: FewshotOptions, data: FewshotSizes) -> Iterator[Plan]:
    """Yield the candidate plans, the most expensive first."""
    if options.preset:
        patterns, repetitions = (1, 1) if data.method == "adapet" else (data.patterns, 3)
        rows = max(10_000 * len(data.counts), 20_000)
        yield _plan(options, data, PlanSize(rows, 0, patterns, repetitions))
    elif data.method == "setfit":
        for halvings in range(24):
            yield _plan(options, data, PlanSize(0, 0.5 ** (halvings / 2), patterns=0))
    elif data.student_infers:
        # Its frozen features are poor, so without its own head it has to be trained.
        for size in _KEPT_HEAD if data.approach.keeps_head else _TRAINED:
            yield _plan(options, data, size)
    else:
        for size in _AUTO if data.method == "auto" else _PATTERNS:
            size = size._replace(patterns=1, repetitions=1) if data.method == "adapet" else size
            yield _plan(options, data, size)


def _plan(options: FewshotOptions, data: FewshotSizes, size: PlanSize) -> Plan:
    """Build the plan of one size. An option that the user has set always wins."""
    method, paper, use = data.method, bool(options.preset), data.approach
    available = data.pool or max(_FRAGMENTS * data.shots, 500)
    rows = 0 if use.keeps_head else min(options.pool_rows or size.pool_rows, available)
    rows = min(rows, _AUTO[0].pool_rows) if method == "auto" else rows
    patterns = data.patterns if options.pattern else min(size.patterns, data.patterns)
    repetitions = options.repetitions or size.repetitions
    if not options.distill and method != "ipet":
        patterns = repetitions = 1

    usual = 1 / 17 if method == "adapet" else 1e-4 * (paper and data.pool > 0)
    mlm_weight = _given_or(options.mlm_weight, usual)
    has_pool_mlm = method != "adapet" and mlm_weight > 0
    batch_size = options.batch_size or (4 if has_pool_mlm else 16)
    if method == "setfit":
        pairs = PAIRS * min(data.shots, MOST_SHOTS)
        steps = [_steps(options, pairs / batch_size, size.epochs or 1, 1)]
    else:
        fixed = (1000 if has_pool_mlm or method == "adapet" else 250) if paper else None
        sizes = _generation_sizes(options, data)
        steps = [_cloze_steps(options, n, batch_size, fixed) for n in sizes]

    student_batch = 8 if use.keeps_head else 16 if paper or data.student_infers else 32
    student_batch = (options.batch_size if method == "auto" else None) or student_batch
    per_epoch = (rows + min(data.shots, MOST_SHOTS) * (method == "auto")) / student_batch
    student_steps = math.ceil(per_epoch * size.epochs)
    if method == "auto":
        student_steps = _steps(options, per_epoch, size.epochs, 0)
    student_lr = 1e-5 if paper else data.lrs[1] / 2 if use.keeps_head else data.lrs[1]
    student_lr = _given_or(options.lr if method == "auto" else None, student_lr)
    lr = 2e-5 if method == "setfit" else 1e-5 if paper else data.lrs[0] / 2
    warmup = {"adapet": 0.06, "setfit": 0.1}.get(method, 0.0 if paper else 0.1)
    return Plan(
        pool_rows=0 if method == "setfit" else rows,
        patterns=patterns,
        repetitions=repetitions,
        steps=[] if method == "auto" else steps,
        batch_size=batch_size,
        lr=_given_or(options.lr, lr),
        mlm_weight=mlm_weight,
        student_steps=_given_or(options.student_steps, 5000 if paper else student_steps),
        student_batch_size=student_batch,
        student_lr=_given_or(options.student_lr, student_lr),
        temperature=_given_or(options.temperature, 1.0 if method == "auto" else 2.0),
        warmup=_given_or(options.warmup, warmup),
        is_published=paper,
        **use._asdict(),
    )


def _given_or(given: Any, otherwise: Any) -> Any:
    return otherwise if given is None else given


def _steps(options: FewshotOptions, per_epoch: float, epochs: float, least: int) -> int:
    limits = [] if options.epochs is None else [math.ceil(options.epochs * per_epoch)]
    limits += [] if options.max_steps is None else [options.max_steps]
    return min(limits, default=max(math.ceil(epochs * per_epoch), least))


def _cloze_steps(options: FewshotOptions, rows: int, batch_size: int, fixed: int | None) -> int:
    per_epoch = max(rows / batch_size, 1)
    usual = fixed or min(max(math.ceil(3 * per_epoch), 25), 250)
    return _steps(options, per_epoch, 0, usual) if rows else 0


def _generation_sizes(options: FewshotOptions, data: FewshotSizes) -> list[int]:
    """Return the size of each generation's training set. The iPET paper grows it to 1,000."""
    sizes = [data.shots]
    while data.method == "ipet" and len(sizes) < (options.generations or 20):
        has_enough = sizes[-1] >= (1000 if options.preset else 200) and len(sizes) > 1
        if has_enough and not options.generations:
            break
        sizes.append(data.shots + sum(quotas(data.counts, len(sizes), options.growth)))
    return sizes


def describe(plan: Plan, options: FewshotOptions, data: FewshotSizes, models: Models) -> str:
    """List a plan's stages for the log."""
    student, cloze = models.name_of(models.student), models.name_of(models.cloze or models.student)
    rows = f"{plan.pool_rows:,} of {counted(data.pool, 'unlabelled row')}"
    rows = rows if data.pool else f"{plan.pool_rows:,} fragments of the labelled rows"
    lines = [f"train {cloze} on the pool for {options.adapt:,} steps"] if options.adapt else []
    if data.method == "setfit":
        pairs = f"{counted(plan.steps[0], 'step')} of {plan.batch_size} pairs"
        lines += [f"train {student} for {pairs}, and fit its head"]
    elif plan.keeps_head:
        lines += [f"map the classes of {student} to the labels"]
    elif data.method == "auto":
        readers = filter(None, ["model", models.cloze if plan.patterns else None, models.nli])
        lines += [f"read {rows} with {' and '.join(dict.fromkeys(map(models.name_of, readers)))}"]
        lines[-1] += f", asking {listed(plan.hypotheses, 3)}" if plan.hypotheses else ""
        lines += ["weigh what they say, and label those rows"]
    else:
        steps = ", then ".join(f"{steps:,}" for steps in plan.steps)
        each = f"{counted(plan.patterns, 'pattern')}, {counted(plan.repetitions, 'time')} each"
        lines += [f"train {cloze} on {each}, for {steps} steps at rate {plan.lr:g}"]
        lines += [f"label {rows}"] if options.distill or len(plan.steps) > 1 else []
    steps = f"{counted(plan.student_steps, 'step')} of {plan.student_batch_size} rows"
    steps += f" at rate {plan.student_lr:g}"
    if plan.keeps_head:
        lines += [f"train it on the labelled rows, in {steps}"] if plan.student_steps else []
    elif data.method != "setfit" and options.distill:
        taught = f"teach {student} those labels, in {steps}"
        lines += [taught if plan.student_steps else f"fit the head of {student} to those labels"]
    return "\n".join(f"  {n}. {line}" for n, line in enumerate(lines, 1))
