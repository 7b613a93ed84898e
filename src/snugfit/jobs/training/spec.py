"""What passes from a job to its workers, and the one function that they all call."""

import json
from dataclasses import asdict, dataclass, fields
from importlib import import_module
from typing import Any, TypeVar

from snugfit.core.cache import local_copy
from snugfit.core.places import place_of
from snugfit.launch.launcher import Json, Seat
from snugfit.models.hub import ModelFolder

T = TypeVar("T")


@dataclass(frozen=True)
class Order:
    """All that a worker needs, as JSON. Whatever it names is ready to be read.

    Attributes:
        job: The module of `snugfit.jobs` whose `work` carries it out.
        manifest: That of the run in `out`, which the leader begins unless it is there already.
        brief: The job's own.
    """

    job: str
    out: str
    options: Json
    manifest: Json
    brief: Json


def carry_out(order: Json, seat: Seat) -> Any:
    return import_module(f"snugfit.jobs.{order['job']}").work(Order(**order), seat)


def plain(values: Any) -> Json:
    """A dataclass as JSON would hand it on."""
    return json.loads(json.dumps(asdict(values), default=lambda array: array.tolist()))


def revived(kind: type[T], values: Json) -> T:
    given = {each.name: values[each.name] for each in fields(kind) if each.init}  # type: ignore[arg-type]
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in given.items()})


def model_at(name: str, address: str) -> ModelFolder:
    return ModelFolder(name, local_copy(place_of(address)))
