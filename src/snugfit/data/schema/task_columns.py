"""Task inference: which task a table poses, and which of its columns that task reads."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from snugfit.core.errors import UserError, listed, quoted
from snugfit.data.schema import glue, superglue
from snugfit.data.schema.cells import structured
from snugfit.data.schema.columns import (
    LABEL_NAMES,
    TARGET_NAMES,
    Columns,
    Sample,
    as_number,
    choose_columns,
    is_prose,
    named,
    plain_name,
    repeats,
    reused,
)
from snugfit.data.schema.label_kinds import FORMATTED, are_flags, kind_of_labels, separator_of
from snugfit.data.schema.search_columns import search_columns, search_task
from snugfit.data.schema.spans import STARTS
from snugfit.data.schema.tag_columns import find_spans, find_tags, find_words
from snugfit.data.schema.task_schemas import SCHEMAS, SEARCH_TASKS

_QUESTION_NAMES = ({"question"}, {"query"})
_CONTEXT_NAMES = ({"context"}, {"passage", "paragraph", "document", "text"})
_ANSWER_NAMES = ({"answers", "answer", "answertext"},)


def choose_task(
    sample: Sample, task: str, given: Columns, earlier: Columns, labelled: bool
) -> tuple[str, Columns]:
    """Infer the task if it is "auto", and choose its columns. See `choose_columns` for the rest.

    A search task is inferred only from telling names, and only if no other task fits.
    """
    told = search_task(sample) if task == "auto" and labelled and not given.names else None
    try:
        found, columns = _choose_task(sample, task, given, earlier, labelled)
    except UserError:
        if told is None:
            raise
    else:
        if told is None or not _is_refused_later(sample, found, columns):
            return found, columns
    return told, search_columns(sample, told, given, earlier, labelled)


def _is_refused_later(sample: Sample, task: str, columns: Columns) -> bool:
    """Whether the labels are none: short queries may pass for classes, and "pos" for tags."""
    labels = []
    for record in sample.records:
        with suppress(KeyError, ValueError):
            labels.append(SCHEMAS[task].read_label(dict(record), columns))
    if len(labels) < len(sample.records) / 2:
        return True
    return task == "classify" and len(set(labels)) > max(20, 0.9 * len(labels))


def _choose_task(
    sample: Sample, task: str, given: Columns, earlier: Columns, labelled: bool
) -> tuple[str, Columns]:
    if given.label and "," in given.label and sample.find(given.label) is None:
        first, *more = (sample.require(name.strip()) for name in given.label.split(","))
        given = replace(given, label=first, more=tuple(more))
    is_one_text = task == "embed" and not labelled
    if (known := glue.recognise(sample)) and not (given.names or is_one_text):
        given, task = known.columns, known.task if task == "auto" else task
    if task in SEARCH_TASKS:
        sample, given = _with_annotated(sample, task, given, earlier, labelled)
        return task, search_columns(sample, task, given, earlier, labelled)
    given = replace(given, text=given.text or superglue.text_columns(sample.columns))
    if not given.text and _is_laid_out_as(sample, earlier):
        given = replace(given, text=earlier.text)
    sample, given = _with_annotated(sample, task, given, earlier, labelled)
    wanted = _wanted(sample, given, earlier)
    if task in ("auto", "qa") and (found := _questions(sample, task, wanted, labelled)):
        return "qa", found
    if task == "auto" and wanted.label:
        task = sample.annotated.get(wanted.label, task)
    if task == "tag" and len(given.text) > 1:
        raise sample.error(f"tagging takes one column of words, not {len(given.text)}", "--text")
    if task in ("auto", "tag"):
        found = _tags(sample, task, given, wanted) if labelled else find_words(sample, wanted)
        if found:
            return "tag", found
        if task == "tag" and labelled:
            raise sample.error(
                "found no spans, and no words with a tag for each", "--text and --label"
            )
    if not labelled:
        return task, choose_columns(sample, given, earlier, labelled)

    if given.label is None and (labels := _label_columns(sample, task, given, earlier)):
        given = replace(given, label=labels[0], more=tuple(labels[1:]))
    is_numeric = task != "auto" and SCHEMAS[task].label == "number"
    columns = choose_columns(sample, given, earlier, labelled, is_numeric)
    values = sample.values(columns.labels[0])
    task = _kind(sample, columns, values) if task == "auto" else task
    if columns.more and task not in ("multilabel", "seq2seq"):
        raise sample.error(f"{task} takes one label column, not {len(columns.labels)}", "--label")
    if task == "multilabel" and not columns.more:
        columns = replace(columns, separator=given.separator or separator_of(values))
    return task, columns


def _with_annotated(
    sample: Sample, task: str, given: Columns, earlier: Columns, labelled: bool
) -> tuple[Sample, Columns]:
    """Take the label from the columns that annotators filled in, and hide the rest of those."""
    if not (tasks := sample.annotated):
        return sample, given
    if labelled and given.label is None:
        wants_spans = task in ("tag", "qa")
        found = [name for name in tasks if task == "auto" or (tasks[name] == "tag") == wants_spans]
        found = [name for name in found if tasks[name] == task != "auto"] or found
        found = [name for name in found if name == earlier.label] or found
        # Free text beside other labels is an annotator's comment.
        found = [name for name in found if tasks[name] != "seq2seq"] or found
        if len(found) > 1:
            raise sample.error(f"the label could be any of {listed(found)}", "--label or --task")
        given = replace(given, label=next(iter(found), None))
    hidden = tasks.keys() - set(map(sample.require, given.names))
    return replace(sample, columns=tuple(c for c in sample.columns if c not in hidden)), given


def _tags(sample: Sample, task: str, given: Columns, wanted: Columns) -> Columns | None:
    """Find words with tags, or else a text with spans."""
    spans = find_spans(sample, given, wanted, task == "tag")
    if spans and spans.label == wanted.label:
        return spans
    return find_tags(sample, wanted, task == "tag" and not spans) or spans


def _is_laid_out_as(sample: Sample, earlier: Columns) -> bool:
    """Whether the table is headerless with just the `earlier` columns, and several texts."""
    same = len(earlier.text) > 1 and set(sample.columns) == set(earlier.names)
    is_numbered = same and all(name.isdecimal() for name in sample.columns)
    return is_numbered and not is_prose(sample.values(earlier.label or ""))


def _wanted(sample: Sample, given: Columns, earlier: Columns) -> Columns:
    """Return the columns that the user named or else, if all are here, those the model knows."""
    known = Columns(reused(sample, earlier.text), next(iter(reused(sample, earlier.labels)), None))
    text = tuple(map(sample.require, given.text)) or known.text
    return Columns(text, known.label if given.label is None else sample.require(given.label))


def _questions(sample: Sample, task: str, wanted: Columns, labelled: bool) -> Columns | None:
    """Find the question, context and answer columns, or return None.

    Unless the task is "qa", the answers must also occur in the contexts.
    """
    columns = list(sample.columns)
    questions, contexts = named(columns, _QUESTION_NAMES), named(columns, _CONTEXT_NAMES)
    if wanted.label in sample.about and sample.annotated.get(wanted.label or "") == "tag":
        contexts = [name for name in [sample.about[wanted.label]] if name not in questions]
    text = wanted.text or (*questions, *contexts)
    label = wanted.label or next(iter(named(columns, _ANSWER_NAMES)), None)
    if len(text) != 2 or (labelled and label is None):
        if task == "qa":
            needs = "a question, a context and answers" if labelled else "a question and a context"
            flags = "--text QUESTION --text CONTEXT" + " --label ANSWERS" * labelled
            raise sample.error(f"each row needs {needs}", flags)
        return None
    if task == "auto" and label is not None:
        cells = [(structured(row.get(label)), str(row.get(text[1]))) for row in sample.records]
        is_named = plain_name(label) in _ANSWER_NAMES[0]
        keys = {"text", "answer_start", *STARTS} if is_named else {"text"}
        spans = [_is_span(answer, context, keys) for answer, context in cells if answer]
        # A class such as "1" or "yes" is in many a text by chance.
        if sum(spans) <= len(spans) / 2 or not (
            is_named or (all(spans) and not repeats(sample.values(label)))
        ):
            return None
    return Columns(text, label if labelled else None)


def _is_span(answer: Any, context: str, keys: set[str]) -> bool:
    if isinstance(answer, list):
        return not answer or _is_span(answer[0], context, keys)
    return bool(keys & answer.keys()) if isinstance(answer, dict) else str(answer) in context


def _label_columns(sample: Sample, task: str, given: Columns, earlier: Columns) -> list[str]:
    """Find the target-text columns, or one 0/1 column per label. [] if the usual rules apply."""
    if earlier.more and set(earlier.labels) <= set(sample.columns):
        return list(earlier.labels)
    taken = set(map(sample.require, given.text))
    columns = [name for name in sample.columns if name not in taken]
    if earlier.label and not earlier.label.isdecimal() and sample.find(earlier.label):
        return []
    has_label = bool(named(columns, LABEL_NAMES))
    if task == "seq2seq" or (task == "auto" and not has_label):
        stems = {name: plain_name(name).rstrip("0123456789") for name in columns}
        for stem in (plain_name(earlier.label or "").rstrip("0123456789"), *TARGET_NAMES):
            if found := [name for name in columns if stem and stems[name] == stem]:
                return found if len(found) < len(sample.columns) else []
        if task == "seq2seq" and not has_label and len(sample.columns) == 2:
            return columns[-1:]
    if task == "multilabel" or (task == "auto" and not has_label):
        flags = [name for name in columns if are_flags(sample.values(name))]
        return flags if len(flags) >= (2 if task == "multilabel" else 3) else []
    return []


def _kind(sample: Sample, columns: Columns, values: list[Any]) -> str:
    name = plain_name(columns.labels[0]).rstrip("0123456789")
    if columns.more:
        return "multilabel" if are_flags(values) else "seq2seq"
    texts = [str(value).strip() for value in values]
    numbers = all(as_number(text) is not None or FORMATTED.fullmatch(text) for text in texts)
    if name in TARGET_NAMES and not numbers:
        # These names are also given to classes.
        unsure = name in ("target", "answer", "output", "response")
        if not unsure or (not repeats(values) and (is_prose(values) or len(set(texts)) > 20)):
            return "seq2seq"
    if values and all(isinstance(structured(value), list) for value in values):
        return "multilabel"
    kind = kind_of_labels(set(texts), f"{sample.name}: the column {quoted(columns.label)}")
    is_long = is_prose(values) and sum(map(len, texts)) > 40 * len(texts)
    return "seq2seq" if kind == "classify" and is_long and len(set(texts)) > 20 else kind
