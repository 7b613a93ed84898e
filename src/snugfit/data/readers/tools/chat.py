"""Chats, as OpenAI's `messages` or ShareGPT's `conversations`: a row for each assistant's turn."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import quoted
from snugfit.data.files.file_table import Record, Table
from snugfit.data.readers.tools.export import Item, Label, Layout
from snugfit.data.schema.cells import cell_text, structured
from snugfit.data.schema.columns import TARGET_NAMES

_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_MOST_TURNS = 500  # each is repeated in all the rows after it


def recognise(table: Table, first: Sequence[Record]) -> Layout | None:
    column = next((name for name in _COLUMNS if _messages(first[0].get(name))), None)
    # A table with a text or a target of its own only has the chat beside those.
    if column is None or first[0].keys() & {"text", "label", *TARGET_NAMES}:
        return None
    system = _opening(first[0], column)
    is_shared = system and all(_opening(r, column) == system for _, r in table.records() if r)
    if is_shared:
        log.info(f"{table.name}: passing over {quoted(system)}, every chat's system message.")
    return Layout("chat messages", partial(_chat, column, bool(is_shared)))


def _messages(cell: Any) -> list[Record]:
    """Return a cell's messages, or [] if it is not a chat."""
    cell = structured(cell)
    is_list = isinstance(cell, list) and all(isinstance(each, Mapping) for each in cell)
    return cell if is_list and all(each.keys() & {"role", "from"} for each in cell) else []


def _role(message: Record) -> str:
    role = str(message.get("role", message.get("from"))).lower()
    return _ROLES.get(role, role)


def _content(message: Record) -> Any:
    return message.get("content", message.get("value"))


def _opening(record: Record, column: str) -> Any:
    """Return a chat's system message, if it has one."""
    return next(
        (_content(m) for m in _messages(record.get(column))[:1] if _role(m) == "system"), ""
    )


def _text(message: Record) -> str:
    if isinstance(content := _content(message), list):
        if any(part.get("text") is None for part in content):
            raise ValueError("a message has a part that is not text, such as an image. Remove it.")
        return "\n".join(part["text"] for part in content)
    return cell_text(content)


def _chat(column: str, skips_system: bool, record: Record) -> Iterator[Item]:
    messages = _messages(record[column])[skips_system:]
    if not 0 < len(messages) <= _MOST_TURNS:
        raise ValueError(f"a chat must have from 1 to {_MOST_TURNS} messages, each with a role.")
    cells = {name: cell for name, cell in record.items() if name != column}
    turns: list[tuple[str, str]] = []
    for message in messages:
        role, text = _role(message), _text(message)
        # A greeting answers nothing, and a call of a tool has no text.
        if role == "assistant" and text and any(earlier != "system" for earlier, _ in turns):
            answers = [{"response": Label("texts", [text])}] * (message.get("weight") != 0)
            yield Item(cells | {"text": _prompt(turns)}, answers, reason="ignored")
        turns += [(role, text)] * bool(text)
    if not turns or turns[-1][0] != "assistant" or len(turns) == 1:
        yield Item(cells | {"text": _prompt(turns)})


def _prompt(turns: Sequence[tuple[str, str]]) -> str:
    return turns[0][1] if len(turns) == 1 else "\n".join(f"{role}: {text}" for role, text in turns)
