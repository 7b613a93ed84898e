"""A pool of Ray actors like `core.pool`, for items whose results are read back in order."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

from snugfit.core.errors import UserError, first_line
from snugfit.core.pool import Submit
from snugfit.core.tuning import tune_process
from snugfit.launch.launcher import Scaling
from snugfit.launch.ray_cluster import Cluster

Make = Callable[[], Callable[[Any], Any]]

_THREAD_LIMITS = "OMP_NUM_THREADS", "RAYON_NUM_THREADS"  # read by torch and by tokenizers


class _Server:
    def __init__(self, make: Make, threads: int) -> None:
        tune_process()
        self._make, self._threads = make, threads
        self._work: Callable[[Any], Any] | None = None

    def call(self, item: Any) -> Any:
        if self._work is None:  # only now, so that an error here comes back as the item's
            os.environ.update(dict.fromkeys(_THREAD_LIMITS, str(self._threads)))
            self._work = self._make()
        return self._work(item)


@contextmanager
def ray_pool(
    scaling: Scaling, make: Make, one_core_each: bool = False
) -> Iterator[tuple[Submit, int]]:
    """Yield `submit(item)` and the number of workers. A lost worker's items are retried."""
    with ExitStack() as stack:
        cluster = Cluster(scaling, stack)
        cluster.start()
        import ray

        resources, retries = cluster.resources, scaling.max_restarts
        kind: Any = ray.remote(
            num_cpus=1 if one_core_each else resources.cpus,
            num_gpus=resources.gpus,
            max_restarts=retries,
            max_task_retries=retries,
        )(_Server)
        threads = 1 if one_core_each else resources.threads
        servers = [kind.remote(make, threads) for _ in range(resources.workers)]
        for server in servers:
            stack.callback(ray.kill, server)
        turns = cycle(servers)

        def submit(item: Any) -> Future[Any]:
            return next(turns).call.remote(item).future()

        try:
            yield submit, resources.workers
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise UserError(
                f"A worker was lost for good: {first_line(error)}.\nCheck that every node has "
                "snugfit and enough memory, and run the same command again."
            ) from error
