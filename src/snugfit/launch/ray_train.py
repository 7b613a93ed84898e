"""The driver's side of Ray Train: it starts, listens to, stops and restarts the workers.

Ray's own retries cannot tell a dead worker, which is worth a restart, from an error, which is
not. So each attempt is a Ray Train run without any, and restarts are counted here.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from snugfit.core.console import log
from snugfit.core.errors import Interrupted, UserError, counted, first_line
from snugfit.core.signals import deferred_signals
from snugfit.launch.launcher import Json, OnLog, Work
from snugfit.launch.mailbox import Mailbox
from snugfit.launch.ray_cluster import Cluster, on_node
from snugfit.launch.ray_worker import serve

_POLL_SECONDS = 0.25
_WINDING_UP_SECONDS = 5


class _SharedGpus(Backend):
    """A backend that lets a machine's workers see each other's GPUs, as NCCL needs."""

    share_cuda_visible_devices = True


class _NoProcessGroup(BackendConfig):
    """A config that leaves the process group to the workers: Ray's listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class LeanTrainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Return Ray's default callbacks, without two that we do not use.

        One feeds Ray Data. The other needs the dashboard, and without that holds up the end of
        every run by 12 seconds.
        """
        unused = "DatasetsCallback", "PlacementGroupCleanerCallback"
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in unused]


@dataclass(frozen=True)
class RayTrain:
    cluster: Cluster

    @property
    def is_multi_node(self) -> bool:
        return self.cluster.is_external

    def unseen(self, addresses: Sequence[str]) -> list[str]:
        return self.cluster.unseen(addresses)

    def run_on_one(self, question: Callable[[], Any]) -> Any:
        if not self.is_multi_node:
            return question()
        resources = self.cluster.resources
        remote = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus, max_calls=1)
        try:
            return ray.get(remote(lambda: question()).remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def run(self, work: Work, spec: Json, on_log: OnLog) -> Any:
        self.cluster.start()
        allowed, restarts = self.cluster.scaling.max_restarts, 0
        while True:
            outcome = self._attempt(work, spec, on_log)
            cause = f" The cause: {outcome['lost']}." if "lost" in outcome else ""
            match outcome:
                case {"refused": message}:
                    raise UserError(message)
                case {"failed": traceback}:
                    raise RuntimeError(traceback)
                case {"stopped": signal}:
                    raise Interrupted(signal)
                case {"result": result}:
                    return result
                case {"unplaced": _}:
                    log.warning("Ray has not yet found room for the workers. Trying again.")
                case _ if restarts < allowed:
                    restarts += 1
                    log.warning(
                        f"A worker was lost. Restarting them all ({restarts} of {allowed}).{cause}"
                    )
                case _:
                    raise UserError(
                        f"A worker was lost after {counted(allowed, 'restart')}.{cause}\nThe "
                        "checkpoints are kept. Run the same command again, with more "
                        "--max-restarts or, if memory ran out, a lower --micro-batch-tokens."
                    )
            self.cluster.measure_again()

    def _attempt(self, work: Work, spec: Json, on_log: OnLog) -> Json:
        """Run the workers once, and return the outcome they report, or why one was lost."""
        here = on_node(ray.get_runtime_context().get_node_id())
        mailbox: Any = ray.remote(num_cpus=0, **here)(Mailbox).remote()
        serving = partial(serve, work, spec, mailbox, self.cluster.resources.threads)
        # We keep our own checkpoints, so only Ray's controller, which runs here, uses its folder.
        with TemporaryDirectory(prefix="snugfit-") as folder, deferred_signals() as signals:
            fit = _in_background(self._trainer(serving, folder))
            try:
                return _relay(mailbox, fit, signals, on_log)
            finally:
                ray.kill(mailbox)

    def _trainer(self, serve: Any, folder: str) -> DataParallelTrainer:
        scaling, resources = self.cluster.scaling, self.cluster.resources
        grows = self.is_multi_node and scaling.most is not None and scaling.least < scaling.most
        workers: Any = (scaling.least, scaling.most) if grows else resources.workers
        per_worker: Any = {"CPU": resources.cpus} | ({"GPU": 1} if resources.gpus else {})
        return LeanTrainer(
            lambda: serve(),
            backend_config=_NoProcessGroup(),
            scaling_config=ScalingConfig(
                num_workers=workers, use_gpu=bool(resources.gpus), resources_per_worker=per_worker
            ),
            run_config=RunConfig(
                name="snugfit",
                storage_path=folder,
                # Or it would wait for good, and in silence, for nodes that have gone.
                failure_config=FailureConfig(controller_failure_limit=0),  # type: ignore[call-arg]
            ),
        )


def _relay(mailbox: Any, fit: Future[Any], signals: list[int], on_log: OnLog) -> Json:
    """Relay the workers' messages to us, and our signals to them, until `fit` has ended."""
    outcome: Json = {}
    message, has_begun, has_signalled = mailbox.next_message.remote(), False, False
    while has_begun or not signals:
        if signals and not has_signalled:
            log.info("Asking the workers to save and stop. Ctrl-C stops them at once.")
            mailbox.signal.remote(signals[0])
            has_signalled = True
        if fit.done():
            mailbox.post.remote("over")  # which comes after all that they have posted
        elif not ray.wait([message], timeout=_POLL_SECONDS)[0]:
            continue
        (kind, content), message = ray.get(message), mailbox.next_message.remote()
        if kind == "over":
            break
        if kind == "begun":
            has_begun = True
        elif kind == "say":
            log.log(*content)
        elif kind == "log":
            on_log(content)
        else:
            outcome.setdefault(kind, content)
            if signals:  # which may have reached Ray too, and left it unable to wind up
                wait([fit], _WINDING_UP_SECONDS)
                break
    if signals:
        if not outcome:
            log.info("Stopped, with nothing new saved.")
        return outcome | {"stopped": signals[0]}
    return outcome or _ray_outcome(fit)


def _ray_outcome(fit: Future[Any]) -> Json:
    error = fit.exception()
    cause = type(getattr(error, "controller_failure", None)).__name__
    if cause in ("WorkerGroupStartupTimeoutError", "InsufficientClusterResourcesError"):
        return {"unplaced": None}
    if not isinstance(error, WorkerGroupError) and cause != "WorkerGroupStartupFailedError":
        fit.result()
    if error is None:
        return {}
    failures = getattr(error, "worker_failures", {}).values()
    return {"lost": "; ".join(dict.fromkeys(map(_cause, failures or [error])))}


def _cause(error: BaseException) -> str:
    """Return the first line of the error that Ray has wrapped."""
    for name in ("controller_failure", "health_check_failure"):
        if inner := getattr(error, name, None):
            return _cause(inner)
    return first_line(error)


def _in_background(trainer: DataParallelTrainer) -> Future[Any]:
    """Run `trainer.fit` in a daemon thread, so that a hung one cannot keep the process alive."""
    fitted: Future[Any] = Future()

    def fit() -> None:
        try:
            fitted.set_result(trainer.fit())
        except BaseException as error:
            fitted.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return fitted
