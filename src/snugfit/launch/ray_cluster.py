"""A Ray cluster, started on this machine or joined, and the number of workers that it can hold."""

import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import Interrupted, UserError, counted, first_line
from snugfit.core.pool import cores, omp_threads
from snugfit.core.signals import deferred_signals
from snugfit.launch import ray_compat
from snugfit.launch.launcher import Scaling, unseen_here, uses_gpus

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OBJECT_STORE_BYTES = 1 << 29  # Ray would take 30% of the memory, and little passes through it
_WORKERS_FOR_A_CORE = 2


@dataclass(frozen=True)
class Resources:
    """The number of workers that fit now, and each one's resources. Local ones may share cores."""

    workers: int
    cpus: int  # that Ray reserves
    threads: int
    gpus: int


class Cluster:
    """A Ray cluster. An existing one is joined at once; a local one starts at the first `start`."""

    def __init__(self, scaling: Scaling, stack: ExitStack) -> None:
        if find_spec("ray") is None:
            raise UserError(
                'Several workers need Ray, from the "ray" extra: pip install "ray[train]". '
                "Or run the command under torchrun, without --workers."
            )
        import ray

        self.scaling, self._stack = scaling, stack
        self.is_external = bool(scaling.ray_address) or ray.is_initialized()
        if scaling.ray_address and not ray.is_initialized():
            _join(scaling.ray_address, stack)
        measure = _resources_of_cluster if self.is_external else _resources_here
        self.resources = measure(scaling)

    def start(self) -> None:
        import ray

        if not ray.is_initialized():
            workers, cpus = self.resources.workers, self.resources.cpus
            log.info(f"Starting Ray on this machine, for {counted(workers, 'worker')}")
            limits = {"num_cpus": workers * cpus, "object_store_memory": _OBJECT_STORE_BYTES}
            self._stack.enter_context(ray_compat.on_loopback())
            self._stack.enter_context(ray_compat.isolated())
            self._stack.enter_context(_connected("local", include_dashboard=False, **limits))

    def measure_again(self) -> None:
        """Recount an external cluster's resources, since nodes may have come or gone."""
        if self.is_external:
            self.resources = _resources_of_cluster(self.scaling)

    def unseen(self, addresses: Sequence[str]) -> list[str]:
        """Return a message for each of these paths or URLs that a node cannot access."""
        import ray

        look = ray.remote(num_cpus=0, max_calls=1)(unseen_here)
        tasks = {}
        for node in _nodes():
            if node["Resources"].get("GPU" if self.resources.gpus else "CPU"):
                name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
                tasks[name] = look.options(**on_node(node["NodeID"])).remote(addresses)
        faults = []
        for name, task in tasks.items():
            try:
                faults += ray.get(task)
            except ray.exceptions.RayError as error:
                raise UserError(
                    f"{name} cannot run snugfit: {str(error).strip().splitlines()[-1]}\n"
                    "Install the same version of it on every node."
                ) from error
        return faults


def on_node(node_id: str) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": node_id}}


def _join(address: str, stack: ExitStack) -> None:
    advice = "Give the HOST:PORT that `ray start --head` printed, or auto, on one of its nodes."
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not port.isdecimal()):
        raise UserError(f"--ray-address {address} is not one that Ray Train can use. {advice}")
    try:
        if address != "auto":  # Ray would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        stack.enter_context(_connected(address))
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise UserError(f"Cannot join Ray at {address}: {first_line(error)}.\n{advice}") from error


@contextmanager
def _connected(address: str, **settings: Any) -> Iterator[None]:
    import ray

    with ray_compat.off_stdout():
        try:
            # Half started, Ray cannot be shut down. This also undoes its own SIGTERM handler.
            with deferred_signals() as signals:
                ray.init(address, **_QUIET, **settings)
            if signals:
                raise Interrupted(signals[0])
            yield
        finally:
            ray.shutdown()


def _resources_here(scaling: Scaling) -> Resources:
    from torch.cuda import device_count

    from snugfit.engine.gpus import has_usable

    gpus = uses_gpus(scaling.device, has_usable(scaling.device))
    capacity, kind = (device_count(), "GPU") if gpus else (cores(), "core")
    available = counted(capacity, kind)
    if scaling.least > capacity * (1 if gpus else _WORKERS_FOR_A_CORE):
        raise _too_many(scaling, f"this machine has {available}", "--ray-address")
    if scaling.least > capacity:
        log.warning(f"{scaling.least} workers on {available} gain nothing over {capacity}.")
    workers = max(min(scaling.most or capacity, capacity), scaling.least)
    return Resources(workers, 1, omp_threads() or max(cores() // workers, 1), int(gpus))


def _resources_of_cluster(scaling: Scaling) -> Resources:
    import ray

    nodes = [node["Resources"] for node in _nodes()]
    gpus = uses_gpus(scaling.device, any("GPU" in node for node in nodes))

    def capacity(cpus: int) -> int:
        each = [(node.get("CPU", 0) // cpus, node.get("GPU", 0)) for node in nodes]
        return int(sum(min(pair) if gpus else pair[0] for pair in each))

    kind = "GPU" if gpus else "CPU"
    if scaling.least > capacity(1):
        has = f"the cluster has {counted(capacity(1), kind)} on {counted(len(nodes), 'node')}"
        raise _too_many(scaling, has, "more nodes")
    free, workers = ray.available_resources(), min(scaling.most or capacity(1), capacity(1))
    if workers > (unused := free.get(kind, 0)):
        log.warning(f"{unused:g} of the {workers} {kind}s are free, so this may wait for others.")
    cpus = 1
    while capacity(cpus + 1) >= workers and (cpus + 1) * workers <= free.get("CPU", 0):
        cpus += 1
    return Resources(workers, cpus, cpus, int(gpus))


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _too_many(scaling: Scaling, has: str, more: str) -> UserError:
    return UserError(
        f"--workers asks for {scaling.least}, but {has}.\n"
        f"Ask for fewer, or for a range such as 1:{scaling.most}; or use {more}."
    )
