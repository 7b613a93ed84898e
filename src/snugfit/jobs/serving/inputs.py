"""A request's inputs as rows, with as many texts as the model takes."""

import json
from collections.abc import Sequence
from typing import Any

from snugfit.core.errors import counted
from snugfit.data.schema.rows import Row
from snugfit.jobs.serving.bodies import Pair, Question
from snugfit.jobs.serving.errors import Refusal, too_many
from snugfit.jobs.serving.model import ServedModel


def rows_of(
    model: ServedModel, inputs: Any, sizes: Sequence[int] = (), may_be_empty: bool = False
) -> list[Row]:
    """Make a row of each item of a list, or of anything else.

    Args:
        sizes: How many texts an input may have, if not as many as the model was trained on.
    """
    rows, most = [], model.options.max_inputs
    items = inputs if isinstance(inputs, list) else [inputs]
    sizes = sizes or ([model.trained.texts] if model.trained.texts else [1, 2])
    if not items:
        raise Refusal(400, "The request has no inputs.")
    if len(items) > most:
        raise too_many(len(items), "inputs", most, "--max-inputs")
    for number, item in enumerate(items, 1):
        row = _row(item, number, model.trained.is_per_word)
        if len(row.texts) not in sizes:
            found, takes = counted(len(row.texts), "text"), " or ".join(map(str, sizes))
            one = json.dumps(["text"] * sizes[0])
            raise Refusal(
                422,
                f"Input {number} has {found}, but the model takes {takes}. A batch is a list of "
                f"lists, such as [{one}, {one}].",
            )
        if not (may_be_empty or any(row.texts)):
            raise Refusal(400, f"Input {number} is empty.")
        rows.append(row)
    return rows


def one_or_each(inputs: Any, results: list[Any]) -> Any:
    """Return a list of results for a list of inputs, and otherwise the only one."""
    return results if isinstance(inputs, list) else results[0]


def _row(item: Any, number: int, is_per_word: bool) -> Row:
    if isinstance(item, Question):
        return Row((item.question, item.context), None, 0, number, item.id)
    if isinstance(item, Pair):
        item = item.text if item.text_pair is None else (item.text, item.text_pair)
    if is_per_word and isinstance(item, list):
        return Row((" ".join(item),), None, 0, number, words=tuple(item))
    return Row((item,) if isinstance(item, str) else tuple(item), None, 0, number)
