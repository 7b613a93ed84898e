"""Choosing a launcher: this process, torchrun or Ray."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from snugfit.core.errors import UserError
from snugfit.core.extras import require
from snugfit.jobs.options import LoopOptions
from snugfit.jobs.scaling import ray_scaling
from snugfit.launch.launcher import Launcher, LocalLauncher, Work
from snugfit.launch.ray_cluster import Cluster

T = TypeVar("T")


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _torchrun_may_restart() -> bool:
    """Return whether torchrun may rerun the command.

    On several machines it also does when one joins or leaves, which does not count as a restart.
    """
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    return restarts > 0 or int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1


def with_launcher(options: LoopOptions, work: Work, job: Callable[[Launcher], T]) -> T:
    """Run `job` once, with the launcher that the options choose.

    Under torchrun every rank makes this call: one runs `job`, and the others run `work` for it.
    """
    if options.tensorboard:
        require("--tensorboard", "tensorboard", "tensorboard")
    scaling = ray_scaling(options)
    if options.overwrite and _torchrun_may_restart():
        raise UserError(
            "torchrun may start this command again, and --overwrite would then discard the run's "
            "own checkpoints. Delete the old run or choose another --out, and leave the flag out."
        )
    if is_under_torchrun():
        from snugfit.launch.torchrun import run_on_rank

        size = int(os.environ["WORLD_SIZE"])
        if scaling and (scaling.ray_address or not scaling.least <= size <= (scaling.most or size)):
            raise UserError(
                f"torchrun has started {size} workers. Drop --workers and --ray-address."
            )
        return run_on_rank(options.device, work, job)
    if scaling is None:
        return job(LocalLauncher(options.device))
    with ExitStack() as stack:
        cluster = Cluster(scaling, stack)
        from snugfit.launch.ray_train import RayTrain

        return job(RayTrain(cluster))
