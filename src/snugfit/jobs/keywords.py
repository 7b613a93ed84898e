"""The options described as keyword arguments, for `help()` and for the type stub."""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from snugfit.jobs.options import GROUPS, Options
from snugfit.jobs.parsing import value_type

Function = TypeVar("Function", bound=Callable[..., Any])

# Options that are text on the command line, and that Python may also give in another form.
_PATHS: tuple[str, ...] = "model", "tokenizer", "cloze_model", "nli_model", "student", "classes"
_PATHS += "rerank", "api_key_file", "teacher", "against"
_NUMBERS = "workers", "label"
_MAPPINGS = "labels", "label_map", "verbalizer"


def takes(kind: type[Options]) -> Callable[[Function], Function]:
    """Declare the class of a function's `**options`, and list them in its docstring."""

    def decorate(function: Function) -> Function:
        lines = [inspect.getdoc(function) or "", "", "Keyword Args:"]
        for x in options_of(kind):
            text = f"{x.name} ({accepted_type(x)} = {x.default!r}): {x.metadata['help']}"
            lines.append(textwrap.fill(text, 92, initial_indent=" " * 4, subsequent_indent=" " * 8))
        function.__doc__ = "\n".join(lines)
        function.options = kind  # type: ignore[attr-defined]
        return function

    return decorate


def options_of(kind: type[Options]) -> list[Field[Any]]:
    """Return the options that a user can set, in the order of --help."""
    settable = (option for option in fields(kind) if option.init)
    return sorted(settable, key=lambda option: GROUPS.index(option.metadata["group"]))


def accepted_type(option: Field[Any]) -> str:
    """Return an option's annotation in the Python API, where None means the default."""
    kind = value_type(option)
    if get_origin(kind) is Literal:
        name = f"Literal{list(get_args(kind))}"
    elif get_origin(kind) is tuple:
        name = "{0} | Sequence[{0}]".format(get_args(kind)[0].__name__)
    else:
        name = "PathLike" if option.name in _PATHS else kind.__name__
    if option.name in ("corpus", "exclude"):
        name = "Data"
    if option.name == "corrections":
        name = "PathLike | Sequence[PathLike]"
    if kind is str and option.name in _NUMBERS:
        name += " | int"
    return name + " | Mapping[Any, Any]" * (option.name in _MAPPINGS) + " | None"
