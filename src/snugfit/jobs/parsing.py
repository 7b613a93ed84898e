"""Parsing and validation of options, from keyword arguments and a config file."""

import math
import numbers
import os
import tomllib
from collections.abc import Mapping
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from snugfit.core.errors import UserError, did_you_mean, first_line, flag
from snugfit.jobs.options import Options, TrainOptions

Kind = TypeVar("Kind", bound=Options)
PathLike = str | os.PathLike[str]
RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.toml"))}
_TRAINER_NAMES = {
    "bf16": "precision",
    "eval_steps": "eval_every",
    "fp16": "precision",
    "generation_max_length": "max_new_tokens",
    "generation_num_beams": "beams",
    "gradient_accumulation_steps": "batch_size",
    "gradient_checkpointing": "activation_checkpointing",
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "max_seq_length": "max_length",
    "metric_for_best_model": "metric",
    "model_name_or_path": "model",
    "num_beams": "beams",
    "num_train_epochs": "epochs",
    "overwrite_output_dir": "overwrite",
    "per_device_train_batch_size": "batch_size",
    "save_steps": "checkpoint_every",
    "torch_compile": "compile",
    "warmup_ratio": "warmup",
    "warmup_steps": "warmup",
}


def value_type(option: Field[Any]) -> Any:
    """Return an option's type without its `| None`."""
    if table := option.metadata["choices"]:
        return Literal[(option.default, *table)]
    is_union = get_origin(option.type) in (Union, UnionType)
    kinds = get_args(option.type) if is_union else (option.type,)
    return next(kind for kind in kinds if kind is not NoneType)


def with_config(given: Mapping[str, Any], config: PathLike | None) -> dict[str, Any]:
    """Merge the given values, other than None, over those of a TOML file or a shipped recipe."""
    stored: dict[str, Any] = {}
    if config is not None:
        shipped = RECIPES.get(str(config)) if not Path(config).is_file() else None
        try:
            stored = tomllib.loads((shipped or Path(config)).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read the config file {config}: {first_line(error)}.\n"
                "It should be TOML, with a line such as `batch-size = 16` for each option, or the "
                f"name of a pre-training recipe: {', '.join(RECIPES)}."
            ) from error
    stored = {key.replace("-", "_"): value for key, value in stored.items()}
    return stored | {key: value for key, value in given.items() if value is not None}


def parse(kind: type[Kind], values: Mapping[str, Any]) -> Kind:
    """Build the options, checking every value and reporting all the faults at once."""
    known = {option.name: option for option in fields(kind) if option.init}
    checked, faults = {}, []
    for name, value in values.items():
        if name not in known:
            ours = _TRAINER_NAMES.get(name)
            hint = f" snugfit calls it {ours}." if ours in known else did_you_mean(name, known)
            faults.append(f"There is no option {name}.{hint}")
            continue
        try:
            checked[name] = _check(known[name], value_type(known[name]), value)
        except ValueError as expected:
            faults.append(f"{flag(name)} must be {expected}, not {value!r}.")
    if faults:
        raise UserError("\n".join(faults))
    return kind(**checked)


def parse_with_eval(
    kind: type[Kind], given: Mapping[str, Any], config: PathLike | None
) -> tuple[Kind, Any]:
    """Parse a job's options, and return them with the "eval" data, which the config may name."""
    values = with_config(given, config)
    data = values.pop("eval", None)
    if data is not None and values.get("eval_share"):
        raise UserError("--eval and --eval-share both say what to validate on. Pass only one.")
    return parse(kind, values), data


def parse_training(
    given: Mapping[str, Any], config: PathLike | None
) -> tuple[TrainOptions, Any, Any]:
    """Parse the options of `train`, and return them with the "unlabeled" and "eval" data."""
    values = with_config(given, config)
    unlabeled = values.pop("unlabeled", None)
    options, eval = parse_with_eval(TrainOptions, values, None)
    if options.teacher is None and (unlabeled is not None or options.keep_layers):
        name = "--keep-layers" if options.keep_layers else "--unlabeled"
        raise UserError(f"{name} is for a student. Add --teacher MODEL, or leave it out.")
    return options, unlabeled, eval


def _with_commas(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _check(option: Field[Any], kind: Any, value: Any) -> Any:
    """Convert a value to its option's type, or raise a ValueError that says what was expected."""
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(f"one of {', '.join(get_args(kind))}")
        return value
    if get_origin(kind) is tuple:
        if isinstance(value, Mapping):
            value = [f"{key}={_with_commas(each)}" for key, each in value.items()]
        values = value if isinstance(value, list | tuple) else [value]
        if get_args(kind)[0] is int:  # as in "64,128"
            parts = [part.strip() for part in _with_commas(values).split(",") if values]
            values = [int(part) if part.removeprefix("-").isdecimal() else part for part in parts]
        return tuple(_check(option, get_args(kind)[0], each) for each in values)
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    if kind is str:
        if isinstance(value, list | tuple | set | Mapping):
            raise ValueError("one value")
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)

    wanted = numbers.Integral if kind is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, wanted) or not math.isfinite(value):
        raise ValueError("a whole number" if kind is int else "a number")
    least, above, below = (option.metadata[limit] for limit in ("least", "above", "below"))
    if value > option.metadata["most"]:
        raise ValueError(f"at most {option.metadata['most']}")
    if above is not None and value <= above:
        raise ValueError(f"above {above}")
    if value < least or (below is not None and value >= below):
        raise ValueError(f"at least {least}" + ("" if below is None else f" and below {below}"))
    return kind(value)
