"""The JSON spec that a job sends to its workers."""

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
    """Everything that a worker needs, as JSON. The files that it names are ready to be read.

    Attributes:
        manifest: The manifest of the run in `out`, which rank 0 writes unless it is there already.
        payload: The fields that are specific to the job.
    """

    out: str
    options: Json
    manifest: Json
    payload: Json


def to_json(values: Any) -> Json:
    """Convert a dataclass to JSON values. Tuples and arrays become lists."""
    return json.loads(json.dumps(asdict(values), default=lambda array: array.tolist()))


def from_json(kind: type[T], values: Json) -> T:
    """Rebuild a flat dataclass from JSON values, ignoring extra keys. Lists become tuples.

    A field that is newer than the values keeps its default.
    """
    names = {each.name for each in fields(kind) if each.init}  # type: ignore[arg-type]
    given = {name: values[name] for name in names & values.keys()}
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in given.items()})


def model_at(name: str, address: str) -> ModelFolder:
    return ModelFolder(name, local_copy(place_of(address)))
