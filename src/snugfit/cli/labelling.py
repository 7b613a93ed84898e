"""The results of `review` and `suggest`, for a terminal."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from snugfit.cli.flags import as_flags
from snugfit.core.console import log
from snugfit.core.errors import counted, quoted
from snugfit.jobs.options import ConvertOptions
from snugfit.jobs.results import ReviewResult, SuggestResult

_SHOWN_ROWS, _SHOWN_PAIRS = 10, 5
_WIDTH = 90


def format_review(result: ReviewResult, is_whole: bool) -> str:
    """Show the worst rows or, if `is_whole`, all that the result has."""
    rows, task = result["rows"] if is_whole else result["rows"][:_SHOWN_ROWS], result["task"]
    lines = [
        f"For {result['doubtful']:,} of {counted(result['reviewed'], 'row')}, the other rows "
        f"suggest another label.{' The most doubtful:' * bool(rows)}",
        *_table(rows, task),
    ]
    if count := result["duplicate_count"]:
        lines.append(f"\nNearly the same text with different labels, {counted(count, 'pair')}:")
        for pair in result["duplicates"][:_SHOWN_PAIRS]:
            for row in pair["rows"]:
                label = "" if task == "tag" else f"{_label(row['label'])}: "
                text = _text(row) if label else quoted(row["label"], _WIDTH)
                lines.append(f"{row['row']:>8}  {label}{text}")
            lines.append("")
        lines.pop()
    if confusions := result["confusions"]:
        lines.append("\nLabels that are hard to tell apart, and how often (50% is chance):")
        for each in confusions[:_SHOWN_PAIRS]:
            lines.append(f"{each['share']:>8.0%}  {' and '.join(map(quoted, each['labels']))}")
    return "\n".join(lines)


def format_suggestions(result: SuggestResult, is_whole: bool) -> str:
    rows = result["rows"] if is_whole else result["rows"][:_SHOWN_ROWS]
    picked = f"Picked {len(result['rows']):,} of {counted(result['candidates'], 'row')}."
    return "\n".join([f"{picked} The most useful:", *_table(rows, result["task"])])


def advise_on_review(
    result: ReviewResult, data: Sequence[str], options: ConvertOptions, out: str | None
) -> None:
    """Say what to do next, with a `train` command that reads the data as the review did."""
    if not result["rows"]:
        log.info("To see the least certain rows all the same, pass --count N.")
    elif out is None:
        log.info("To correct them in a spreadsheet, add --out review.xlsx")
    else:
        flags = [*as_flags(options, ConvertOptions), "--corrections", out]
        log.info(
            f'Wrote {counted(len(result["rows"]), "row")} to {out}. Correct the column "label", or '
            "empty a label to drop its row.\nThen: snugfit train "
            f"{shlex.join([*data, *flags])} --out FOLDER"
        )


def advise_on_suggestions(result: SuggestResult, out: str | None) -> None:
    if out is None:
        log.info("To label them, add --out next.xlsx or, for Label Studio, --out tasks.json")
        return
    is_tasks = out.lower().endswith(".json")
    step = "Annotate them, and export the project" if is_tasks else 'Fill in the column "label"'
    log.info(
        f"Wrote {counted(len(result['rows']), 'row')} to {out}. {step}.\n"
        "Then, with any --corrections that you have: snugfit train DATA "
        f"{'EXPORT' if is_tasks else shlex.quote(out)} --out FOLDER"
    )


def _table(rows: Sequence[Mapping[str, Any]], task: str) -> list[str]:
    lines = [f"{'row':>8}  score"] if rows else []
    for row in rows:
        start, indent = f"{row['row']:>8}  {row['score']:.3f}  ", " " * 17
        if task != "tag":
            given = "" if row["label"] is None else f"{_label(row['label'])} "
            lines += [start + _text(row), f"{indent}{given}-> {_label(row['suggested'])}"]
        elif row["label"] is None:
            lines.append(start + quoted(row["suggested"], _WIDTH))
        else:
            given, suggested = _around_change(row["label"], row["suggested"])
            lines += [start + given, f"{indent[3:]}-> {suggested}"]
    return lines


def _around_change(one: str, other: str) -> list[str]:
    """Quote two long texts from a little before the first place where they differ."""
    same = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
    start = one.rfind(" ", 0, same - _WIDTH // 3) + 1 if same > _WIDTH // 2 else 0
    return [quoted("..." * bool(start) + text[start:], _WIDTH) for text in (one, other)]


def _text(row: Mapping[str, Any]) -> str:
    texts = [row[name] for name in ("text", "text_pair") if name in row]
    return " ".join(quoted(text, _WIDTH // len(texts)) for text in texts)


def _label(label: str | list[str]) -> str:
    return label if isinstance(label, str) else "|".join(label) or "(none)"
