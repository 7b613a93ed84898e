"""Which task a table poses, and which of its columns that task reads."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from snugfit.core.errors import UserError, listed, quoted
from snugfit.data import glue
from snugfit.data.cells import FLAGS, VECTOR, as_number, structured
from snugfit.data.columns import (
    LABEL_NAMES,
    TARGET_NAMES,
    Columns,
    Sample,
    choose_columns,
    doubt,
    is_prose,
    named,
    plain_name,
    repeats,
)
from snugfit.data.tags import OUTSIDE, mark_entities, parts

_WORD_NAMES = ({"tokens", "words", "form"}, {"token", "word", "text", "sentence"})
_TAG_NAMES = ({"nertags", "ner"}, {"tags", "labels", "label", "tag"}, {"upos", "postags"})
_QUESTION_NAMES = ({"question"}, {"query"})
_CONTEXT_NAMES = ({"context"}, {"passage", "paragraph", "document", "text"})
_ANSWER_NAMES = ({"answers", "answer", "answertext"},)


def choose_task(
    sample: Sample, task: str, given: Columns, earlier: Columns, labelled: bool
) -> tuple[str, Columns]:
    """Settle a `task` of "auto", and the columns. The other arguments are `choose_columns`'."""
    if given.label and "," in given.label and sample.find(given.label) is None:
        first, *more = (sample.require(name.strip()) for name in given.label.split(","))
        given = replace(given, label=first, more=tuple(more))
    if (known := glue.recognise(sample)) and not given.names:
        given, task = known.columns, known.task if task == "auto" else task
    if task in ("auto", "qa") and (found := _questions(sample, task, given, earlier, labelled)):
        return "qa", found
    if task in ("auto", "tag") and (found := _tagged(sample, task, given, earlier, labelled)):
        return "tag", found
    if not labelled:
        return task, choose_columns(sample, given, earlier, labelled)

    if given.label is None and (labels := _label_columns(sample, task, given, earlier)):
        given = replace(given, label=labels[0], more=tuple(labels[1:]))
    columns = choose_columns(sample, given, earlier, labelled)
    values = sample.values(columns.labels[0])
    task = _kind(sample, columns, values) if task == "auto" else task
    if columns.more and task not in ("multilabel", "seq2seq"):
        raise doubt(sample, f"{task} takes one label column, not {len(columns.labels)}", "--label")
    if task == "multilabel" and not columns.more:
        columns = replace(columns, separator=given.separator or _separator(values))
    return task, columns


def _wanted(sample: Sample, given: Columns, earlier: Columns) -> Columns:
    """What the user named or else, if they are all here, the columns that the model knows."""
    known = [sample.find(name) for name in earlier.text if not name.isdecimal()]
    text = tuple(map(sample.require, given.text)) or tuple(
        filter(None, known if all(known) else ())
    )
    if given.label is not None:
        return Columns(text, sample.require(given.label))
    return Columns(text, sample.find(earlier.label or "") if text else None)


def _questions(
    sample: Sample, task: str, given: Columns, earlier: Columns, labelled: bool
) -> Columns | None:
    wanted, columns = _wanted(sample, given, earlier), list(sample.columns)
    text = wanted.text or (*named(columns, _QUESTION_NAMES), *named(columns, _CONTEXT_NAMES))
    label = wanted.label or next(iter(named(columns, _ANSWER_NAMES)), None)
    if len(text) != 2 or (labelled and label is None):
        if task == "qa":
            needs = "a question, a context and answers" if labelled else "a question and a context"
            flags = "--text QUESTION --text CONTEXT" + " --label ANSWERS" * labelled
            raise doubt(sample, f"each row needs {needs}", flags)
        return None
    if task == "auto" and label is not None:
        cells = [(r[label], str(r.get(text[1]))) for r in sample.records if r.get(label)]
        spans = sum(_is_span(*cell) for cell in cells)
        by_name = plain_name(label) in _ANSWER_NAMES[0]
        if spans <= len(cells) * (0.5 if by_name else 0.95) or not (by_name or wanted.label):
            return None
        if not by_name and repeats([answer for answer, _ in cells]):
            return None
    return Columns(text, label if labelled else None)


def _is_span(answer: Any, context: str) -> bool:
    answer = structured(answer)
    if isinstance(answer, list):
        return not answer or _is_span(answer[0], context)
    return "text" in answer if isinstance(answer, dict) else str(answer) in context


def _tagged(
    sample: Sample, task: str, given: Columns, earlier: Columns, labelled: bool
) -> Columns | None:
    """Words and tags are lists of one length; or texts, if the tags mark entities."""
    wanted = _wanted(sample, given, earlier)
    cells = {name: [_items(r.get(name)) for r in sample.records[:200]] for name in sample.columns}
    items = {name: [str(item) for cell in cells[name] for item in cell] for name in cells}
    entity = [name for name in cells if items[name] and mark_entities(set(items[name]))]
    lists = [
        name
        for name in cells
        if any(isinstance(structured(value), list) for value in sample.values(name)[:5])
    ]
    if not labelled:
        words = wanted.text or _words(lists or [], items, entity)
        return Columns(words) if words and words[0] in lists else None

    def aligned(one: str, other: str) -> bool:
        same = sum(len(a) == len(b) for a, b in zip(cells[one], cells[other], strict=True))
        return one != other and same > len(cells[one]) / 2 and len(items[one]) > len(cells[one])

    candidates = [name for name in cells if name in lists or name in entity or task == "tag"]
    candidates = [wanted.label] if wanted.label else candidates
    pools = {
        tag: [name for name in wanted.text or cells if aligned(name, tag)] for tag in candidates
    }
    pools = {
        tag: [name for name in pool if name in lists or tag in entity or task == "tag"]
        for tag, pool in pools.items()
        if tag in lists or tag in entity or task == "tag"
    }
    if len(lists) > 1 and (task == "tag" or entity) and not any(pools.values()):
        pools = {tag: [name for name in lists if name != tag] for tag in candidates}
    if tags := [tag for tag, pool in pools.items() if pool]:
        tag = _tag_column(tags, items, entity)
        return Columns(_words(pools[tag], items, entity) or (pools[tag][0],), tag)
    if task == "tag":
        raise doubt(sample, "found no words with a tag for each", "--text and --label")
    return None


def _items(value: Any) -> list[Any]:
    value = structured(value)
    return value if isinstance(value, list) else value.split() if isinstance(value, str) else []


def _words(names: list[str], items: dict[str, list[str]], entity: list[str]) -> tuple[str, ...]:
    """By name, or else the column with the most different items that are not all numbers."""
    names = [name for name in names if name not in entity and items[name]]
    names = [name for name in names if not all(map(str.isdecimal, items[name]))] or names
    names = named(names, _WORD_NAMES) or names
    return (max(names, key=lambda name: len(set(items[name]))),) if names else ()


def _tag_column(names: list[str], items: dict[str, list[str]], entity: list[str]) -> str:
    if found := named(names, _TAG_NAMES):
        return found[0]
    if entity := [name for name in names if name in entity]:
        # CoNLL-2003 has noun phrases beside its entities, and GermEval a few nested ones.
        kinds = {name: Counter(parts(t)[1] for t in items[name] if t != OUTSIDE) for name in entity}
        return max(
            reversed(entity), key=lambda name: ("NP" not in kinds[name], kinds[name].total())
        )
    varied = [name for name in names if len(set(items[name])) > 1] or names
    varied = [name for name in varied if not all(map(str.isdecimal, items[name]))] or varied
    return min(reversed(varied), key=lambda name: len(set(items[name])))


def _label_columns(sample: Sample, task: str, given: Columns, earlier: Columns) -> list[str]:
    """Those of a target text, or a 0 or 1 for each label. Empty if the usual rules apply."""
    if earlier.more and all(name in sample.columns for name in earlier.labels):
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
        flags = [name for name in columns if _are_flags(sample.values(name))]
        return flags if len(flags) >= (2 if task == "multilabel" else 3) else []
    return []


def _are_flags(values: Sequence[Any]) -> bool:
    return bool(values) and all(str(value).strip().lower() in FLAGS for value in values)


def _kind(sample: Sample, columns: Columns, values: list[Any]) -> str:
    name = plain_name(columns.labels[0]).rstrip("0123456789")
    if columns.more:
        return "multilabel" if _are_flags(values) else "seq2seq"
    texts = [str(value).strip() for value in values]
    numbers = all(as_number(text) is not None for text in texts)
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


def kind_of_labels(labels: Collection[str], where: str) -> str:
    """From the different cells of a label column: "classify", "multilabel" or "regress"."""
    numbers = [number for label in labels if (number := as_number(label)) is not None]
    # A few words among fractions are slips, which are then refused by line.
    if len(numbers) > max(2, 0.7 * len(labels)) and any(number % 1 for number in numbers):
        return "regress"
    if len(numbers) == len(labels):
        return "classify"
    separator = _separator(labels)
    sets = [[part.strip() for part in label.split(separator or ",")] for label in labels]
    joined = [names for names in sets if len(names) > 1]
    if all(re.fullmatch(r"-?\d+(,\d+)?", label) for label in labels):
        seconds = {second for _, second in joined}
        in_order = all(int(first) < int(second) and second[0] != "0" for first, second in joined)
        if not in_order or len(seconds & set(labels)) < max(2, len(seconds) / 2):
            raise UserError(
                f"{where} holds {listed(sorted(map(','.join, joined)), 3)}, which may be numbers "
                "with a decimal comma or sets of labels.\nWrite numbers with a point, or pass "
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


def _separator(values: Collection[Any]) -> str:
    cells = [structured(value) for value in values]
    if lists := [cell for cell in cells if isinstance(cell, list)]:
        one_length = len({len(cell) for cell in lists}) == 1 and len(lists[0]) > 1
        return VECTOR if one_length and all(map(_are_flags, lists)) else ""
    return next((mark for mark in "|;," if any(mark in str(cell) for cell in cells)), "")
