"""The result of `check`, for a terminal."""

from snugfit.core.errors import counted, listed, quoted
from snugfit.jobs.results import CheckResult

_SHOWN = 6  # of the commonest labels, and as many of the rarest


def overview(result: CheckResult) -> str:
    tokens = "median {median:,}, 95% up to {p95:,}, longest {longest:,}".format(**result["tokens"])
    lines = {
        "Format": result["format"],
        "Task": result["task"],
        "Columns": f"text {listed(result['text'])}; label {listed(result['label'])}",
        "Rows": f"{result['rows']:,}, with {result['eval_rows']:,} to validate on",
        "Tokens": f"{tokens}; {result['cut_share']:.1%} would be cut at {result['max_length']}",
        "Training": f"{counted(result['steps'], 'step')}, about {result['minutes']:,} minutes",
        "Warnings": f"{len(result['warnings'])}, above" if result["warnings"] else "none",
    }
    if result["labels"]:
        lines["Labels"] = "\n".join([f"{len(result['labels']):,}", *_balance(result["labels"])])
    return "\n".join(f"{name:<10}{text}" for name, text in lines.items())


def _balance(counts: dict[str, int]) -> list[str]:
    total = sum(counts.values())
    ranked = sorted(counts.items(), key=lambda entry: -entry[1])
    lines = [f"{count:>12,} {count / total:>6.1%}  {quoted(label)}" for label, count in ranked]
    if len(lines) > 2 * _SHOWN + 1:
        lines[_SHOWN:-_SHOWN] = [f"{'...':>12}"]
    return lines
