"""A search model beside its start and BM25, and the return to the start if that is better."""

import math
from collections.abc import Iterable
from statistics import fmean, stdev
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import figure
from snugfit.data.dataset.judgements import grouped
from snugfit.data.schema.rows import Row
from snugfit.jobs.finetune.parts import Parts, load_parts
from snugfit.jobs.inference.scoring import MetricStates
from snugfit.jobs.inference.search_scores import bm25_state
from snugfit.jobs.report.comparison import comparison, verdicts
from snugfit.jobs.report.findings import Findings
from snugfit.tasks.supervised.search import Search
from snugfit.tasks.task import MetricState

_ENOUGH_QUERIES = 30  # with fewer, a drop must exceed its standard error to count


def against_start(
    parts: Parts, rows: Iterable[Row], start: MetricStates, trained: MetricStates
) -> tuple[MetricStates, dict[str, Any], Findings, list[str]]:
    """Leave the better weights in the model.

    Returns:
        Their scores, the keys that the run's result gains, the report's findings, and a warning
        if training did harm.
    """
    task = parts.task
    assert isinstance(task, Search)
    with grouped(rows) as data:
        states = {"trained": trained.total, "start": start.total, "bm25": bm25_state(task, data)}
    metrics = {name: task.metrics(state) for name, state in states.items()}
    shown = {k: figure(x[task.metric]) for k, x in metrics.items() if task.metric in x}
    scores = f"{task.metric} {shown['trained']}, against {shown['start']} for the start"
    log.info(f"Validation {scores}" + (f" and {shown['bm25']} for BM25" if "bm25" in shown else ""))

    # With --dimensions, the short vectors count too.
    names = [name for name in metrics["start"] if name == task.metric or "_at_" in name]
    drop = fmean(metrics["start"][name] - metrics["trained"][name] for name in names)
    is_worse = not (drop <= 0 and math.isfinite(metrics["trained"]["loss"]))
    is_kept = is_worse and parts.start.keeps_head and not drop <= _noise(task.metric, states)
    warnings = []
    if is_kept:
        weights = load_parts(parts.start, parts.options).model.hf_model.state_dict()
        parts.model.hf_model.load_state_dict(weights)
        warnings = [f"Training made the model worse ({scores}), so the start is kept."]
        log.warning(f"{warnings[0]} Try a lower --lr, or check the data.")
    elif is_worse and parts.start.keeps_head:
        log.warning(
            f"The model scores below its start ({scores}), but by less than chance on so few "
            "queries, so it stays. To be sure, validate on more with --eval or --eval-share."
        )
    more = {"kept_start": is_kept, "baselines": {k: metrics[k] for k in ("start", "bm25")}}
    saved = start if is_kept else trained
    tests = verdicts(saved.total, {"its start": start.total, "BM25": states["bm25"]})
    return saved, more, comparison(task, states) | tests, warnings


def _noise(metric: str, states: dict[str, MetricState]) -> float:
    """Return the standard error of the change on a few queries, or 0 if there are enough."""
    pairs = zip(states["trained"]["each"], states["start"]["each"], strict=True)
    changes = [
        after[metric] - before[metric] for (_, after), (_, before) in pairs if metric in after
    ]
    return stdev(changes) / len(changes) ** 0.5 if 1 < len(changes) < _ENOUGH_QUERIES else 0.0
