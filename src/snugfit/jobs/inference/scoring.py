"""Predicting and scoring a stream of rows in chunks, in this process or on workers."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any, Literal, NamedTuple, Protocol, Self

from numpy.typing import NDArray

from snugfit.core.console import log, progress
from snugfit.core.errors import counted
from snugfit.data.dataset import judgements
from snugfit.data.dataset.judgements import Judgements
from snugfit.data.dataset.labelled import with_all_references
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import MISSING, Row
from snugfit.data.schema.task_schemas import SCHEMAS, SEARCH_TASKS
from snugfit.engine.state import diverged
from snugfit.jobs.inference.search_scores import model_state
from snugfit.tasks.metrics.row_scores import Watch
from snugfit.tasks.registry import TASKS
from snugfit.tasks.task import MetricState, Prediction, Supervised, merged

_CHUNK_SHARE = 0.25  # enough to sort into even micro-batches, and little enough to show progress
# With more labels than these, chunks shrink, since each row or each word has a logit for each.
_USUAL_LABELS, _USUAL_TAGS = 4096, 256


@dataclass(frozen=True)
class MetricStates:
    """The metric state of all the rows and, for MNLI, of the matched and mismatched halves."""

    total: MetricState
    halves: dict[str, MetricState]

    def metrics(self, task: Supervised) -> dict[str, float]:
        by_half = {f"accuracy_{k}": task.metrics(x)["accuracy"] for k, x in self.halves.items()}
        return task.metrics(self.total) | by_half


class Chunk(NamedTuple):
    rows: list[Row]
    before: int  # rows in the chunks before it
    wanted: Literal["predictions", "metrics", "outputs"] = "predictions"


class RunnerInfo(NamedTuple):
    task: Any  # None for a model that fills masks
    max_length: int
    where: str


class Model(Protocol):
    @property
    def info(self) -> RunnerInfo: ...

    def __call__(self, chunk: Chunk) -> tuple[Any, Counter[str]]:
        """Return what the chunk asks for, and counts of rows to report, such as the "cut" ones."""


@dataclass(frozen=True)
class Scorer:
    """A model run over rows in chunks. Chunks and results do not depend on where it runs.

    Attributes:
        each: Maps chunks to (chunk, the `Model`'s output for it), in order.
    """

    info: RunnerInfo
    each: Callable[[Iterable[Chunk]], Iterable[tuple[Chunk, tuple[Any, Counter[str]]]]]

    @classmethod
    def local(cls, model: Model) -> Self:
        return cls(model.info, lambda chunks: ((chunk, model(chunk)) for chunk in chunks))

    def predict(self, rows: Iterable[Row]) -> Iterator[list[Prediction]]:
        """Yield one prediction for each row, in order, a chunk at a time."""
        counts: Counter[str] = Counter()
        for chunk, (predictions, chunk_counts) in self.each(self._chunks(rows, "predictions")):
            counts.update(chunk_counts, rows=len(chunk.rows))
            for index in (n for n, row in enumerate(chunk.rows) if row.label == MISSING):
                counts["missing"] += 1
                predictions[index] = dict.fromkeys(predictions[index])
            counts["empty"] += sum("empty side" in row.notes for row in chunk.rows)
            yield predictions
        self._report(counts)

    def outputs(
        self, rows: Iterable[Row], noun: str = "rows", quiet: bool = False
    ) -> Iterator[tuple[list[Row], NDArray[Any]]]:
        """Yield each chunk of rows with what the task's `read` gives: vectors, or logits."""
        counts: Counter[str] = Counter()
        for chunk, (outputs, chunk_counts) in self.each(self._chunks(rows, "outputs")):
            counts.update(chunk_counts, rows=len(chunk.rows))
            yield chunk.rows, outputs
        if not quiet:
            self._report(counts, noun)

    def score_search(
        self, data: Judgements, quiet: bool = False, watch: Watch | None = None
    ) -> MetricStates:
        """Score a search model by query."""
        state = model_state(self.info.task, partial(self.outputs, quiet=quiet), data, watch)
        if not quiet:
            count, none = state["queries"], state["unanswered"]
            if none and not data.summary.is_fractional:
                lack = (
                    "other text in their class" if data.summary.has_classes else "relevant passage"
                )
                log.warning(f"Left out {none:,} of {count + none:,} queries, which have no {lack}.")
            if (alone := state["unrivalled"]) > count / 2:
                advice = "Go by spearman" if "pairs" in state else "Score on more passages"
                log.warning(
                    f"{alone:,} of {count:,} queries have only one passage to rank, so any model "
                    f"gets a high ndcg_10. {advice}."
                )
            log.info(
                f"Scored {count:,} {'query' if count == 1 else 'queries'} on {self.info.where}"
            )
        return MetricStates(state, {})

    def score(
        self,
        rows: Iterable[Row],
        count: int,
        halves: Sequence[str] = (),
        quiet: bool = False,
        watch: Watch | None = None,
    ) -> MetricStates:
        """Score `count` labelled rows. `halves` names each of their tables, to score them apart."""
        if self.info.task.name in SEARCH_TASKS:
            with judgements.grouped(rows) as data:
                return self.score_search(data, quiet)
        counts: Counter[str] = Counter()
        halves = halves if SCHEMAS[self.info.task.name].label == "class" else ()
        grouped, started = TASKS[self.info.task.name].generates, time.perf_counter()
        rows = with_all_references(rows) if grouped else rows

        def half_of(row: Row) -> str:
            return halves[row.table] if halves else ""

        chunks = (c for _, part in groupby(rows, half_of) for c in self._chunks(part, "metrics"))
        metric_states: dict[str, MetricState] = {}
        with progress("Scoring", None if grouped else count, "rows") as advance:
            for chunk, (state, chunk_counts) in self.each(chunks):
                half = half_of(chunk.rows[0])
                if watch:
                    watch(state["by_row"])
                metric_states[half] = merged(metric_states.get(half, {}), state)
                counts.update(chunk_counts, rows=len(chunk.rows))
                advance(len(chunk.rows))
        if not quiet:
            self._report(counts)
            inputs = f" ({counted(counts['rows'], 'different input')})" if grouped else ""
            speed = f"{count / (time.perf_counter() - started):,.0f} a second"
            log.info(f"Scored {counted(count, 'row')}{inputs} on {self.info.where}, {speed}")
        return MetricStates(reduce(merged, metric_states.values()), metric_states if halves else {})

    def _chunks(self, rows: Iterable[Row], wanted: Any) -> Iterator[Chunk]:
        task, share, before = self.info.task, _CHUNK_SHARE, 0
        if labels := len(getattr(task, "labels", ())):
            usual = _USUAL_TAGS if SCHEMAS[task.name].is_per_word else _USUAL_LABELS
            share *= min(usual / labels, 1)
        for chunk in in_chunks(rows, share):
            yield Chunk(chunk, before, wanted)
            before += len(chunk)

    def _report(self, counts: Counter[str], noun: str = "rows") -> None:
        if counts["cut"]:
            from snugfit.jobs.preparation.stores import report_cut  # and with it, pyarrow

            report_cut(counts["cut"], counts["rows"], self.info.max_length, noun, self.info.task)
        if counts["missing"]:
            log.warning(f"Predicted null for {counted(counts['missing'], 'row')} with no text.")
        if counts["empty"]:
            log.warning(f"Predicted for {counted(counts['empty'], 'row')} with an empty text.")
        for key, what in ("unanswered", "Gave no label to"), ("off_topic", "Marked as off-topic"):
            if counts[key] and counts["rows"] > 1:
                log.info(f"{what} {counts[key]:,} of {counts['rows']:,} rows.")
        if counts["truncated"]:
            log.warning(
                f"{counts['truncated']:,} of {counted(counts['rows'], 'text')} reached the limit "
                "unfinished. --max-new-tokens sets it."
            )


def check_scores(task: Supervised, metric_states: MetricStates, advice: str) -> list[str]:
    """Raise if the loss is not finite. Log and return a warning if predictions have collapsed."""
    if not math.isfinite(metric_states.total["loss"]):
        raise diverged("the model's outputs are not finite")
    if (collapse := task.collapse(metric_states.total)) is None:
        return []
    log.warning(f"{collapse} {advice}")
    return [collapse]
