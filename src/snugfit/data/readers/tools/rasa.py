"""Rasa's NLU data in YAML: examples under each intent, with their entities marked in the text."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import yaml

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, quoted
from snugfit.data.files.file_table import FileTable, Malformed, Record
from snugfit.data.files.text_file import LONGEST_LINE

# [text](type), [text](type:synonym), [text]{"entity": ...} or [text][{"entity": ...}, ...]
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\(([^:()]+)(?::[^()]+)?\)|(\{[^{}]+\}|\[\s*\{[^\[\]]*\]))")


class Rasa(FileTable):
    format = "Rasa YAML"
    columns = ("text", "intent", "entities")

    def records(self) -> Iterator[tuple[int, Record]]:
        return iter(self._examples)

    @cached_property
    def _examples(self) -> list[tuple[int, Record]]:
        if sum(map(len, self.file.lines())) > LONGEST_LINE:
            raise UserError(f"{self.name} is over {LONGEST_LINE >> 20} MB. Split it into several.")
        try:  # as nodes, which have line numbers, and leave an intent such as "no" a string
            top = yaml.compose("".join(self.file.lines()), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
            place = self.place(mark.line + 1) if mark else self.name
            raise UserError(f"{place}: this is not YAML ({problem or error}). Fix it.") from error
        # Synonyms, lookup tables and regular expressions hold no examples of an intent.
        blocks = [_keys(node) for node in _items(_keys(top).get("nlu"))]
        intents = {id(b["examples"]): b for b in blocks if b.keys() >= {"intent", "examples"}}
        if not intents:
            raise UserError(
                f'{self.name} has no intents with examples under "nlu:". YAML is read only as '
                "Rasa's NLU data; save other data as CSV or JSON lines."
            )
        lines = [
            (number, line, block["intent"].value)
            for block in intents.values()
            for number, line in _lines(block["examples"])
        ]
        if skipped := [number for number, line, _ in lines if line is None]:
            log.warning(
                f'Skipped {counted(len(skipped), "line")} of examples without a leading "-", as '
                f"Rasa does; the first is {self.place(skipped[0])}."
            )
        return [
            (number, line if isinstance(line, Malformed) else _example(line, intent))
            for number, line, intent in lines
            if line is not None
        ]


def _keys(node: Any) -> dict[str, Any]:
    return {str(k.value): v for k, v in node.value} if isinstance(node, yaml.MappingNode) else {}


def _items(node: Any) -> list[Any]:
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _lines(examples: Any) -> Iterator[tuple[int, str | Malformed | None]]:
    """Yield each line's number and example, if it is one: from a block, or a list with metadata."""
    problem = 'an example must be a line that starts with "- ", or have a "text". Fix it.'
    if isinstance(examples, yaml.ScalarNode):
        for number, line in enumerate(examples.value.split("\n"), examples.start_mark.line + 2):
            if line := line.strip():
                yield number, line[1:].strip() if line[0] == "-" else None
        return
    for item in _items(examples) or [examples]:
        text = _keys(item).get("text", item).value
        is_text = isinstance(text, str)
        yield item.start_mark.line + 1, text.strip() if is_text else Malformed(problem, None)


def _example(line: str, intent: str) -> Record:
    text, spans, done = "", [], 0
    for match in _ENTITY.finditer(line):
        text += line[done : match.start()]
        try:
            marks = json.loads(match[3]) if match[3] else {"entity": match[2]}
            types = [mark["entity"] for mark in (marks if isinstance(marks, list) else [marks])]
        except (ValueError, KeyError, TypeError):
            return Malformed(f'{quoted(match[3])} is not JSON with an "entity". Fix it.', line)
        spans += [[len(text), len(text) + len(match[1]), str(kind)] for kind in types]
        text, done = text + match[1], match.end()
    return {"text": text + line[done:], "intent": intent, "entities": spans}
