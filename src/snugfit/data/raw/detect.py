"""Detecting a raw file's format from its name and its first bytes."""

import re
from statistics import median

from snugfit.data.raw.wiki import WIKITEXT_BOUNDARY

_SENTENCE_INSIDE = re.compile(r"[^\W\d_]{3}[.!?][\"”’)]? +[\"“‘(]?[A-ZÀ-ÞА-Я]| [.!?] +\w|[。！？].")  # noqa: RUF001
_SENTENCE_END = re.compile(r"[.!?:…。！？؟।][\s\"'”’)\]»]*$")  # noqa: RUF001
_WIDEST_WRAP = 120
_MOST_LINES_IN_A_DOCUMENT = 50  # of several sentences each; rarer blank lines are strays


def detect_format(head: bytes, suffix: str) -> str:
    """Return the key in `FORMATS` for a file that starts with `head`."""
    start = head.lstrip()
    if suffix in (".csv", ".tsv"):
        return "csv"
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(rb'\{\s*"', start):
        return "jsonl"
    if start.startswith(b"<doc "):
        return "wikiextractor"
    if re.match(rb"(<\?xml[^>]*>\s*)?<mediawiki", start):
        return "mediawiki"
    if WIKITEXT_BOUNDARY.match(b"\n\n " + start):
        return "wikitext"
    return _plain_layout(head.decode(errors="replace"))


def _plain_layout(text: str) -> str:
    groups = [group.split("\n") for group in re.split(r"\n(?:[^\S\n]*\n)+", text.strip())]
    lines = [line for group in groups for line in group]
    if _is_wrapped([line.rstrip() for group in groups for line in group[:-1]]):
        return "book"
    if len(groups) == 1:
        return "lines"
    # Most groups must be short for blank lines to mean anything, unless the lines are sentences.
    several = sum(bool(_SENTENCE_INSIDE.search(line)) for line in lines)
    ended = sum(bool(_SENTENCE_END.search(line)) for line in lines)
    if several <= 0.1 * len(lines) and ended >= 0.5 * len(lines) and len(lines) > len(groups):
        return "sentences" if len(groups) > 2 or len(lines) < 1000 else "lines"
    return "paragraphs" if len(lines) <= _MOST_LINES_IN_A_DOCUMENT * len(groups) else "lines"


def _is_wrapped(lines: list[str]) -> bool:
    """Whether lines that do not end a paragraph stop at a margin, in the middle of a sentence."""
    if len(lines) < 3:
        return False
    width = median(map(len, lines))
    full = sum(0.85 * width <= len(line) <= 1.15 * width for line in lines)
    ended = sum(bool(_SENTENCE_END.search(line)) for line in lines)
    # Rows of a table are also alike in length, but no sentence ends inside them.
    prose = sum(bool(re.search(r"[.!?,;] ", line)) for line in lines)
    at_margin = 30 <= width <= _WIDEST_WRAP and full >= 0.8 * len(lines)
    return at_margin and ended < 0.4 * len(lines) and prose >= 0.15 * len(lines)
