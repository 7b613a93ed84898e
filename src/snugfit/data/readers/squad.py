"""SQuAD's JSON as a table with a question in each row, parsed an article at a time."""

import re
from collections.abc import Iterator
from typing import Any

import ijson

from snugfit.core.errors import UserError, first_line
from snugfit.data.files.file_table import KeyedTable, Record
from snugfit.data.readers.json_tables import items_of

_OPENING = re.compile(rb'\s*\{\s*("\w+"\s*:\s*("[^"]*"|[\d.]+)\s*,\s*)*"data"\s*:\s*\[')


def is_squad(head: bytes) -> bool:
    return bool(_OPENING.match(head) and re.search(rb'"(paragraphs|context)"\s*:', head))


class Squad(KeyedTable):
    format = "SQuAD JSON"
    unit = "question"

    def records(self) -> Iterator[tuple[int, Record]]:
        number = 0
        try:
            for article in items_of(self, "data.item"):
                for question in _questions(article):
                    number += 1
                    yield number, question
        except (ijson.JSONError, UnicodeError) as error:
            raise UserError(
                f"{self.name} is not whole JSON after question {number}: {first_line(error)}.\n"
                "Download or save the file again."
            ) from error
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{self.place(number + 1)}: this is not laid out as SQuAD is. Each entry of "
                '"data" needs "paragraphs", and each of those a "context" and "qas".'
            ) from error


def _questions(article: Any) -> Iterator[Record]:
    if "question" in article:  # the flat form of the transformers examples
        yield {**article}
        return
    for paragraph in article["paragraphs"]:
        for question in paragraph["qas"]:
            yield {**question, "context": paragraph["context"]}
