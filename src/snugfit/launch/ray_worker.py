"""A Ray Train worker: it joins the process group, does the work, and reports the outcome."""

import logging
import os
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any

import ray
import ray.train

from snugfit.core.console import log
from snugfit.core.errors import Interrupted, LostWorker, UserError
from snugfit.core.tuning import tune_process
from snugfit.launch.launcher import Json, Work, WorkerContext
from snugfit.launch.network import GLOO_INTERFACE, interface_of


def serve(work: Work, spec: Json, mailbox: Any, threads: int) -> None:
    def post(kind: str, content: Any = None) -> None:
        ray.get(mailbox.post.remote(kind, content))

    rank = ray.train.get_context().get_world_rank()
    log.handlers = [_Forward(post) if rank == 0 else logging.NullHandler()]
    try:
        tune_process()
        worker = _worker_context(threads, lambda line: post("log", line))
        if rank == 0:
            post("begun")
            signals = worker.comm.signals
            threading.Thread(target=_listen, args=(mailbox, signals), daemon=True).start()
        result = work(spec, worker)
        if rank == 0:
            post("result", result)
    except Interrupted as stop:
        post("stopped", stop.signal)
    except LostWorker:
        raise
    except UserError as error:
        post("refused", str(error))
        raise
    except Exception:
        post("failed", f"Worker {rank} on {socket.gethostname()} failed.\n{traceback.format_exc()}")
        raise


class _Forward(logging.Handler):
    def __init__(self, post: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._post = post

    def emit(self, record: logging.LogRecord) -> None:
        self._post("say", (record.levelno, record.getMessage()))


def _listen(mailbox: Any, signals: list[int]) -> None:
    try:
        signals.append(ray.get(mailbox.wait_for_signal.remote()))
        ray.get(mailbox.wait_forever.remote())
    except ray.exceptions.RayError:
        os._exit(1)  # the caller has gone, and with it the lock on the run's folder


def _worker_context(threads: int, on_log: Callable[[Json], None]) -> WorkerContext:
    import torch

    from snugfit.engine.communicator import Communicator

    torch.set_num_threads(threads)
    _join()
    device = "cpu"
    if gpus := ray.get_gpu_ids():
        device = f"cuda:{os.environ['CUDA_VISIBLE_DEVICES'].split(',').index(str(gpus[0]))}"
    return WorkerContext(Communicator.form(device), device, on_log)


def _join() -> None:
    """Form the process group on the addresses that Ray itself uses, which may be loopback."""
    import torch.distributed as dist
    from ray.train.collective import broadcast_from_rank_zero

    from snugfit.engine.communicator import TIMEOUT

    context, host = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, size = context.get_world_rank(), context.get_world_size()
    if interface := interface_of(host):
        os.environ.setdefault(GLOO_INTERFACE, interface)
        if host == "127.0.0.1":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    where, listening = None, None
    if rank == 0:
        server = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
        where, listening = server.getsockname()[:2], server.detach()
    host, port = broadcast_from_rank_zero(where)
    has_libuv = os.name != "nt"  # torch is built without it there
    try:
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host, port, size, rank == 0, TIMEOUT, master_listen_fd=listening, use_libuv=has_libuv
        )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    except dist.DistError as error:
        raise LostWorker(str(error)) from error
