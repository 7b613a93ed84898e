"""Whether an export can stand in for its model, in words."""

from typing import Any, NamedTuple

from snugfit.jobs.results import EvaluateResult
from snugfit.tasks.registry import TASKS

_POINTS = 0.3  # the loss of a score, out of 100, that is accepted
_CHANCE_ROWS = 2  # so many borderline rows may go either way
_ENOUGH_ROWS = 500
_USUAL_DIFFERENCE = 0.15  # twice that of the worst model measured, which kept its accuracy


class Verdict(NamedTuple):
    trusted: bool | None  # None if it takes labelled rows, or more of them, to tell
    verdict: str


def judge(export: dict[str, Any], scores: tuple[EvaluateResult, EvaluateResult] | None) -> Verdict:
    """Judge an export by its manifest and, if there are any, by the model's scores and its own."""
    if not export["int8"]:
        return Verdict(True, "Safe to use: it computes what the model does.")
    if not export.get("token_scales"):
        return Verdict(
            False,
            "Export it again with --overwrite: an earlier version wrote it, and a row's result "
            "depends on the rows beside it.",
        )
    doubt = "Not tried on real texts. Before you ship it, run this again with --eval FILE."
    if scores:
        before, after = scores
        metric = next(name for name in TASKS[export["task"]].kind.choices if name != "loss")
        lost = 100 * (before["metrics"][metric] - after["metrics"][metric])
        unit, units = ("query", "queries") if "queries" in after else ("row", "rows")
        count = after.get("queries", after["rows"])
        change = f"loses {lost:.2f} points of" if not lost <= 0 else "loses no"
        found = f"on {count:,} {unit if count == 1 else units} it {change} {metric}"
        if not lost <= max(_POINTS, 100 * _CHANCE_ROWS / count):
            return Verdict(False, f"Less accurate: {found}. If that matters, leave --int8 out.")
        if lost <= _POINTS and count >= _ENOUGH_ROWS:
            return Verdict(True, f"Safe to use: {found}.")
        doubt = f"Too few {units} to be sure: {found}. It takes {_ENOUGH_ROWS} or more."
    if TASKS[export["task"]].generates:
        doubt = f"Many of its texts will be worded differently. {doubt}"
    if not (difference := export["relative_difference"]) <= _USUAL_DIFFERENCE:
        return Verdict(
            False,
            f"Do not trust it yet: on random tokens its outputs are off by {difference:.0%}, and "
            f"{_USUAL_DIFFERENCE:.0%} is the most that is usual. {doubt}",
        )
    return Verdict(None, f"Probably fine: it follows the model as closely as is usual. {doubt}")
