"""Command-line flags, generated from the fields of an options class."""

from collections.abc import Callable
from dataclasses import Field
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from snugfit.core.errors import flag
from snugfit.jobs.keywords import options_of
from snugfit.jobs.options import Options
from snugfit.jobs.parsing import value_type

Function = TypeVar("Function", bound=Callable[..., None])


def with_flags(kind: type[Options]) -> Callable[[Function], Function]:
    """Add a flag for each field of `kind`, passed in `**options`; None if it was not given."""

    def decorate(command: Function) -> Function:
        signature = Signature.from_callable(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        signature = signature.replace(parameters=[*own, *map(_parameter, options_of(kind))])
        command.__signature__ = signature  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in signature.parameters.values()}
        return command

    return decorate


def as_flags(options: Options, kind: type[Options]) -> list[str]:
    """Return the words of a command line that set the fields of `kind` as in `options`."""
    words = []
    for option in options_of(kind):
        name, value = flag(option.name), getattr(options, option.name)
        if value == option.default:
            continue
        if isinstance(value, bool):
            words.append(name if value else f"--no-{name[2:]}")
        else:
            values = value if isinstance(value, tuple) else [value]
            words += [word for each in values for word in (name, str(each))]
    return words


def _parameter(option: Field[Any]) -> Parameter:
    kind, name = value_type(option), flag(option.name)
    metavar = option.metadata["metavar"] or {int: "N", float: "X", bool: ""}.get(kind, "NAME")
    text, group = option.metadata["help"], option.metadata["group"]
    if get_origin(kind) is Literal:  # checked with the other options, and worded like them
        kind, text = str, f"{text} One of: {', '.join(get_args(kind))}."
    elif get_origin(kind) is tuple:
        kind = list[str]
    elif kind is bool and option.default is not False:
        name += f"/--no-{name[2:]}"
    if option.default and kind is not bool:
        shown = option.default if isinstance(option.default, tuple) else [option.default]
        text += f" Default: {' and '.join(map(str, shown))}."
    info = typer.Option(name, help=text, metavar=metavar, rich_help_panel=group, show_default=False)
    annotation = Annotated[kind | None, info]  # type: ignore[valid-type]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
