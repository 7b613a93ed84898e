"""Parsing a question's answers, which are given by their texts, their offsets, or both."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from snugfit.core.errors import quoted
from snugfit.data.files.file_table import Record
from snugfit.data.schema.cells import cell_text, is_missing, one_or_many, structured
from snugfit.data.schema.columns import Columns, as_number
from snugfit.data.schema.spans import ENDS, STARTS, Utf16, has_spans, parse_spans, recounted


def read_answers(record: Record, columns: Columns) -> tuple[tuple[str, int], ...] | None:
    """Read a question's answers as (text, start) pairs, with -1 where no start is given.

    Return () if the question is unanswerable, and None if the row is unlabelled.
    """
    if cell_text(record.get("is_impossible")).lower() in ("true", "1"):
        return ()
    value, context = record.get(columns.labels[0]), cell_text(record[columns.text[1]])
    if is_missing(value):
        return None
    if not (isinstance(value, str) and value in context):
        value = structured(value)
    if isinstance(value, Mapping) and "text" not in value:  # offsets, or a list of each
        offsets = zip_longest(*(one_or_many(x) for x in _offsets(value)))
        value = [{"start": start, "end": end} for start, end in offsets]
    elif isinstance(value, list) and has_spans(value):
        spans = parse_spans(value) or []
        if not any(span.quote for span in spans):
            spans = recounted(context, spans, isinstance(value, Utf16))
            value = [{"start": span.start, "end": span.end} for span in spans]
    texts: Any
    starts: Any
    if isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
        pairs = [_with_text(each, context) for each in value]
        texts, starts = [text for text, _ in pairs], [start for _, start in pairs]
    elif isinstance(value, Mapping):
        texts, starts = value["text"], value.get("answer_start")
    else:
        texts, starts = value, record.get("answer_start")
    texts, places = one_or_many(texts), list(map(as_number, one_or_many(starts)))
    places += [None] * (len(texts) - len(places))
    answers = [
        (text, -1 if place is None else int(place))
        for text, place in zip(texts, places, strict=False)
        if text.strip()
    ]
    answers.sort(key=lambda answer: answer[0] not in context)
    if answers and answers[0][0] not in context:
        raise ValueError(
            f"the answer {quoted(answers[0][0])} is not in the context. Copy it from there "
            "exactly or, to learn answers in free words, pass --task seq2seq."
        )
    return tuple(answers)


def _with_text(answer: Record, context: str) -> tuple[Any, Any]:
    """Return an answer's text and start. Without a text, it is what stands at its offsets."""
    text, (start, end) = answer.get("text"), _offsets(answer)
    if text not in (None, ""):
        return text, start
    first, last = (as_number(cell_text(offset)) for offset in (start, end))
    if first is not None and last is not None and 0 <= first < last <= len(context):
        return context[int(first) : int(last)], start
    if "text" in answer and (text == "" or start is None):  # some files mark "no answer" so
        return "", start
    raise ValueError(
        f'the answer {quoted(answer)} needs a "text", or a start and an end within the context. '
        "Fix it."
    )


def _offsets(answer: Record) -> list[Any]:
    both = ("answer_start", *STARTS), ("answer_end", *ENDS)
    return [next((answer[key] for key in keys if key in answer), None) for keys in both]
