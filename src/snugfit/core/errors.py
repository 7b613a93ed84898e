"""The errors a user is meant to read, and helpers for wording them."""

import difflib
import json
import reprlib
from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can fix. The message says where, what, and what to do."""


class Interrupted(KeyboardInterrupt):
    """Raised when a signal stops training, after a checkpoint has been saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class LostWorker(RuntimeError):
    """Raised in a worker that cannot go on because another has died or failed."""


def quoted(text: object, limit: int = 60) -> str:
    """Show a user's text in a message: in quotes, on one line, and not too long."""
    text = reprlib.repr(text) if isinstance(text, list | dict) else str(text)  # however deep
    return json.dumps(text if len(text) <= limit else text[:limit] + "...", ensure_ascii=False)


def listed(names: Iterable[object], limit: int = 12) -> str:
    shown = [quoted(name) for name in names]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def figure(value: float) -> str:
    """Format a score: with four decimals, unless that hides its digits or needs too many."""
    return f"{value + 0.0:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def readable(answer: object) -> str:
    """Show a label or a prediction of any task: a text, a number, a list of texts, or None."""
    if isinstance(answer, list):
        return ", ".join(answer) or "none"
    return f"{answer:.7g}" if isinstance(answer, float) else str(answer or "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Suggest the nearest choice in a sentence with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {quoted(nearest[0])}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type's name if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
