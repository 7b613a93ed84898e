"""`snugfit convert`: labelled rows as they were understood, in a form that reads back the same."""

from collections.abc import Iterator
from typing import Any

from snugfit.data.dataset.source import Row, in_chunks
from snugfit.data.dataset.splits import training_split
from snugfit.data.files.finding import Data
from snugfit.data.schema.cells import answer_start
from snugfit.data.tokens.tokenizer import as_pair
from snugfit.jobs.finetune.inputs import labelled_for, open_training_data
from snugfit.jobs.options import ConvertOptions


def convert(data: Data, options: ConvertOptions) -> Iterator[list[dict[str, Any]]]:
    """Every row is checked before the first is given."""
    source = open_training_data(training_split(data)[0], options)
    for chunk in in_chunks(labelled_for(source, None, options, is_few=True)):
        yield [record for row in chunk for record in _records(source.task, row)]


def _records(task: str, row: Row) -> list[dict[str, Any]]:
    if task == "tag":
        return [{"tokens": list(row.words or ()), "tags": list(row.label)}]
    if task == "qa":
        question, context = row.texts
        starts = [answer_start(context, *each) if each[0] in context else -1 for each in row.label]
        answers = {"text": [text for text, _ in row.label], "answer_start": starts}
        return [{"id": row.id, "question": question, "context": context, "answers": answers}]
    texts = dict(zip(("text", "text_pair"), as_pair(row.texts), strict=False))
    if task == "seq2seq":
        return [texts | {"reference": reference} for reference in row.label]
    return [texts | ({"labels": list(row.label)} if task == "multilabel" else {"label": row.label})]
