"""The `Launcher` interface through which a job runs its workers, and its one-process form."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from snugfit.core.errors import UserError, first_line
from snugfit.core.places import place_of

if TYPE_CHECKING:
    from snugfit.engine.communicator import Communicator

Json: TypeAlias = dict[str, Any]
OnLog: TypeAlias = Callable[[Json], None]


@dataclass(frozen=True)
class Scaling:
    """The number of workers and where they run. `most` is None for as many as fit."""

    least: int
    most: int | None
    device: str = "auto"
    ray_address: str | None = None
    max_restarts: int = 3


@dataclass(frozen=True)
class WorkerContext:
    """A worker's communicator and device, and `on_log`, which reaches the calling process."""

    comm: Communicator
    device: str
    on_log: OnLog


Work: TypeAlias = Callable[[Json, WorkerContext], Any]  # only rank 0's result counts


class Launcher(Protocol):
    @property
    def is_multi_node(self) -> bool:
        """Whether a worker may be on another machine."""

    def unseen(self, addresses: Sequence[str]) -> list[str]:
        """Return a message for each of these paths or URLs that a machine cannot access."""

    def run_on_one(self, question: Callable[[], Any]) -> Any:
        """Call `question` on hardware like a worker's, and return its answer."""

    def run(self, work: Work, spec: Json, on_log: OnLog) -> Any:
        """Have every worker call `work`, and return what it gave on rank 0."""


@dataclass(frozen=True)
class LocalLauncher:
    device: str
    is_multi_node = False

    def unseen(self, addresses: Sequence[str]) -> list[str]:
        return []

    def run_on_one(self, question: Callable[[], Any]) -> Any:
        return question()

    def run(self, work: Work, spec: Json, on_log: OnLog) -> Any:
        from snugfit.engine.communicator import SINGLE_PROCESS

        return work(spec, WorkerContext(SINGLE_PROCESS, self.device, on_log))


def unseen_here(addresses: Sequence[str]) -> list[str]:
    faults = []
    for address in addresses:
        try:
            if not place_of(address).exists():
                faults.append(f"{socket.gethostname()} cannot see {address}")
        except (UserError, OSError) as error:
            faults.append(f"{socket.gethostname()}: {first_line(error)}")
    return faults


def uses_gpus(device: str, has_gpus: bool) -> bool:
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f"--device {device} cannot be shared between workers. Pass cpu, or cuda for a GPU "
            "each; CUDA_VISIBLE_DEVICES chooses which."
        )
    if device == "cuda" and not has_gpus:
        raise UserError("--device cuda, but the workers have no GPU. Leave --device out.")
    return has_gpus and device != "cpu"
