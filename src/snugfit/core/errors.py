"""The errors a user is meant to read, and helpers for wording them."""

import difflib
import json
import reprlib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message says where, what, and what to do."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint was saved first."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class LostWorker(RuntimeError):
    """Another worker has died or failed, which is why this one cannot go on."""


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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, naming the nearest choice; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {quoted(nearest[0])}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """What a library's error says, without the essay that often follows."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
