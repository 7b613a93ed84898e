"""The names of classes and tags: ordering them, and matching the data's spellings to a model's."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, did_you_mean, first_line, listed, quoted
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.survey import DatasetStats, not_classes
from snugfit.data.schema.tags import OUTSIDE, are_entity_tags, parts

_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(\.0*)?", re.ASCII)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


def label_key(label: str) -> str:
    """Normalize a label: drop its case, stray spaces, and the ".0" that pandas adds."""
    whole = _WHOLE_NUMBER.fullmatch(label)
    composed = unicodedata.normalize("NFC", label)  # macOS may store an accent apart
    return whole[1] if whole else " ".join(composed.split()).casefold()


def parse_label_map(entries: Sequence[str]) -> dict[str, str]:
    """Parse --label-map entries, each OLD=NEW or several of those with commas between them."""
    pairs = [pair for entry in entries for pair in re.split(r",(?=[^,=]*=)", entry)]
    if bad := [pair for pair in pairs if not all(map(str.strip, pair.partition("=")))]:
        raise UserError(
            f"--label-map has {quoted(bad[0])}. Write a label of the file, =, and the model's "
            "name for it, as in --label-map 0=negative,1=positive."
        )
    return {old.strip(): new.strip() for old, _, new in (p.partition("=") for p in pairs)}


def read_classes(path: str) -> list[str]:
    """Read class names from a file: one on each line, or a JSON list."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        names = json.loads(text) if text.lstrip().startswith("[") else text.rstrip().splitlines()
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read --classes {path}: {first_line(error)}.") from error
    names = [name.strip() if isinstance(name, str) else "" for name in names]
    if not all(names) or len(set(names)) < max(len(names), 2):
        raise UserError(f"--classes {path} must have a different name on each line, and no gaps.")
    return names


def numbered(source: Source, found: DatasetStats, classes: Sequence[str]) -> dict[str, str]:
    """Map numeric labels, counted from 0 or from 1, to `classes`. Empty if there are none."""
    numbers = {int(label_key(x)) for x in found.counts if _WHOLE_NUMBER.fullmatch(x)}
    fits = [first for first in (0, 1) if numbers <= set(range(first, first + len(classes)))]
    if numbers and len(fits) != 1:
        problem = "may count from 0 or from 1" if fits else f"do not fit {len(classes)} names"
        raise UserError(
            f"The labels of {source.name}, from {min(numbers)} to {max(numbers)}, {problem}.\n"
            f"Check --classes, or say which is which, as in --label-map 1={classes[0]}"
        )
    return {str(number): classes[number - fits[0]] for number in numbers}


def renamed(source: Source, found: DatasetStats, label_map: Mapping[str, str]) -> dict[str, str]:
    """Map each spelling to its name after --label-map, which may also rename a tag's type."""
    names, used = {}, set()
    given, label_map = label_map, {label_key(old): new for old, new in label_map.items()}
    for label in found.counts:
        role, kind = parts(label) if source.schema.is_per_word else ("", "")
        used |= {label_key(label), label_key(kind)}
        if label_key(label) not in label_map and role and label_key(kind) in label_map:
            new = label_map[label_key(kind)]
            names[label] = OUTSIDE if new == OUTSIDE else f"{label[0]}-{new}"
        else:
            names[label] = label_map.get(label_key(label), label)
    if unused := [old for old in given if label_key(old) not in used]:
        log.warning(
            f"{source.name} has no label {listed(unused)}. In --label-map, the file's goes first."
        )
    return names


def find_labels(
    source: Source, found: DatasetStats, names: Mapping[str, str], also: Sequence[str] | None = None
) -> tuple[str, ...]:
    """Return the labels of a training set, in order, each under its commonest spelling.

    Args:
        names: From `renamed`.
        also: Labels that need have no row. Given any list, one row for each label is no fault.
    """
    if found.notes.get("unanswerable") == found.rows:
        raise UserError(f"{source.name} has no answer to any question. Add some, or check --label.")
    if not source.schema.has_label_names:
        return source.columns.labels if source.schema.label == "number" else ()
    if source.columns.more:
        return tuple(names.get(column, column) for column in source.columns.labels)
    labels: dict[str, str] = {}
    spelt = [names[spelling] for spelling, _ in Counter(found.counts).most_common()]
    for label in (*spelt, *(also or ())):
        key = label_key(label)
        labels.setdefault(key, key if _WHOLE_NUMBER.fullmatch(label) else label)
    _refuse_ignore_index(source, found, names)
    if len(labels) < 2 and "spans" in found.notes:
        raise UserError(f"{source.name} has no entity in any row. Add some, or check --label.")
    if len(labels) < 2:
        has = f"the label {listed(labels.values())}" if labels else "no label"
        unit = "word" if source.schema.is_per_word else "row"
        raise UserError(
            f"{source.name}: every {unit} has {has}, and a model needs at least two. Add rows of "
            "another class, or choose the column with --label."
        )
    if source.schema.is_per_word and _check_tags(source, found, names, list(labels.values())):
        return tuple(sorted(labels.values(), key=lambda t: (t != OUTSIDE, parts(t)[::-1])))
    if source.schema.label == "class" and len(labels) > 20:
        if sum(map(bool, map(_FRACTION.fullmatch, labels))) > len(labels) / 2:
            raise not_classes(source, f"{len(labels):,} different real numbers")
        if len(labels) > 0.9 * found.rows and also is None:
            raise not_classes(source, f"{len(labels):,} different values in {found.rows:,} rows")
    numbers = all(map(_WHOLE_NUMBER.fullmatch, labels))
    return tuple(labels[key] for key in sorted(labels, key=int if numbers else str))


def _refuse_ignore_index(source: Source, found: DatasetStats, names: Mapping[str, str]) -> None:
    """Refuse -100, PyTorch's mark for "ignore", unless other negative numbers are labels too."""
    negative = [spelling for spelling, name in names.items() if re.match(r"-\d", name)]
    if {label_key(names[spelling]) for spelling in negative} == {"-100"}:
        unit = "word" if source.schema.is_per_word else "row"
        fix = "Give each word its tag" if source.schema.is_per_word else "Empty those cells"
        place, count = source.place(*found.first_places[negative[0]]), found.counts[negative[0]]
        raise UserError(
            f'{place}: the label -100 usually means "ignore", and would become a class. It is on '
            f"{counted(count, unit)}.\n{fix} or, if it is a class, pass --label-map=-100=NAME."
        )


def _check_tags(
    source: Source, found: DatasetStats, names: Mapping[str, str], tags: list[str]
) -> bool:
    """Return whether the tags mark entities. Refuse one that does not, among many that do."""
    if are_entity_tags(tags):
        return True
    used = set(tags)
    odd = [spelling for spelling, name in names.items() if name in used and not parts(name)[0]]
    if sum(bool(parts(tag)[0] and parts(tag)[1]) for tag in tags) >= len(odd):
        meant, others = re.sub("^[0o]$", OUTSIDE, odd[0]), [tag for tag in tags if parts(tag)[0]]
        raise UserError(
            f"{source.place(*found.first_places[odd[0]])}: this sentence has the tag "
            f"{quoted(odd[0])}, but the others are O or like B-TYPE.{did_you_mean(meant, others)} "
            "Fix it, or rename it with --label-map."
        )
    if all(map(_WHOLE_NUMBER.fullmatch, tags)):
        log.warning(
            "The tags are numbers, so words are scored one by one. To score entities, name "
            "them, as in --label-map 0=O,1=B-PER,2=I-PER."
        )
    return False


def match_labels(
    source: Source,
    found: DatasetStats,
    names: Mapping[str, str],
    labels: Sequence[str],
    whose: str,
    advice: str,
    by_id: bool = False,
) -> dict[str, str]:
    """Give each spelling in the data its name among `labels`, or refuse, ending with `advice`.

    A tag may be in another scheme than the labels, as long as they have its type.

    Args:
        names: From `renamed`.
        by_id: Whether numbers may stand for places in `labels`.
    """
    known = {label_key(label): label for label in labels}
    if source.schema.is_per_word and are_entity_tags(labels):
        kinds = {kind for _, kind in map(parts, labels) if kind}
        others = [f"{role}{mark}{kind}" for role in "BIESLUM" for mark in "-_" for kind in kinds]
        known = {label_key(tag): tag for tag in others} | known
    exact = set(labels)
    matched = {s: n if n in exact else known.get(label_key(n)) for s, n in names.items()}
    unknown = [spelling for spelling, name in matched.items() if name is None]
    if unknown and by_id and (by_place := _by_id(source, names, labels)):
        return by_place
    if unknown:
        label = names[unknown[0]]
        more = f"\nAlso unknown: {listed(unknown[1:])}." if unknown[1:] else ""
        ids = {str(place): label for place, label in enumerate(labels) if by_id}
        if all(names[spelling] in ids for spelling in unknown):  # numbers beside names
            pairs = ",".join(f"{each}={ids[names[each]]}" for each in unknown[:4])
            advice = f"If the numbers are its label ids, say so, as in --label-map {pairs}"
        raise UserError(
            f"{source.place(*found.first_places[unknown[0]])}: the label {quoted(label)} is "
            f"not one of {whose}: {listed(labels)}.{did_you_mean(label, labels)}{more}\n{advice}"
        )
    result = {spelling: name for spelling, name in matched.items() if name is not None}
    if merged := {names[s]: name for s, name in result.items() if name != names[s]}:
        log.warning(
            f"Reading {counted(len(merged), 'label')} under another spelling: {_shown(merged)}."
        )
    return result


def _by_id(source: Source, names: Mapping[str, str], labels: Sequence[str]) -> dict[str, str]:
    """Read labels as ids. Return {} unless the file has only numbers and the model only names."""
    if not all(map(_WHOLE_NUMBER.fullmatch, names.values())):
        return {}
    if any(map(_WHOLE_NUMBER.fullmatch, labels)):
        return {}
    ids = {spelling: int(label_key(name)) for spelling, name in names.items()}
    low, high = min(ids.values()), max(ids.values())
    if low != 0 or high >= len(labels):
        guess = ",".join(f"{n}={label}" for n, label in enumerate(labels[:4], min(max(low, 0), 1)))
        raise UserError(
            f"{source.name} has labels from {low} to {high}, and the model's are numbered from 0 "
            f"to {len(labels) - 1}, so it is not certain which is which.\nSay so with --label-map, "
            f"as in --label-map {guess}"
        )
    result = {spelling: labels[ids[spelling]] for spelling in sorted(ids, key=ids.__getitem__)}
    log.info(f"Reading numbers as the model's label ids: {_shown(result)}. See --label-map.")
    return result


def _shown(names: Mapping[str, str]) -> str:
    shown = [f"{quoted(old)} as {quoted(new)}" for old, new in list(names.items())[:8]]
    return ", ".join(shown) + (", ..." if len(names) > 8 else "")
