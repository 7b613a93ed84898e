"""The report's opening: how good the model is, against what, how sure that is, and what to do."""

from collections.abc import Iterator, Mapping
from typing import Any

from snugfit.core.errors import counted, quoted
from snugfit.jobs.report.findings import Findings
from snugfit.tasks.metrics.uncertainty import SIGNIFICANCE

_WIDE, _WIDE_LOSS = 0.1, 1.5  # an interval leaves too much open: by its width, or its ends' ratio
_FEWEST_CONFUSIONS = 3
_USEFUL_SHARE = 0.5  # of the rows, that a threshold must answer to be worth suggesting


Sentence = tuple[str, ...]  # words, a command, more words


def verdict(
    result: Mapping[str, Any], found: Findings, validations: int
) -> dict[str, list[Sentence]]:
    """Return sentences under each caption. Nothing is said that `found` does not show."""
    if (main := found.get("main")) is None:
        return {}
    rows = f"{main['rows']:,} {'validation ' if 'steps' in result else ''}{main['unit']}"
    name = "mean squared error" if main["metric"] == "loss" else main["metric"]
    parts = {
        "How good": [f"Its {name} is {_shown(main['value'])} on {rows}."],
        "Against": list(_against(result, found)) or ["No baseline was measured."],
        "How sure": list(_sureness(main, validations)),
    }
    steps = list(_next_steps(result, found)) or [("Try it on rows from real use.",)]
    lines: dict[str, list[Sentence]] = {name: [(" ".join(own),)] for name, own in parts.items()}
    return lines | {"Next": steps}


def _shown(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 100 else f"{value:,.4g}"


def _lead(main: Mapping[str, Any]) -> int:
    """Return 1 if the whole interval is better than the baseline, -1 if it is worse, and else 0."""
    (low, high), (_, baseline) = main["interval"], main["baseline"]
    return (int(low > baseline) - int(high < baseline)) * (-1 if main["metric"] == "loss" else 1)


def _against(result: Mapping[str, Any], found: Findings) -> Iterator[str]:
    main = found["main"]
    if "against" in result:
        yield result["against"]["verdict"]
    yield from found.get("verdicts", ())
    if main["metric"] in result.get("teacher", {}).get("metrics", ()):
        yield f"Its teacher scores {_shown(result['teacher']['metrics'][main['metric']])}."
    if main["baseline"]:
        how, value = main["baseline"]
        leads = {1: "It is clearly better", 0: "It is not clearly better", -1: "It is worse"}
        lead = leads[_lead(main)] if main["interval"] else "Compare"
        yield f"{lead} {'than' if main['interval'] else 'that with'} {how}: {_shown(value)}."


def _sureness(main: Mapping[str, Any], validations: int) -> Iterator[str]:
    if main["interval"] is None:
        yield "Thresholds were tuned on these rows, which flatters the score."
        return
    low, high = map(_shown, main["interval"])
    yield f"On many more {main['unit']} like these, expect {low} to {high} (a 95% interval)."
    if validations > 1:
        yield "These also chose the best step, which flatters the score a little."


def _next_steps(result: Mapping[str, Any], found: Findings) -> Iterator[Sentence]:
    main, (low, high) = found["main"], found["main"]["interval"] or (0, 0)
    if main["interval"] and main["baseline"] and _lead(main) < 1:
        yield ("Do not rely on it yet.",)
    if main["interval"] is None:
        yield "Run ", "snugfit evaluate", " on other rows, for a fair score and its interval."
    elif high > _WIDE_LOSS * low if main["metric"] == "loss" else high - low > _WIDE:
        yield (f"Score it on more {main['unit']}: four times as many halve the interval.",)
    if found.get("more_labels", {}).get("helps"):
        yield "Label more rows, which would probably help: ", "snugfit suggest", " picks them."
    if (pairs := found.get("confusions")) and pairs[0][2] >= _FEWEST_CONFUSIONS:
        label, given, count = pairs[0]
        mistake = f"It takes {quoted(label)} for {quoted(given)} in {counted(count, 'row')}. "
        yield mistake, "snugfit review", " looks for wrong labels."
    useful = [x for x in found.get("limits", ()) if _USEFUL_SHARE <= x.share < 1]
    if useful:
        best = useful[-1]
        flag = (
            f"--min-accuracy {best.wanted:g}" if "steps" in result else f"--min-score {best.score}"
        )
        gives = (
            f" it answers {best.share:.0%} of these, and {best.accuracy:.1%} of those are right."
        )
        yield "Let it skip doubtful rows. With ", flag, gives


def more_labels(curve: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Read a `LearningCurve` of a sample of the `rows` training rows."""
    (fewer, before), (more, after) = curve["points"][-2:]
    is_rising = after > before and curve["p_value"] < SIGNIFICANCE
    step = (
        f"Going from {fewer:,} to {more:,} rows took a quick classifier's accuracy from "
        f"{before:.3f} to {after:.3f}"
    )
    if is_partial := 2 * curve["rows"] < rows:
        answer = f"Not known. {step}, but the model had {rows:,} rows."
    elif is_rising:
        answer = f"Probably. {step}, which is more than noise."
    else:
        noise = ", which may be noise" * (after > before)
        answer = f"No sign of it. {step}{noise}. A fine-tuned model may still gain."
    return {"points": curve["points"], "helps": is_rising and not is_partial, "answer": answer}
