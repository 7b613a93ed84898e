"""report.html: a single file with no script and no link, in which all user text is escaped."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from snugfit.core.console import escaped
from snugfit.core.errors import readable
from snugfit.jobs.report.charts import Chart, Point, chart
from snugfit.jobs.report.findings import Findings
from snugfit.jobs.report.verdict import verdict

_MOST_POINTS = 400


def write_page(
    path: Path,
    title: str,
    result: Mapping[str, Any],
    settings: Mapping[str, Any],
    findings: Findings,
    log: Iterable[dict[str, Any]] = (),
) -> None:
    curves, validations = _curves(log)
    charts, diagonal = {"curves": curves}, [[(0, 0), (1, 1)]]
    if len(points := findings.get("coverage", ())) > 1:
        charts["coverage"] = [chart("share answered", "accuracy of the answers", [points])]
    if points := findings.get("more_labels", {}).get("points"):
        charts["more_labels"] = [chart("training rows", "accuracy", [points], points)]
    if bins := findings.get("bins"):
        dots = [(each.score, each.accuracy) for each in bins]
        charts["calibration"] = [chart("mean score", "accuracy", diagonal, dots)]
    if values := findings.get("values"):
        ends = [(bound(true for true, _ in values),) * 2 for bound in (min, max)]
        charts["values"] = [chart("labelled", "predicted", [ends], values)]
    shown = {
        name.replace("_", "-"): x if isinstance(x, str) else json.dumps(x, ensure_ascii=False)
        for name, x in settings.items()
        if x not in (None, "", [], ())
    }
    render = partial(_template().render, verdict=verdict(result, findings, validations))
    page = render(title=title, result=result, settings=shown, charts=charts, found=findings)
    path.write_text(escaped(page), encoding="utf-8", errors="backslashreplace")


@cache
def _template() -> Any:
    import jinja2

    source = Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["readable"] = readable
    return environment.from_string(source)


def _curves(log: Iterable[dict[str, Any]]) -> tuple[list[Chart], int]:
    """Chart each stage's training loss and each validation metric, and count the validations."""
    losses, scores = defaultdict[str, list[Point]](list), defaultdict[str, list[Point]](list)
    for line in log:
        if line.get("train_loss") is not None:
            losses[line.get("stage", "")].append((line["step"], line["train_loss"]))
        for name, value in line.get("validation", {}).items():
            scores[name] += [(line["step"], value)] * (value is not None)
    lines = [_thinned(points) for points in losses.values()]
    lone = [line[0] for line in lines if len(line) == 1]
    curves = [chart("step", "training loss", lines, lone)] if lines else []
    many = {name: _thinned(points) for name, points in scores.items() if len(points) > 1}
    curves += [chart("step", f"validation {name}", [x], x) for name, x in many.items()]
    return curves, len(scores["loss"])


def _thinned(points: list[Point]) -> list[Point]:
    size = -(-len(points) // _MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]
