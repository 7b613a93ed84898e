"""The rows that a student trains on, and those on which it is compared with its teacher."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from snugfit.core.console import log
from snugfit.core.files import fingerprint
from snugfit.data.dataset.cached_rows import CachedRows, cache_rows
from snugfit.data.dataset.pool import spread_sample
from snugfit.data.schema.rows import Row
from snugfit.engine.speed import Speed
from snugfit.jobs.distil.inputs import DistilInputs
from snugfit.jobs.finetune.search_rows import SearchRows, search_rows
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.training.costs import Cost
from snugfit.models.loading import load_config
from snugfit.tasks.registry import STUDENTS, new_task
from snugfit.tasks.task import Supervised

_FORMAT = 1
_COMPARED_ROWS, _MOST_HELD_SHARE = 500, 0.05
_BUDGET_EPOCHS, _BUDGET_SHARE, _FEWEST_ROWS = 2, 0.8, 200
_TOKEN_BYTES = 4


@dataclass(frozen=True)
class StudentRows:
    """The labelled rows and then the unlabelled, in the cache. It stands in for `SearchRows`.

    Attributes:
        unlabelled: How many of `rows` are.
        compared: Rows that the student does not train on, unless there are no others.
    """

    inputs: DistilInputs
    rows: CachedRows
    unlabelled: int
    compared: CachedRows
    search: SearchRows | None

    @property
    def fingerprint(self) -> str:
        return self.rows.folder.name

    def suited(self, task: Supervised, options: TrainOptions) -> Supervised:
        """Return the task's student, with the settings that follow from the teacher."""
        task = self.search.suited(task, options) if self.search else task
        teacher = self.inputs.teacher
        theirs = new_task(task.name, teacher.labels, SimpleNamespace())
        student = STUDENTS[task.name](**vars(task)).following(
            theirs.with_settings(teacher.decoding)
        )
        if task.name == "embed":
            student = student.replace(matches_vectors=self.inputs.keeps_layers)
        return student.fitted(self.inputs.rows.found, ())

    def __len__(self) -> int:
        return len(self.search or self.inputs.rows) + self.unlabelled

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)


def student_rows(inputs: DistilInputs, options: TrainOptions, wanted: int) -> StudentRows:
    """Copy the rows to the cache, with a sample of about `wanted` unlabelled ones."""
    search = search_rows(inputs.rows, options, inputs.continued) if inputs.rows else None
    total = sum(pool.count for pool in inputs.pools)
    sizes = [-(-pool.count * wanted // total) for pool in inputs.pools]
    # A few unlabelled rows are held out, since agreement on a few dozen labelled ones says little.
    lack = 0 if options.eval_share == 0 else max(_COMPARED_ROWS - len(inputs.eval_rows), 0)
    held = min(lack, int(_MOST_HELD_SHARE * sum(sizes)))
    pools = [(pool.fingerprint, size) for pool, size in zip(inputs.pools, sizes, strict=True)]
    labelled = search.fingerprint if search else inputs.rows.fingerprint
    key = fingerprint(_FORMAT, labelled, pools, held, options.seed)

    def unlabelled(is_held: bool) -> Iterator[Row]:
        samples = (
            pool.sample(n, options.seed) for pool, n in zip(inputs.pools, sizes, strict=True)
        )
        for place, row in enumerate(chain.from_iterable(samples)):
            if is_held == (place * held % sum(sizes) < held):
                yield from _inputs_of(row, inputs.task)

    def training() -> Iterator[Row]:
        # Pairs without a grade need not be relevant, once a teacher can say.
        is_guessed = search and inputs.task == "rank" and not search.summary.has_negatives
        for row in search or inputs.rows or ():
            yield row._replace(label=None) if is_guessed else row
        inputs.rows.source.check_unchanged()
        yield from unlabelled(is_held=False)

    rows = cache_rows(key, training())

    def compared() -> Iterator[Row]:
        validation = inputs.eval_rows
        some: Iterable[Row] = spread_sample(validation, len(validation), _COMPARED_ROWS, seed=0)
        some = some if validation else () if held else islice(rows, _COMPARED_ROWS)
        yield from islice((x for row in some for x in _inputs_of(row, inputs.task)), _COMPARED_ROWS)
        yield from unlabelled(is_held=True) if held else ()

    count = rows.count() - len(search or inputs.rows)
    others = cache_rows(fingerprint(key, inputs.eval_rows.fingerprint), compared())
    return StudentRows(inputs, rows, count, others, search)


def _inputs_of(row: Row, task: str) -> list[Row]:
    """Return what `predict` would take of a row: for search, each text or each pair."""
    first, *others = row.texts
    texts: list[Any] = [row.texts]
    if task == "embed":
        texts = [(text,) for text in row.texts]
    elif task == "rank":
        texts = [(first, passage) for passage in others]
    return [row._replace(texts=each, label=None, offsets=None) for each in texts]


def row_seconds(inputs: DistilInputs, options: TrainOptions, speed: Speed) -> tuple[float, float]:
    """Estimate the time that the teacher takes to read a row, and the student to train on it."""
    preview = [row for pool in inputs.pools for row in pool.preview] or islice(inputs.rows, 200)
    tokens = 2 + fmean(len(" ".join(row.texts).encode()) for row in preview) / _TOKEN_BYTES
    configs = load_config(inputs.teacher.folder), load_config(inputs.model, options.keep_layers)
    teacher, student = (Cost.of(config, min(tokens, 512), speed) for config in configs)
    rows, steps = options.batch_size or 32, 1000
    sequences = max(tokens / 512, 1)
    return sequences * teacher.row, sequences * student.training(steps, rows) / steps / rows


def affordable_rows(inputs: DistilInputs, options: TrainOptions, speed: Speed) -> int:
    """Return how many unlabelled rows the budget lets the teacher read and the student learn."""
    reading, training = row_seconds(inputs, options, speed)
    total, seconds = sum(pool.count for pool in inputs.pools), 60 * (options.budget or 0)
    rows = int(_BUDGET_SHARE * seconds / (reading + _BUDGET_EPOCHS * training)) - len(inputs.rows)
    if (rows := max(rows, _FEWEST_ROWS)) < total:
        log.warning(f"The --budget has time for {rows:,} of the {total:,} unlabelled rows.")
    return min(rows, total)
