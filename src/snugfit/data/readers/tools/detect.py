"""Recognising an annotation tool by a table's first records."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from snugfit.data.files.file_table import Malformed, Table, sample_size
from snugfit.data.readers.tools import brat, chat, doccano, label_studio, prodigy, spacy, word_rows
from snugfit.data.readers.tools.export import Export

_SAMPLE_ROWS = 200


def as_exports(tables: Sequence[Table], task: str) -> list[Table]:
    """Wrap each table that a tool wrote in that tool's reader, and leave the others as they are."""
    result: list[Table] = []
    tools = brat.recognise, label_studio.recognise, prodigy.recognise
    recognisers = *tools, partial(doccano.recognise, task=task), spacy.recognise, chat.recognise
    for table in tables:
        head = islice(table.records(), min(_SAMPLE_ROWS, sample_size(len(table.columns))))
        first = [(number, row) for number, row in head if not isinstance(row, Malformed)]
        records = [row for _, row in first]
        layouts = (recognise(table, records) for recognise in recognisers if records)
        last = result[-1] if result else None
        if (layout := next(filter(None, layouts), None)) is None:
            result.append((word_rows.recognise(table, first, task) if first else None) or table)
        elif layout.across_files and isinstance(last, Export) and last.layout == layout:
            result[-1] = Export([*last.parts, (table, layout)], task)
        else:
            result.append(Export([(table, layout)], task))
    return result
