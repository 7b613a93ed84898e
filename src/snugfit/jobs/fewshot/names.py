"""The labels of a few-shot run, and their descriptions ("meanings")."""

import re
from collections.abc import Sequence
from pathlib import Path

from snugfit.core.console import log
from snugfit.core.errors import UserError, did_you_mean, first_line, listed, quoted
from snugfit.data.dataset.labels import find_labels, label_key
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.survey import survey
from snugfit.jobs.finetune.rows import names_for
from snugfit.jobs.options import FewshotOptions
from snugfit.tasks.fewshot.verbalizer import label_phrases

Meanings = dict[str, str]  # label -> description (by default its name), in the model's order


def declared(entries: Sequence[str]) -> Meanings:
    """Parse --labels: A,B,C; or LABEL=MEANING; or a file with either on each line."""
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


def meanings_of(source: Source | None, options: FewshotOptions, builtin: Meanings) -> Meanings:
    """Combine the data's labels with those of the options, which may name numbered ones."""
    given = declared(options.labels)
    if source is None:
        worded = (entry.rpartition("=")[0].strip() for entry in options.verbalizer)
        given = given or {label: label for label in worded if label} or builtin
        if len(given) < 2:
            raise UserError(
                "Without labelled rows, name two labels or more, as in --labels sport,politics."
            )
        return given
    found = survey(source)
    names = names_for(source, found, options)
    own = {label_key(name): name for name in names.values()}
    if builtin and not given and not options.verbalizer:
        given = _check_builtin(builtin, own, source)
    meant = {label_key(name): meaning for name, meaning in given.items()}
    if given and not own.keys() & meant.keys():
        return _by_position(find_labels(source, found, names, also=()), given, source)
    if new := [label for label in given if label_key(label) not in own]:
        if left := [name for key, name in own.items() if key not in meant]:
            raise UserError(
                f"--labels has {listed(new)}, which {source.name} lacks, and lacks its "
                f"{listed(left)}.{did_you_mean(new[0], left)}\nFix that or, to add a label that "
                "has no rows, list all the labels."
            )
        log.warning(f"{source.name} has no row of {listed(new)}, which only words can stand for.")
    labels = find_labels(source, found, names, also=list(given))
    return {label: meant.get(label_key(label), label) for label in labels}


def phrases_of(meanings: Meanings) -> list[tuple[str, ...]]:
    """Return the phrases of each label's name, or nothing unless every label has some."""
    phrases = [label_phrases(meaning) for meaning in meanings.values()]
    return phrases if all(phrases) else []


def check_label_names(meanings: Meanings, has_rows: bool) -> None:
    """Report labels with no name in words. Names are used only if every label has one."""
    codes = [label for label, meaning in meanings.items() if not label_phrases(meaning)]
    advice = f"as in --labels {quoted(f'{codes[0]}=sport')}." if codes else ""
    if codes and not has_rows:
        raise UserError(
            f"Nothing says what {listed(codes)} means, and there are no labelled rows. Add some, "
            f"or describe each label, {advice}"
        )
    if codes:
        log.info(
            f"Learning without names, since {listed(codes, 4)} has none. Give each one, {advice}"
        )


def _check_builtin(builtin: Meanings, own: dict[str, str], source: Source) -> Meanings:
    if foreign := [name for key, name in own.items() if key not in builtin]:
        raise UserError(
            f"{source.name} has {listed(foreign)}, but the labels of that --builtin task are "
            f"{listed(builtin)}.\nSay which is which with --label-map OLD=NEW, or give your labels "
            "words with --verbalizer."
        )
    return builtin


def _by_position(labels: Sequence[str], given: Meanings, source: Source) -> Meanings:
    if len(labels) != len(given) or not all(map(str.isdecimal, labels)):
        raise UserError(
            f"The labels of {source.name} are {listed(labels)}, and not {listed(given)}.\nSay what "
            f"each means, as in --labels {quoted(f'{labels[0]}={next(iter(given.values()))}')}."
        )
    meanings = dict(zip(labels, given.values(), strict=True))
    log.info(f"Taking the labels to mean, in order: {listed(map('='.join, meanings.items()), 6)}")
    return meanings
