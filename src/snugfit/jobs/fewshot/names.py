"""The labels of a few-shot run, and what each is known to mean."""

import re
from collections.abc import Sequence
from pathlib import Path

from snugfit.core.console import log
from snugfit.core.errors import UserError, did_you_mean, first_line, listed, quoted
from snugfit.data.labels import find_labels, label_key, parse_label_map, renamed
from snugfit.data.source import Source
from snugfit.data.survey import survey
from snugfit.jobs.options import FewshotOptions

Meanings = dict[str, str]  # by label, in the model's order; a label may only mean its own name


def declared(entries: Sequence[str]) -> Meanings:
    """From --labels: A,B,C; or LABEL=MEANING; or a file with either on each line."""
    pairs = [pair for entry in entries for pair in _pairs(entry)]
    if any(not name for name, _ in pairs):
        raise UserError("--labels has a meaning without a label. Write it as LABEL=WHAT IT MEANS.")
    keys = [label_key(name) for name, _ in pairs]
    if twice := [name for name, _ in pairs if keys.count(label_key(name)) > 1]:
        raise UserError(f"--labels has {quoted(twice[0])} twice. Name each label once.")
    return {name: meaning or name for name, meaning in pairs}


def _pairs(entry: str) -> list[tuple[str, str]]:
    if re.fullmatch(r"[^=,]+\.(txt|text|lst)", entry, re.I) or _is_file(entry):
        try:
            parts = Path(entry).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read --labels {entry}: {first_line(error)}. It should be UTF-8, with a "
                "label on each line."
            ) from error
    else:
        parts = re.split(r",(?=[^,=]*=)" if "=" in entry else ",", entry)
    split = (part.partition("=") for part in parts if part.strip())
    return [(name.strip(), meaning.strip()) for name, _, meaning in split]


def _is_file(entry: str) -> bool:
    return "=" not in entry and len(entry) < 250 and Path(entry).expanduser().is_file()


def meanings_of(source: Source | None, given: Meanings, options: FewshotOptions) -> Meanings:
    """The data's labels with any that are only `given`, which may also name numbered ones."""
    if source is None:
        if len(given) < 2:
            raise UserError(
                "Without labelled rows, name two labels or more, as in --labels sport,politics."
            )
        return given
    found = survey(source)
    names = renamed(source, found, parse_label_map(options.label_map))
    own = {label_key(name) for name in names.values()}
    if given and not own & set(map(label_key, given)):
        return _by_place(find_labels(source, found, names, also=()), given, source)
    labels = find_labels(source, found, names, also=list(given))
    if new := [label for label in labels if label_key(label) not in own]:
        log.warning(
            f"{source.name} has no row of {listed(new)}, so only the name can say what belongs "
            f"there.{did_you_mean(new[0], names.values())}"
        )
    meant = {label_key(name): meaning for name, meaning in given.items()}
    return {label: meant.get(label_key(label), label) for label in labels}


def _by_place(labels: Sequence[str], given: Meanings, source: Source) -> Meanings:
    if len(labels) != len(given) or not all(map(str.isdecimal, labels)):
        raise UserError(
            f"The labels of {source.name} are {listed(labels)}, and not {listed(given)}.\nSay what "
            f"each means, as in --labels {quoted(f'{labels[0]}={next(iter(given.values()))}')}."
        )
    meanings = dict(zip(labels, given.values(), strict=True))
    log.info(f"Taking the labels to mean, in order: {listed(map('='.join, meanings.items()), 6)}")
    return meanings
