"""`snugfit convert`: labelled rows as they were parsed, in a form that reads back the same."""

from collections.abc import Iterator
from typing import Any

from snugfit.data.dataset.source import in_chunks
from snugfit.data.dataset.splits import training_split
from snugfit.data.files.finding import Data
from snugfit.jobs.finetune.rows import checked_rows, open_training_data
from snugfit.jobs.options import ConvertOptions


def convert(data: Data, options: ConvertOptions) -> Iterator[list[dict[str, Any]]]:
    """Yield the parsed rows in chunks, once every row has been checked."""
    source = open_training_data(training_split(data)[0], options)
    for chunk in in_chunks(checked_rows(source, None, options, is_few=True)):
        yield [record for row in chunk for record in source.schema.write(row)]
