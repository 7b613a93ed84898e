"""Flattening SuperGLUE's nested records (Wang et al. 2019) into rows of texts and a label."""

from collections.abc import Collection, Iterator

from snugfit.data.files.file_table import Record

# The text columns of the rows that `flattened` makes.
_TEXT_COLUMNS = (
    ("premise", "link", "choice1", "choice2"),
    ("passage", "pronoun", "noun"),
    ("passage", "question", "option"),
    ("passage", "before", "entity", "after"),
)
_LINKS = {"cause": " because", "effect": ", so"}


def text_columns(columns: Collection[str]) -> tuple[str, ...]:
    return next((names for names in _TEXT_COLUMNS if set(columns) - {"label"} == set(names)), ())


def flattened(record: Record) -> list[Record]:
    """Flatten a COPA or WSC record to one row, and MultiRC or ReCoRD to many. Keep any other.

    Raises:
        ValueError: If it begins like one of those, and goes on otherwise.
    """
    passage, target = record.get("passage"), record.get("target")
    try:
        if "choice2" in record and "premise" in record and record.get("question") in _LINKS:
            texts = {name: record[name] for name in ("premise", "choice1", "choice2")}
            return [texts | {"link": _LINKS[record["question"]], "label": record.get("label")}]
        if isinstance(target, dict) and "span2_index" in target:
            return [_wsc(record)]
        if isinstance(passage, dict) and "questions" in passage:
            return list(_multirc(passage))
        if isinstance(passage, dict) and "entities" in passage:
            return list(_record(passage, record["qas"]))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"this is laid out like SuperGLUE, but not wholly ({type(error).__name__}: {error}). "
            "Give each line all of that task's keys."
        ) from None
    return [record]


def _wsc(record: Record) -> Record:
    words, target = record["text"].split(), record["target"]
    words[target["span2_index"]] = f"*{words[target['span2_index']]}*"
    named = {"pronoun": target["span2_text"], "noun": target["span1_text"]}
    return {"passage": " ".join(words), **named, "label": record.get("label")}


def _multirc(passage: Record) -> Iterator[Record]:
    for asked in passage["questions"]:
        for answer in asked["answers"]:
            texts = {"passage": passage["text"], "question": asked["question"]}
            yield texts | {"option": answer["text"], "label": answer.get("label")}


def _record(passage: Record, queries: list[Record]) -> Iterator[Record]:
    text = passage["text"]
    entities = dict.fromkeys(text[span["start"] : span["end"] + 1] for span in passage["entities"])
    for asked in queries:
        before, _, after = asked["query"].partition("@placeholder")
        right = {answer["text"] for answer in asked.get("answers", ())}
        for entity in entities:
            texts = {"passage": text.replace("@highlight\n", "- "), "before": before.rstrip()}
            label = entity in right if right else None
            yield texts | {"entity": entity, "after": after, "label": label}
