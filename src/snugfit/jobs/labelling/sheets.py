"""Writing rows for a person to label or correct. `data/readers/sheet.py` reads them back."""

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, listed
from snugfit.core.files import atomic_write
from snugfit.data.dataset.corrections import LONGEST_CELL
from snugfit.data.dataset.typed_labels import is_convertible
from snugfit.data.files.finding import Data, as_paths
from snugfit.data.readers.formula_guard import guard
from snugfit.data.readers.sheet import TITLE, joined_labels
from snugfit.jobs.inference.writers import write_json_lines
from snugfit.jobs.out_file import output_path
from snugfit.jobs.parsing import PathLike

Rows = Sequence[Mapping[str, Any]]

SUFFIXES = ".csv", ".xlsx", ".jsonl"
_WIDTHS = {"row": 9, "score": 9, "text": 70, "text_pair": 70}
_LABEL_WIDTHS = 18, 70
# What XML cannot hold or would change, and text that looks like Excel's escape for those.
_UNFIT_FOR_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[\da-fA-F]{4}_)")


def sheet_path(
    out: PathLike, inputs: Sequence[Data], overwrite: bool, suffixes: Collection[str] = SUFFIXES
) -> Path:
    """Check --out before any work is done."""
    path = output_path([file for data in inputs for file in as_paths(data) or ()], str(out))
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UserError(f"--out {path} must name a file that ends in {', '.join(suffixes)}.")
    if path.exists() and not overwrite:
        raise UserError(
            f"{path} already exists, and may hold someone's work. Choose another --out, or pass "
            "--overwrite."
        )
    return path


def write_sheet(
    path: Path, columns: Sequence[str], rows: Rows, labels: Sequence[str], is_choice: bool
) -> None:
    """Write in the format that the extension names. `is_choice`: a row has one of `labels`."""
    suffix = path.suffix.lower()
    cells = [[_cell(row[name]) for name in columns] for row in rows]
    with atomic_write(path) as aside:
        if suffix == ".jsonl":
            with aside.open("w", encoding="utf-8", newline="") as file:
                write_json_lines(file, [rows])
        elif suffix == ".csv":
            _csv(aside, [list(columns), *cells])
        else:
            _workbook(aside, columns, cells, labels if is_choice else ())
    if suffix == ".csv" and (convertible := list(filter(is_convertible, labels))):
        log.warning(
            f"A spreadsheet that opens {path} will take labels such as {listed(convertible, 3)} "
            "for numbers or dates. An .xlsx file keeps them as they are."
        )
    long = [row[0] for row in cells if any(len(str(cell)) > LONGEST_CELL for cell in row)]
    if long and suffix != ".jsonl":
        log.warning(
            f"A spreadsheet's cell holds {LONGEST_CELL:,} characters, so it cuts the text of row "
            f"{', '.join(map(str, long[:5]))}{', ...' * bool(long[5:])}. A .jsonl file keeps it."
        )


def _cell(value: Any) -> Any:
    return joined_labels(value) if isinstance(value, list) else "" if value is None else value


def _csv(path: Path, rows: list[list[Any]]) -> None:
    # Without a byte-order mark, Excel would read the file in the system's code page.
    is_ascii = all(str(cell).isascii() for row in rows for cell in row)
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file:
        csv.writer(file).writerows([guard(x) if isinstance(x, str) else x for x in r] for r in rows)


def _workbook(
    path: Path, columns: Sequence[str], rows: list[list[Any]], choices: Sequence[str]
) -> None:
    """Write one sheet, with a frozen header and, given `choices`, a drop-down list for labels."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Alignment
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    book = Workbook(write_only=True)
    sheet, wrapped = book.create_sheet(TITLE), Alignment(wrap_text=True, vertical="top")
    letters = {name: get_column_letter(place) for place, name in enumerate(columns, 1)}

    def cell(value: Any, is_label: bool) -> Any:
        made = WriteOnlyCell(sheet)
        made.alignment = wrapped
        if is_label:  # as text, so that what is typed there stays as it is
            made.number_format = "@"
        if not isinstance(value, str):
            made.value = value
        elif value:
            # A cell of text is never run, so only an apostrophe of its own needs a guard.
            text = guard(value) if value[0] == "'" else value
            made.value = _UNFIT_FOR_XML.sub(lambda x: f"_x{ord(x[0]):04X}_", text[:LONGEST_CELL])
            made.data_type = "s"
        return made

    longest = max((len(str(row[columns.index("suggested")])) for row in rows), default=0)
    for name, letter in letters.items():
        usual = min(max(longest + 2, _LABEL_WIDTHS[0]), _LABEL_WIDTHS[1])
        sheet.column_dimensions[letter].width = _WIDTHS.get(name, usual)
    sheet.freeze_panes = "A2"
    sheet.auto_filter.ref = f"A1:{letters[columns[-1]]}{len(rows) + 1}"
    if choices and rows:
        names = book.create_sheet("labels")
        names.sheet_state = "hidden"
        for label in choices:
            names.append([cell(label, True)])
        offered = DataValidation("list", f"labels!$A$1:$A${len(choices)}", allow_blank=True)
        offered.add("{0}2:{0}{1}".format(letters["label"], len(rows) + 1))
        sheet.data_validations.append(offered)
    sheet.append(list(columns))
    for row in rows:
        sheet.append([cell(x, name == "label") for name, x in zip(columns, row, strict=True)])
    book.save(path)
