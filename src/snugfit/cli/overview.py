"""The results of commands, for a terminal."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from snugfit.core.console import escaped, log
from snugfit.core.errors import counted, figure, listed, quoted, readable
from snugfit.core.places import place_of
from snugfit.data.schema.task_schemas import SCHEMAS
from snugfit.jobs.results import CheckResult, ExportResult

_SHOWN = 6  # of the commonest labels, and as many of the rarest
_SHOWN_ROWS = 3  # of those that got better, and as many that got worse


def format_check(result: CheckResult) -> str:
    tokens = "median {median:,}, 95% up to {p95:,}, longest {longest:,}".format(**result["tokens"])
    more = f" labelled and {result['unlabeled_rows']:,} not" if result["unlabeled_rows"] else ""
    lines = {
        "Format": result["format"],
        "Task": result["task"],
        "Columns": f"text {listed(result['text'])}; label {listed(result['label']) or 'none'}",
        "Rows": f"{result['rows']:,}{more}, with {result['eval_rows']:,} to validate on",
        "Model": result["model"],
        "Tokens": f"{tokens}; {result['max_length']} at a time, {result['cut_share']:.1%} cut",
        "Training": f"{counted(result['steps'], 'step')}, about {result['minutes']:,} minutes",
        "Warnings": f"{len(result['warnings'])}, above" if result["warnings"] else "none",
    }
    if counts := result["entities"] or result["labels"]:
        title = "Entities" if result["entities"] else "Labels"
        lines[title] = "\n".join([f"{len(counts):,}", *_label_rows(counts)])
    return "\n".join(f"{name:<10}{text}" for name, text in lines.items())


def format_export(result: ExportResult) -> str:
    lines = [
        f"{'int8' if result['int8'] else 'fp32'}, {result['megabytes']:,} MB",
        f"On random tokens its outputs differ from the model's by up to {result['difference']:.2g};"
        f" the largest output is {result['largest_logit']:.3g}.",
    ]
    if scores := result["metrics"]:
        lines.append(f"{'':<20}{'model':>11}{'export':>11}")
        before = result["source_metrics"]
        lines += [f"{k:<20}{figure(before[k]):>11}{figure(v):>11}" for k, v in scores.items()]
    return "\n".join([*lines, result["verdict"]])


def _format_sides(result: Mapping[str, Any]) -> str:
    sides = result["teacher"], result["student"]
    lines = {"": ["teacher", "student"]}
    shared = (name for name in result["metrics"] if name in sides[0]["metrics"])
    lines |= {name: [figure(side["metrics"][name]) for side in sides] for name in shared}
    lines["agreement"] = ["", figure(result["agreement"])]
    lines["megabytes"] = [f"{side['megabytes']:,g}" for side in sides]
    lines["rows a second"] = [f"{side['rows_per_second']:,g}" for side in sides]
    return "\n".join(f"{name:<20}{one:>11}{other:>11}" for name, (one, other) in lines.items())


def _label_rows(counts: dict[str, int]) -> list[str]:
    total = sum(counts.values())
    ranked = sorted(counts.items(), key=lambda entry: -entry[1])
    lines = [f"{count:>12,} {count / total:>6.1%}  {quoted(label)}" for label, count in ranked]
    if len(lines) > 2 * _SHOWN + 1:
        lines[_SHOWN:-_SHOWN] = [f"{'...':>12}"]
    return lines


def suggest_predict(out: str, task: str) -> None:
    from snugfit.jobs.run_folder import REPORT, trained_columns

    texts = ["a text"] * len(trained_columns(place_of(out)).text) or ["a [MASK] text"]
    if task in SCHEMAS:
        texts = [f"a {name}" for name in SCHEMAS[task].inputs] or texts
    inputs = "".join(f' --input "{text}"' for text in texts)
    if (report := place_of(out) / REPORT).exists():
        log.info(f"The report is {report}. It quotes your data; to share {out}, add --no-report.")
    log.info(f"The model is in {out}. Try: snugfit predict {shlex.quote(out)}{inputs}")


def show_metrics(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    if "teacher" in result:
        print(_format_sides(result))
        return
    if "against" in result:
        print(escaped(_format_against(result)))
        return
    width = max(map(len, result["metrics"]), default=0)
    for name, value in result["metrics"].items():
        print(f"{name:<{width}}  {figure(value)}{_interval(result, name)}")


def _interval(result: Mapping[str, Any], metric: str) -> str:
    if metric != result.get("metric"):
        return ""
    whose = "the model's " * ("against" in result)
    return "  ({}95% interval: {} to {})".format(whose, *map(figure, result["interval"]))


def _format_against(result: Mapping[str, Any]) -> str:
    other = result["against"]
    lines = [f"{'':<20}{'model':>11}{'other':>11}"]
    for name, value in result["metrics"].items():
        theirs = figure(other["metrics"][name]) if name in other["metrics"] else ""
        lines.append(f"{name:<20}{figure(value):>11}{theirs:>11}{_interval(result, name)}")
    lines += ["", other["verdict"]]
    if other["labels"]:
        lines += ["", f"{'F1':>7}{'other':>7}{'count':>8}  The labels that changed most"]
    for each in other["labels"][:_SHOWN]:
        lines.append(
            f"{each['f1']:>7.3f}{each['other']:>7.3f}{each['count']:>8,}  {quoted(each['label'])}"
        )
    for side in "better", "worse":
        rows = [each for each in other["rows"] if each["change"] == side][:_SHOWN_ROWS]
        lines += ["", f"It does {side} on {counted(other[side], 'row')}"] * bool(rows)
        for each in rows:
            answers = (quoted(readable(each[key])) for key in ("predicted", "other"))
            label = "" if each["label"] is None else f"labelled {quoted(readable(each['label']))}, "
            lines.append(f"{each['row'] or '':>7}  {quoted(each['text'], 88)}")
            lines.append(f"{'':9}{label}" + "model {}, other {}".format(*answers))
    return "\n".join(lines)
