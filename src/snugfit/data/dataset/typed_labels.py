"""Labels that were typed into a sheet, and so may be misspelt or converted by a spreadsheet."""

import re
from collections.abc import Collection, Mapping

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, did_you_mean, listed, quoted
from snugfit.data.dataset.labels import label_key
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.readers.sheet import is_sheet
from snugfit.data.schema.columns import as_number
from snugfit.data.schema.tags import UNTYPED, parts, type_of

_MONTH = "(jan|feb|m[aä]r|mrz|a[pv]r|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}"
_DATE = re.compile(
    rf"\d+([-/.])\d+\1\d+( .*)?|\d+[-/:]\d+(:\d+)?( [ap]m)?|(\d+[-. ]+{_MONTH}|{_MONTH}[-. ]+\d+)"
    r"([-., ]+\d+)?",
    re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"0|-?[1-9]\d{0,10}")


def number_in(cell: str) -> float | None:
    return as_number(cell.strip().replace(",", "."))


def is_convertible(cell: str) -> bool:
    """Whether a spreadsheet takes this cell of a CSV for a number or a date, and rewrites it."""
    is_number = number_in(cell) is not None and not _PLAIN_NUMBER.fullmatch(cell)
    return is_number or bool(_DATE.fullmatch(cell))


def unconverted(label: str, known: Collection[str]) -> str | None:
    """Return the one of `known` that a spreadsheet has rewritten as `label`, as 007 becomes 7.

    Raises:
        ValueError: If it has rewritten one, and there is no telling which.
    """
    if not (number_in(label) is not None or _DATE.fullmatch(label)):
        return None
    convertible = list(filter(is_convertible, known))
    alike = [each for each in convertible if number_in(each) == number_in(label)]
    if len(alike) == 1 and number_in(label) is not None:
        return alike[0]
    if alike:
        raise converted_error(label, alike)
    return None


def converted_error(label: str, originals: Collection[str]) -> ValueError:
    return ValueError(
        f"the label {quoted(label)} looks like a spreadsheet's conversion of a label such as "
        f"{listed(originals, 3)}. Format the column as text and type it again, or write the sheet "
        "as .xlsx, which keeps labels as they are."
    )


def sheet_names(source: Source, found: DatasetStats, names: Mapping[str, str]) -> dict[str, str]:
    """Check the labels that only a sheet has against those of the other files.

    Return `names` with a spreadsheet's conversions undone, and warn of the labels that are new.
    """
    sheets = {index for index, (table, _) in enumerate(source.tables) if is_sheet(table)}
    typed = [label for label in names if found.first_places[label][0] in sheets]
    known, names = {names[label] for label in names.keys() - set(typed)}, dict(names)
    if not (typed and known):
        return names

    def shown(label: str) -> str:
        return type_of(label) if source.schema.is_per_word else label

    choices = sorted(set(map(shown, known)))
    keys = set(map(label_key, choices))
    for label in typed:
        if source.schema.is_per_word and parts(label)[1] == UNTYPED and {"B", "I"} & known:
            names[label] = parts(label)[0]
        if label_key(name := shown(names[label])) in keys:
            continue
        place = source.place(*found.first_places[label])
        try:
            original = unconverted(label, known)
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None
        if original is None:
            keys.add(label_key(name))
            log.warning(
                f"{place}: {quoted(name)} is a new label, used "
                f"{counted(found.counts[label], 'time')}.{did_you_mean(name, choices)}"
            )
        else:
            log.warning(f"{place}: reading the label {quoted(label)} as {quoted(original)}.")
            names[label] = original
    return names
