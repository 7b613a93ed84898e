"""A loaded model at work on a user's rows, a chunk at a time: predicting, and scoring."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any

from snugfit.core.console import log, progress
from snugfit.core.errors import counted
from snugfit.core.examples import Examples, Ragged
from snugfit.data.labelled import with_all_references
from snugfit.data.source import Row, Source, in_chunks
from snugfit.data.tokenizer import Tokenizer
from snugfit.engine.device import Device
from snugfit.engine.evaluation import outputs_in_order
from snugfit.jobs.stores import report_cut
from snugfit.tasks.task import Prediction, Supervised, Tally, merged

_CHUNK_SHARE = 0.25  # enough to sort into even micro-batches, and little enough to show progress


@dataclass(frozen=True)
class Tallies:
    """Of all the rows and, for MNLI, of each half."""

    total: Tally
    halves: dict[str, Tally]

    def metrics(self, task: Supervised) -> dict[str, float]:
        by_half = {f"accuracy_{k}": task.metrics(x)["accuracy"] for k, x in self.halves.items()}
        return task.metrics(self.total) | by_half


@dataclass(frozen=True)
class Scorer:
    """Holds no state between calls, so threads may share it."""

    model: Any
    task: Supervised
    tokenizer: Tokenizer
    device: Device

    def predict(self, rows: Iterable[Row]) -> Iterator[list[Prediction]]:
        """One prediction for each row, in order."""
        seen: Counter[str] = Counter()
        for chunk in in_chunks(rows, _CHUNK_SHARE):
            predictions = self.task.predict(chunk, self.tokenizer, partial(self._run, seen))
            seen.update(rows=len(chunk), truncated=sum(p.get("truncated", 0) for p in predictions))
            yield predictions
        self._report(seen)

    def tally(
        self, rows: Iterable[Row], source: Source, count: int, quiet: bool = False
    ) -> Tallies:
        """Score `count` labelled rows of `source`."""
        seen: Counter[str] = Counter()
        halves = source.halves if self.task.name == "classify" else []
        grouped, started = self.task.name == "seq2seq", time.perf_counter()
        rows = with_all_references(rows) if grouped else rows
        tallies: dict[str, Tally] = {}
        with progress("Scoring", None if grouped else count, "rows") as advance:
            for half, part in groupby(rows, lambda row: halves[row.table] if halves else ""):
                for chunk in in_chunks(part, _CHUNK_SHARE):
                    tally = self.task.tally(chunk, self.tokenizer, partial(self._run, seen))
                    tallies[half] = merged(tallies.get(half, {}), tally)
                    seen.update(rows=len(chunk), truncated=tally.get("truncated", 0))
                    advance(len(chunk))
        if not quiet:
            self._report(seen)
            inputs = f" ({counted(seen['rows'], 'different input')})" if grouped else ""
            speed = f"{count / (time.perf_counter() - started):,.0f} a second"
            log.info(f"Scored {counted(count, 'row')}{inputs} on {self.device}, {speed}")
        return Tallies(reduce(merged, tallies.values()), tallies if halves else {})

    def _run(self, seen: Counter[str], examples: Examples) -> Ragged:
        if "cut" in examples.columns:
            seen["cut"] += int(examples["cut"].values.sum())
        return outputs_in_order(self.model, self.task, self.device, examples)

    def _report(self, seen: Counter[str]) -> None:
        report_cut(seen["cut"], seen["rows"], self.tokenizer.max_length, task=self.task.name)
        if seen["truncated"]:
            log.warning(
                f"{seen['truncated']:,} of {counted(seen['rows'], 'text')} reached the limit "
                "before the model had ended them. --max-new-tokens sets it."
            )
