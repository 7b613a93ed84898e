"""Choosing the columns of the search tasks: a query, its passage, negatives and a grade."""

from dataclasses import replace
from typing import Any

from snugfit.core.errors import UserError, listed, quoted
from snugfit.data.schema.cells import structured
from snugfit.data.schema.columns import (
    LABEL_NAMES,
    PAIR_NAMES,
    Columns,
    Sample,
    choose_columns,
    is_prose,
    named,
    numbers_in,
    plain_name,
    repeats,
    reused,
)
from snugfit.data.schema.search_rows import is_negative

# The likeliest first.
QUERY_NAMES = "query", "anchor", "qtext", "question"
_POSITIVES = "positive", "positives", "pos", "positivepassage", "positivepassages", "positivectxs"
_LISTS = "passages", "documents", "docs"
PASSAGE_NAMES = *_POSITIVES, "passage", "document", "atext", *_LISTS, "context", "answer"
_TELLING = {*QUERY_NAMES[:3], *_POSITIVES}  # which no other task's data has
_GRADE_NAMES = (
    LABEL_NAMES[0],
    {"score", "relevance", "relevant", "isrelevant", "grade", "similarity", "isduplicate"},
    {"rating", "scores"},
)


def search_task(sample: Sample) -> str | None:
    """Return the search task that the names of the columns tell of, if any."""
    pair = _named_pair(sample)
    if len(pair) < 2 or not _TELLING & set(map(plain_name, pair)):
        return None
    return "rank" if _grade_column(sample, pair) else "embed"


def search_columns(
    sample: Sample, task: str, given: Columns, earlier: Columns, labelled: bool
) -> Columns:
    """Choose the columns to train or score on, or those to predict for. See `choose_columns`."""
    text = tuple(map(sample.require, given.text))
    if not labelled:
        return _inputs(sample, task, text, earlier)
    label = None if given.label is None else sample.require(given.label)
    if given.more:
        raise sample.error(f"{task} takes one label column, not {len(given.labels)}", "--label")
    if label and _holds_passages(sample, label) and len(text) < 2:  # as --label does for seq2seq
        first = text or [name for name in _pair(sample, earlier) if name != label][:1]
        text, label = (*first, label), None
    elif not text:
        text = tuple(name for name in _pair(sample, earlier) if name != label)
        text += tuple(filter(is_negative, sample.columns)) if len(text) == 2 else ()
    if len(text) >= 2:
        if not label and (label := _grade_column(sample, text, earlier.label)):
            _refuse_numbered_inference(sample, text, label)
        return Columns(tuple(dict.fromkeys(text)), label)
    _refuse_qrels(sample)
    if task == "embed" and (label or len(sample.columns) > 1):
        kept = earlier if len(earlier.text) == 1 else Columns()
        return choose_columns(sample, Columns(text, label), kept, labelled)
    raise sample.error("each row needs a query and a passage", "--text QUERY --text PASSAGE")


def _inputs(sample: Sample, task: str, text: tuple[str, ...], earlier: Columns) -> Columns:
    """For embed, `earlier` lists the columns to prefer, of which the first that is here is read."""
    if task == "rank":
        if len(text := text or _pair(sample, earlier)) != 2:
            raise sample.error("each row needs a query and a passage", "--text, twice")
        return Columns(text)
    if len(text) > 1:
        raise sample.error(f"one column is embedded at a time, not {len(text)}", "--text")
    text = text or _first_of(sample, earlier.text)
    return replace(choose_columns(sample, Columns(text), Columns(), False), about=None)


def _pair(sample: Sample, earlier: Columns) -> tuple[str, ...]:
    """Find a query and a passage: as the model's data had them, by name, or as the only prose."""
    usual = (reused(sample, names) for names in PAIR_NAMES)
    for pair in reused(sample, earlier.text[:2]), _named_pair(sample), *usual:
        if len(pair) == 2:
            return pair
    others = [name for name in sample.columns if not is_negative(name)]
    prose = [name for name in others if is_prose(sample.values(name))]
    prose = [name for name in prose if not named([name], LABEL_NAMES[:2])]
    found = tuple(dict.fromkeys([*_first_of(sample, QUERY_NAMES), *prose]))
    if len(found) > 2:
        problem = f"the query and the passage could be any of {listed(found)}"
        raise sample.error(problem, "--text QUERY --text PASSAGE, and again for each negative")
    is_pair = len(others) == 2 and all(_holds_passages(sample, name) for name in others[1:])
    return tuple(others) if len(found) < 2 and is_pair and prose == others[1:] else found


def _named_pair(sample: Sample) -> tuple[str, ...]:
    return _first_of(sample, QUERY_NAMES) + _first_of(sample, PASSAGE_NAMES)


def _first_of(sample: Sample, names: tuple[str, ...]) -> tuple[str, ...]:
    return next(filter(None, (reused(sample, [name]) for name in names)), ())


def _holds_passages(sample: Sample, column: str) -> bool:
    values = sample.values(column)
    return plain_name(column) in PASSAGE_NAMES or (is_prose(values) and not repeats(values))


def _grade_column(sample: Sample, text: tuple[str, ...], earlier: str | None = None) -> str | None:
    """Find the column that says how relevant a passage is. Without one, every passage is."""
    others = [name for name in sample.columns if name not in text]
    found = [name for name in others if name == earlier and not name.isdecimal()]
    found = found or named(others, _GRADE_NAMES)
    if not found:  # such as the third column of a file without a header
        numbers = {name: numbers_in(sample.values(name)) for name in others}
        found = [n for n, x in numbers.items() if set(x) == {0, 1} or any(y % 1 for y in x)]
    if len(text) > 2 or any(map(is_negative, others)):
        found = [name for name in found if not _are_teacher_scores(sample.values(name))]
    if len(found) > 1:
        raise sample.error(f"the grade could be any of {listed(found)}", "--label")
    return next(iter(found), None)


def _are_teacher_scores(values: list[Any]) -> bool:
    """Beside negatives, fractions and lists are a teacher's margins or scores, and no grades."""
    are_lists = any(isinstance(structured(value), list) for value in values)
    return are_lists or any(number % 1 for number in numbers_in(values))


def _refuse_qrels(sample: Sample) -> None:
    names = set(map(plain_name, sample.columns))
    if names & {"queryid", "qid"} and names & {"corpusid", "docid", "pid"} and len(names) <= 3:
        raise UserError(
            f"{sample.name} has the ids of queries and passages, and not their texts.\nJoin those "
            "to it, as the columns query and passage."
        )


def _refuse_numbered_inference(sample: Sample, text: tuple[str, ...], label: str) -> None:
    is_inference = tuple(map(plain_name, text)) == ("premise", "hypothesis")
    if is_inference and 0 in numbers_in(sample.values(label)):
        raise UserError(
            f"{sample.name}: beside a premise, a {quoted(label)} of 0 usually means entailment, "
            "but for search it means not relevant.\nWrite entailment, neutral or contradiction "
            f"instead or, if higher numbers do mean more relevant, pass --label {label}."
        )
