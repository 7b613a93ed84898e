"""The apostrophe that keeps a spreadsheet from running a CSV cell as a formula, and its removal.

An apostrophe may also be part of a text, so it is removed only from files that snugfit guarded.
Those are marked by needless quotes around the first column name alone, which other readers ignore.
"""

import re

_FORMULA = re.compile(r"'*(?![-+]?\d+(\.\d+)?$)[-+=@\t\r]")
_MARKED = re.compile(r'"[^",]+",[^"]*\r\n')


def guard(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def mark(header: str) -> str:
    """Mark a file's first line."""
    first, comma, rest = header.partition(",")
    return f'"{first}",{rest}' if comma and '"' not in header else header


def is_marked(header: str) -> bool:
    return bool(_MARKED.fullmatch(header))
