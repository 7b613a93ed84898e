"""What a job hands to its workers."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

from snugfit.core.cache import local_copy
from snugfit.core.places import place_of
from snugfit.launch.launcher import Json
from snugfit.models.hub import ModelFolder

T = TypeVar("T")


@dataclass(frozen=True)
class JobSpec:
    """All that a worker needs, as JSON. Whatever it names is ready to be read.

    Attributes:
        manifest: That of the run in `out`, which rank 0 begins unless it is there already.
        payload: The job's own.
    """

    out: str
    options: Json
    manifest: Json
    payload: Json


def to_json(values: Any) -> Json:
    """A dataclass as JSON would hand it on."""
    return json.loads(json.dumps(asdict(values), default=lambda array: array.tolist()))


def from_json(kind: type[T], values: Json) -> T:
    given = {each.name: values[each.name] for each in fields(kind) if each.init}  # type: ignore[arg-type]
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in given.items()})


def model_at(name: str, address: str) -> ModelFolder:
    return ModelFolder(name, local_copy(place_of(address)))
