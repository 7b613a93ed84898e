"""A worker's part in distillation: the teacher labels the rows once, and the student trains."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import dropwhile, islice
from typing import Any

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.places import address
from snugfit.data.dataset.cached_rows import CachedRows
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.jobs.distil.comparison import agreement, timed_answers
from snugfit.jobs.finetune.budget import FORWARD, Clock, Pace, with_steps
from snugfit.jobs.finetune.parts import Parts, StartPayload, fit, load_parts
from snugfit.jobs.finetune.race import Plan, planned
from snugfit.jobs.finetune.worker import FinetunePayload, train
from snugfit.jobs.inference.model_info import trained_in
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.options import LoadOptions, TrainOptions
from snugfit.jobs.results import Side, TrainResult
from snugfit.jobs.training.soft_labels import with_soft_labels
from snugfit.jobs.training.spec import JobSpec, from_json, model_at
from snugfit.jobs.training.stages import Scores, Scoring, Stages
from snugfit.launch.launcher import Json, WorkerContext
from snugfit.tasks.supervised.distil import Student, Teacher

_TIMED_STEPS = 6
_LOW_AGREEMENT = 0.5


@dataclass(frozen=True)
class DistilPayload:
    """The addresses of the staged inputs. See `StudentRows` for the rows, `Clock` for the time."""

    student: Json  # a `FinetunePayload`
    teacher: Sequence[str]  # (name, address)
    rows: str
    count: int
    unlabelled: int
    compared: str
    started: float


def run_worker(spec: JobSpec, worker: WorkerContext) -> TrainResult:
    payload, options = from_json(DistilPayload, spec.payload), from_json(TrainOptions, spec.options)
    run = replace(from_json(FinetunePayload, payload.student), rows=payload.count)
    start, compared = from_json(StartPayload, run.starts[0]), list(CachedRows.at(payload.compared))
    stages = Stages(spec, options, replace(worker, on_log=lambda _: None))
    teacher = cache(partial(_load_teacher, payload, start.task_name, options, worker))
    stages.begin(lambda: teacher() and load_parts(start, options).model)

    profile = partial(_profile, teacher, payload, run, compared)
    their_side, their_answers = stages.once("teacher", profile)
    if start.task_name == "regress":
        unit = {"mean": np.mean(their_answers), "spread": np.std(their_answers) or 1.0}
        start = replace(start, task=start.task | unit)
    parts = replace(load_parts(start, options), model=None)
    task = parts.task
    assert isinstance(task, Student)
    soft_labels = _soft_labels(stages, teacher, payload, task, parts)
    teacher.cache_clear()

    def side_by_side(scorer: Scorer, model: Any, metrics: dict[str, float]) -> dict[str, Any]:
        answers, speed = timed_answers(scorer, compared)
        size = round(sum(each.nbytes for each in model.hf_model.parameters()) / 1e6, 1)
        ours = Side(model=start.model[0], metrics=metrics, megabytes=size, rows_per_second=speed)
        alike = agreement(start.task_name, answers, their_answers)
        log.info(f"Agreement and speed are measured on {counted(len(compared), 'row')}.")
        if alike < _LOW_AGREEMENT:
            log.warning(
                f"The student's agreement with its teacher is only {alike:.2f}. Try more "
                "--unlabeled texts, more --epochs or a larger student."
            )
        sides = {"teacher": their_side, "student": ours, "agreement": alike}
        return sides | {"unlabeled_rows": payload.unlabelled}

    with with_soft_labels(parts.store, task, soft_labels) as store:
        bias = next(iter(soft_labels)).mean(0).tolist()
        start = replace(start, store=address(store.folder), head_bias=bias)
        plan = Plan(start, [])
        if options.budget:
            clock = Clock(60 * options.budget, payload.started)
            pace = _pace(stages, start, options, clock)
            scored_rows = run.eval_rows + len(compared)
            plan = planned(stages, start, pace, clock, len(store), scored_rows, options)
        result = train(spec, run, options, worker, plan, side_by_side)
    stages.clear()
    return result


def _load_teacher(
    payload: DistilPayload, task: str, options: TrainOptions, worker: WorkerContext
) -> ModelRunner:
    """Load it as `predict` would. The workers share out a model's rows, but not an export's."""
    loading = LoadOptions(task=task, micro_batch_tokens=options.micro_batch_tokens)
    teacher = trained_in(model_at(*payload.teacher), loading)
    if not teacher.export:
        loading = replace(loading, device=worker.device, precision=options.precision)
    runner = teacher.load(loading, comm=worker.comm)
    assert isinstance(runner, ModelRunner)
    return runner


def _profile(
    teacher: Callable[[], ModelRunner],
    payload: DistilPayload,
    run: FinetunePayload,
    rows: list[Row],
) -> tuple[Side, list[Any]]:
    """Score and time the teacher, and return its answers for `rows` too."""
    scorer, metrics, folder = Scorer.local(teacher()), {}, model_at(*payload.teacher)
    if run.held_out:
        scored = scorer.score(CachedRows.at(run.held_out), run.eval_rows, run.halves, quiet=True)
        metrics = scored.metrics(scorer.info.task)
    answers, speed = timed_answers(scorer, rows)
    weights = set(folder.needed()) - set(folder.needed(weights=False))
    size = round(sum((folder.path / name).stat().st_size for name in weights) / 1e6, 1)
    return Side(model=folder.name, metrics=metrics, megabytes=size, rows_per_second=speed), answers


def _soft_labels(
    stages: Stages,
    load: Callable[[], ModelRunner],
    payload: DistilPayload,
    task: Student,
    parts: Parts,
) -> Scores:
    """Have the teacher read the rows that it has not read in an earlier start of the run."""
    numbered, cut = enumerate(CachedRows.at(payload.rows)), [0, 0]

    def run(examples: Examples) -> Ragged:
        if "cut" in examples.columns:
            cut[:] = cut[0] + int(examples["cut"].values.sum()), cut[1] + len(examples)
        return load().run(examples)

    def start() -> Scoring:
        log.info(f"The teacher labels the rows, on {load().where}")
        teacher = Teacher(load().task, load().tokenizer, run)

        def score(wanted: Indices) -> Any:
            rest = dropwhile(lambda entry: entry[0] < wanted[0], numbered)
            chunks = in_chunks(row for _, row in islice(rest, len(wanted)))
            return np.concatenate([task.soft_labels(x, parts.tokenizer, teacher) for x in chunks])

        return score

    scores = stages.scored("soft-labels", "Labelling", payload.count, start)
    if cut[0]:
        length = load().tokenizer.max_length
        log.warning(f"The teacher read only {length:,} tokens of {cut[0]:,} of {cut[1]:,} texts.")
    return scores


def _pace(stages: Stages, start: StartPayload, options: TrainOptions, clock: Clock) -> Pace:
    """Time a few of the student's steps."""

    def trial() -> tuple[Pace, float]:
        began = time.monotonic()
        parts = load_parts(start, options)
        load, store = time.monotonic() - began, parts.store
        hparams = with_steps(parts.hparams, _TIMED_STEPS, len(store), options)
        with stages.trial("timing", parts.model) as context:
            token = fit(replace(parts, hparams=hparams), context, store)
        example = token * store.tokens / len(store)
        return Pace(load, example, FORWARD * example), clock.spent

    pace, spent = stages.once("pace", trial)
    clock.advance_to(spent)
    return Pace(*pace)
