"""A request's inputs as rows, with as many texts as the model takes."""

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
    rows, items, most = [], as_list(inputs), model.options.max_inputs
    sizes = sizes or ([model.trained.texts] if model.trained.texts else [1, 2])
    if not items:
        raise Refusal(400, "The request has no inputs.")
    if len(items) > most:
        raise too_many(len(items), "inputs", most, "--max-inputs")
    for number, item in enumerate(items, 1):
        texts = _texts(item)
        if len(texts) not in sizes:
            takes = " or ".join(map(str, sizes))
            found = (
                f"Input {number} has {counted(len(texts), 'text')}, but the model takes {takes}."
            )
            raise Refusal(422, f'{found} A batch is a list of lists, such as [["a"], ["b"]].')
        if not (may_be_empty or any(texts)):
            raise Refusal(400, f"Input {number} is empty.")
        rows.append(Row(texts, None, 0, number, item.id if isinstance(item, Question) else ""))
    return rows


def as_list(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]


def one_or_each(inputs: Any, results: list[Any]) -> Any:
    """Return a list of results for a list of inputs, and otherwise the only one."""
    return results if isinstance(inputs, list) else results[0]


def _texts(item: Any) -> tuple[str, ...]:
    if isinstance(item, Question):
        return item.question, item.context
    if isinstance(item, Pair):
        return (item.text,) if item.text_pair is None else (item.text, item.text_pair)
    return (item,) if isinstance(item, str) else tuple(item)
