"""Inferring whether a label column holds classes, sets of classes, or numbers."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from snugfit.core.errors import UserError, listed
from snugfit.data.schema.cells import FLAGS, VECTOR, structured
from snugfit.data.schema.columns import as_number
from snugfit.data.schema.tags import OUTSIDE, are_entity_tags

FORMATTED = re.compile(r"-?[$€£¥] ?[\d.,]+|-?[\d.,]+ ?[%$€£¥]|-?\d{1,3}(,\d{3})+(\.\d+)?")
_COMMA_NUMBER, _THOUSANDS = re.compile(r"-?\d+,\d+"), re.compile(r"-?[1-9]\d{0,2},\d{3}")
_NO_SET = re.compile(r"-\d+,\d+|(\d+),(\1|0\d+)")


def has_decimal_commas(values: Collection[Any]) -> bool:
    """Whether the values are numbers with commas, some of which cannot mark thousands."""
    texts = [str(value).strip() for value in values]
    marked = list(filter(_COMMA_NUMBER.fullmatch, texts))
    whole = sum(text.removeprefix("-").isdecimal() for text in texts)
    return len(marked) + whole > 0.7 * len(texts) and not all(map(_THOUSANDS.fullmatch, marked))


def kind_of_labels(labels: Collection[str], where: str) -> str:
    """Infer "classify", "multilabel" or "regress" from a label column's distinct values."""
    numbers = [number for label in labels if (number := as_number(label)) is not None]
    # A few words among fractions are typos, which are then refused by line.
    if len(numbers) > max(2, 0.7 * len(labels)) and any(number % 1 for number in numbers):
        return "regress"
    if len(numbers) == len(labels):
        return "classify"
    # No set of labels has one twice, or one such as 05 or -1.
    if has_decimal_commas(labels) and any(map(_NO_SET.fullmatch, labels)):
        return "regress"
    formatted = sorted(filter(FORMATTED.fullmatch, labels))
    if len(formatted) > max(10, len(labels) / 2):
        raise UserError(
            f"{where} holds numbers such as {listed(formatted[:1])}.\nWrite them with only digits "
            "and a point, or pass --task classify."
        )
    if OUTSIDE in labels and are_entity_tags(labels) and any(label[2:] for label in labels):
        raise UserError(
            f"{where} holds one tag in each row.\nTo tag sentences, add a sentence_id column, or "
            "leave an empty row between them. Or pass --task classify."
        )
    separator = separator_of(labels)
    sets = [[part.strip() for part in label.split(separator or ",")] for label in labels]
    joined = [names for names in sets if len(names) > 1]
    if all(re.fullmatch(r"-?\d+(,\d+)?", label) for label in labels):
        seconds = {second for _, second in joined}
        in_order = all(int(first) < int(second) and second[0] != "0" for first, second in joined)
        if not in_order or len(seconds & set(labels)) < max(2, len(seconds) / 2):
            raise UserError(
                f"{where} holds {listed(sorted(map(','.join, joined)), 3)}, which may be numbers "
                "with a decimal comma or sets of labels.\nSay which, with --task regress, "
                "--task multilabel or --task classify."
            )
        return "multilabel"
    # The parts of a name such as "Health, Fitness" are not met in other company.
    uses = Counter(name for names in sets for name in set(names))
    shared = sum(any(uses[name] > 1 for name in names) for names in joined)
    mixes = sum(all(uses[name] > 1 for name in names) for names in joined)
    alone = any(len(names) == 1 and uses[names[0]] > 1 for names in sets)
    is_sets = joined and (mixes * 2 >= len(joined) or (alone and shared * 2 >= len(joined)))
    return "multilabel" if is_sets else "classify"


def separator_of(values: Collection[Any]) -> str:
    """Return what separates the labels in a multi-label cell: a character, `VECTOR` or ""."""
    cells = [structured(value) for value in values]
    if lists := [cell for cell in cells if isinstance(cell, list)]:
        one_length = len({len(cell) for cell in lists}) == 1 and len(lists[0]) > 1
        return VECTOR if one_length and all(map(are_flags, lists)) else ""
    return next((mark for mark in "|;," if any(mark in str(cell) for cell in cells)), "")


def are_flags(values: Sequence[Any]) -> bool:
    return bool(values) and all(str(value).strip().lower() in FLAGS for value in values)
