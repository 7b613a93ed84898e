"""The scorer of `predict` and `evaluate`: in this process, or with a model in each Ray actor."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from snugfit.core.errors import UserError
from snugfit.core.places import address
from snugfit.core.pool import in_order
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.inference.scoring import Chunk, Scorer
from snugfit.jobs.options import ScoringOptions
from snugfit.jobs.scaling import ray_scaling
from snugfit.launch.ray_pool import ray_pool
from snugfit.models.hub import locate


@contextmanager
def scorer_for(trained: ModelInfo, options: ScoringOptions, **extra: Any) -> Iterator[Scorer]:
    """Load the model here or on Ray, and yield its scorer. `extra` goes to `ModelInfo.load`."""
    if (scaling := ray_scaling(options)) is None:
        yield Scorer.local(trained.load(options, **extra))
        return
    folder = trained.folder
    name = folder.name if folder.revision or "://" in folder.name else address(folder.path)
    with ray_pool(scaling, partial(_load, name, trained, options, extra)) as (submit, workers):
        # One request for each worker, so that all have loaded the model before any row is read.
        info, *_ = [answer.result() for answer in [submit(None) for _ in range(workers)]]
        info = info._replace(where=f"{info.where} by {workers} workers")
        yield Scorer(info, partial(in_order, submit, ahead=2 * workers))


def _load(
    name: str, trained: ModelInfo, options: ScoringOptions, extra: dict[str, Any]
) -> Callable[[Chunk | None], Any]:
    revision, allow_pickle = trained.folder.revision, options.allow_pickle
    try:
        found = locate(name, allow_pickle=allow_pickle, allow_export=True, revision=revision)
    except UserError as error:
        raise UserError(
            f"On {socket.gethostname()}: {error}\nWith several machines, the model must be on the "
            "Hub, in a shared folder or at a URL."
        ) from error
    model = replace(trained, folder=found).load(options, **extra)
    return lambda chunk: model.info if chunk is None else model(chunk)
