"""Starting Ray on this machine or joining a cluster, and how many workers that has room for."""

import logging
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

from snugfit.core.console import log
from snugfit.core.errors import Interrupted, UserError, counted, first_line
from snugfit.core.pool import cores
from snugfit.core.signals import deferred_signals
from snugfit.launch.launcher import Wanted, threads_asked, unseen_here, uses_gpus

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OBJECT_STORE_BYTES = 1 << 29  # Ray would take 30% of the memory, and little passes through it
_WORKERS_FOR_A_CORE = 2
# No node is pre-empted here, and workers are to have the command's own priority.
_LOCAL_SETTINGS = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_worker_niceness": "0"}


@dataclass(frozen=True)
class Shape:
    """How many workers fit now, and what each has. On this machine, cores may be shared."""

    workers: int
    cpus: int  # that Ray reserves
    threads: int
    gpus: int


class Cluster:
    """One that exists is joined at once. A local one starts only when `start` is first called."""

    def __init__(self, wanted: Wanted, stack: ExitStack) -> None:
        if find_spec("ray") is None:
            raise UserError(
                'Several workers need Ray, from the "ray" extra: pip install "ray[train]". '
                "Or run the command under torchrun, without --workers."
            )
        import ray

        self.wanted, self._stack = wanted, stack
        self.is_foreign = bool(wanted.ray_address) or ray.is_initialized()
        if wanted.ray_address and not ray.is_initialized():
            stack.enter_context(_joined(wanted.ray_address))
        self.shape = _shape_of_cluster(wanted) if self.is_foreign else _shape_here(wanted)

    def start(self) -> None:
        import ray

        if not ray.is_initialized():
            log.info(f"Starting Ray on this machine, for {counted(self.shape.workers, 'worker')}")
            self._stack.enter_context(_started(self.shape))

    def measure_again(self) -> None:
        """Nodes may have come or gone."""
        if self.is_foreign:
            self.shape = _shape_of_cluster(self.wanted)

    def unseen(self, addresses: Sequence[str]) -> list[str]:
        import ray

        look = ray.remote(num_cpus=0, max_calls=1)(unseen_here)
        tasks = {
            node["NodeManagerHostname"] + f" ({node['NodeManagerAddress']})": look.options(
                **on_node(node["NodeID"])
            ).remote(addresses)
            for node in _nodes()
            if node["Resources"].get("GPU" if self.shape.gpus else "CPU")
        }
        faults = []
        for node, task in tasks.items():
            try:
                faults += ray.get(task)
            except ray.exceptions.RayError as error:
                raise UserError(
                    f"{node} cannot run snugfit: {str(error).strip().splitlines()[-1]}\n"
                    "Install the same version of it on every node."
                ) from error
        return faults


def on_node(node_id: str) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": node_id}}


@contextmanager
def on_loopback() -> Iterator[None]:
    """A Ray that is started in here listens on loopback alone, and contacts nothing.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
    asks the cloud providers' metadata addresses where it is. No setting turns that off.
    """
    from ray._private import node, ray_constants

    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextmanager
def _started(shape: Shape) -> Iterator[None]:
    from ray._private import node

    room = {"num_cpus": shape.workers * shape.cpus, "object_store_memory": _OBJECT_STORE_BYTES}
    with (
        on_loopback(),
        mock.patch.dict(os.environ, _LOCAL_SETTINGS),
        mock.patch.object(node.Node, "start_log_monitor"),  # whose polling slows the workers
        _own_process_group() if os.name == "posix" else nullcontext(),
        _connected("local", include_dashboard=False, **room),
    ):
        yield


@contextmanager
def _own_process_group() -> Iterator[None]:
    """For Ray's processes, so that a signal to our group lets the workers save first.

    Its leader kills it when we close its input or die. Ray's agents would stay for a minute.
    """
    from ray._private import services

    watch = ["sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, process_group=0) as leader:
        joining = partial(services.ConsolePopen, process_group=leader.pid)
        with mock.patch.object(services, "ConsolePopen", joining):
            yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    advice = "Give the HOST:PORT that `ray start --head` printed, or auto, on one of its nodes."
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not port.isdecimal()):
        raise UserError(f"--ray-address {address} is not one that Ray Train can use. {advice}")
    with ExitStack() as stack:
        try:
            if address != "auto":  # Ray would keep trying for minutes
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            stack.enter_context(_connected(address))
        except (OSError, OverflowError, RuntimeError, ValueError) as error:
            raise UserError(
                f"Cannot join Ray at {address}: {first_line(error)}.\n{advice}"
            ) from error
        yield


@contextmanager
def _connected(address: str, **settings: Any) -> Iterator[None]:
    import ray

    # Even when told to be quiet, Ray reports a lost worker on stdout, where our results go.
    with mock.patch("ray._private.worker.print_to_stdstream"):
        try:
            # Half started, Ray cannot be shut down. This also undoes its own SIGTERM handler.
            with deferred_signals() as signals:
                ray.init(address, **_QUIET, **settings)
            if signals:
                raise Interrupted(signals[0])
            yield
        finally:
            ray.shutdown()


def _shape_here(wanted: Wanted) -> Shape:
    from torch.cuda import device_count

    from snugfit.engine.gpus import has_usable

    gpus = uses_gpus(wanted.device, has_usable(wanted.device))
    places, kind = (device_count(), "GPU") if gpus else (cores(), "core")
    if wanted.least > places * (1 if gpus else _WORKERS_FOR_A_CORE):
        raise _too_many(wanted, f"this machine has {counted(places, kind)}", "--ray-address")
    if wanted.least > places:
        log.warning(
            f"{wanted.least} workers on {counted(places, kind)} gain nothing over {places}."
        )
    workers = max(min(wanted.most or places, places), wanted.least)
    return Shape(workers, 1, threads_asked() or max(cores() // workers, 1), int(gpus))


def _shape_of_cluster(wanted: Wanted) -> Shape:
    import ray

    nodes = [node["Resources"] for node in _nodes()]
    gpus = uses_gpus(wanted.device, any("GPU" in node for node in nodes))

    def places(cpus: int) -> int:
        each = [(node.get("CPU", 0) // cpus, node.get("GPU", 0)) for node in nodes]
        return int(sum(min(pair) if gpus else pair[0] for pair in each))

    kind = "GPU" if gpus else "CPU"
    if wanted.least > places(1):
        has = f"the cluster has {counted(places(1), kind)} on {counted(len(nodes), 'node')}"
        raise _too_many(wanted, has, "more nodes")
    free, workers = ray.available_resources(), min(wanted.most or places(1), places(1))
    if workers > (unused := free.get(kind, 0)):
        log.warning(f"{unused:g} of the {workers} {kind}s are free, so this may wait for others.")
    cpus = 1
    while places(cpus + 1) >= workers and (cpus + 1) * workers <= free.get("CPU", 0):
        cpus += 1
    return Shape(workers, cpus, cpus, int(gpus))


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _too_many(wanted: Wanted, has: str, more: str) -> UserError:
    return UserError(
        f"--workers asks for {wanted.least}, but {has}.\n"
        f"Ask for fewer, or for a range such as 1:{wanted.most}; or use {more}."
    )
