"""The launcher for workers that torchrun has started, each running the same command.

Rank 0 runs the job, and so checks, downloads and tokenizes once. The others wait for its specs,
with no time limit that this could reach.
"""

import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from snugfit.core.console import log
from snugfit.core.errors import Interrupted, LostWorker, UserError, first_line
from snugfit.core.pool import cores, omp_threads
from snugfit.engine.communicator import Communicator
from snugfit.engine.gpus import has_usable
from snugfit.launch.launcher import Json, OnLog, Work, WorkerContext, unseen_here, uses_gpus
from snugfit.launch.network import GLOO_INTERFACE, address_towards, interface_of

_ENDLESS = timedelta(days=21)


@dataclass
class Torchrun:
    """Rank 0's `Launcher`, which directs the other ranks through the `control` group."""

    control: Communicator
    comm: Communicator
    device: str
    is_multi_node: bool
    others_wait: bool = True  # whether the other ranks await a message; not after a failed `run`

    def unseen(self, addresses: Sequence[str]) -> list[str]:
        self.control.broadcast_json({"look": list(addresses)})
        return [fault for faults in self.control.all_gather_json([]) for fault in faults]

    def run_on_one(self, question: Callable[[], Any]) -> Any:
        return question()

    def run(self, work: Work, spec: Json, on_log: OnLog) -> Any:
        self.control.broadcast_json({"spec": spec})
        self.others_wait = False
        result = work(spec, WorkerContext(self.comm, self.device, on_log))
        self.others_wait = True
        return result


def run_on_rank(device: str, work: Work, job: Callable[[Torchrun], Any]) -> Any:
    """Run `job` on rank 0, and `work` on its request elsewhere. Every rank returns its result."""
    local_size, local_rank = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    gpus = torch.cuda.device_count()
    on_gpu = uses_gpus(device, has_usable(device, min(local_rank, max(gpus - 1, 0))))
    if on_gpu and local_size > gpus:
        raise UserError(
            f"torchrun started {local_size} workers on a machine with {gpus} GPUs. Pass it "
            "--nproc-per-node gpu."
        )
    # torchrun sets 1 unless told otherwise, which would leave most cores idle.
    if omp_threads() in (None, 1):
        torch.set_num_threads(max(cores() // local_size, 1))
    if not dist.is_initialized():
        _join(is_multi_node=local_size < int(os.environ["WORLD_SIZE"]))
    control = Communicator.form("cpu", _ENDLESS)
    if 0 < (with_gpu := control.all_reduce_sum([on_gpu])[0]) < control.size:
        raise UserError(
            f"Only {with_gpu:g} of the {control.size} workers can use a GPU. Leave the others' "
            "machines out, or pass --device cpu."
        )
    device = f"cuda:{local_rank}" if on_gpu else "cpu"
    comm = Communicator.form(device)
    if comm.is_main:
        result = _lead(Torchrun(control, comm, device, is_multi_node=local_size < comm.size), job)
    else:
        result = _serve_rank_zero(control, WorkerContext(comm, device, lambda _: None), work)
    # Not after an error, when closing could wait for a worker that never comes.
    comm.close()
    control.close()
    return result


def _join(is_multi_node: bool) -> None:
    """Form the process group, under store keys that are unique to this attempt.

    torchrun's store outlives a restart, with the addresses of dead workers in it, and machines may
    disagree on the number of restarts. So each worker asks rank 0 for the prefix with a new nonce.
    """
    store, rank, size = next(rendezvous("env://"))
    nonce = uuid.uuid4().hex
    if rank == 0:
        while store.add(f"heard/{nonce}", 0) < size - 1:
            for asked in store.multi_get([f"asks/{other}" for other in range(1, size)]):
                store.set(f"answer/{asked.decode()}", nonce)
            time.sleep(0.05)
    else:
        store.set(f"asks/{rank}", nonce)
        nonce = store.get(f"answer/{nonce}").decode()
        store.add(f"heard/{nonce}", 1)
    own = dist.PrefixStore(nonce, store)  # type: ignore[attr-defined]
    if is_multi_node:
        _choose_interface(own, rank, size)
    try:
        dist.init_process_group("gloo", store=own, rank=rank, world_size=size)
    except RuntimeError as error:
        raise LostWorker(
            f"The workers cannot connect: {first_line(error)}.\nOn each machine, set "
            f"{GLOO_INTERFACE} to a network interface that the others reach. Here it is "
            f"{os.environ.get(GLOO_INTERFACE, 'not set')}."
        ) from error


def _choose_interface(store: Any, rank: int, size: int) -> None:
    """Have gloo listen on the interface that leads to MASTER_ADDR.

    Left alone it takes the address of the host's name, which Debian maps to loopback. On the
    master that may be true of MASTER_ADDR too, so there we go by what the others call it.
    """
    port = int(os.environ["MASTER_PORT"])
    master = str(socket.getaddrinfo(os.environ["MASTER_ADDR"], port)[0][4][0])
    store.set(f"master/{rank}", master)
    known = [x.decode() for x in store.multi_get([f"master/{other}" for other in range(size)])]
    target = next((x for x in [master, *known] if not ip_address(x).is_loopback), master)
    if interface := interface_of(address_towards(target)):
        os.environ.setdefault(GLOO_INTERFACE, interface)


def _lead(launcher: Torchrun, job: Callable[[Torchrun], Any]) -> Any:
    """Run the job, and tell the other ranks how it ended."""
    try:
        result = job(launcher)
    except UserError as error:
        if launcher.others_wait:
            launcher.control.broadcast_json({"refused": str(error)})
        raise
    except Interrupted as stop:
        if launcher.others_wait:
            launcher.control.broadcast_json({"stopped": stop.signal})
        raise
    launcher.control.broadcast_json({"result": result})
    return result


def _serve_rank_zero(control: Communicator, worker: WorkerContext, work: Work) -> Any:
    log.setLevel(logging.ERROR)  # rank 0 says it all once
    while True:
        match control.broadcast_json(None):
            case {"look": addresses}:
                control.all_gather_json(unseen_here(addresses))
            case {"spec": spec}:
                work(spec, worker)
            case {"refused": message}:
                raise UserError(message)
            case {"stopped": signal}:
                raise Interrupted(signal)
            case {"result": result}:
                return result
