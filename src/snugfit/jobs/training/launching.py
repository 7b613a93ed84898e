"""From --workers and its kin to a crew, and getting a run's inputs to where that crew is."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from snugfit.core.console import log
from snugfit.core.errors import UserError, first_line
from snugfit.core.extras import require
from snugfit.core.files import FOR_WORKERS, fingerprint, published, remove, write_json, writing
from snugfit.core.places import Place, address, is_remote, upload
from snugfit.jobs.options import LoopOptions
from snugfit.jobs.results import TrainResult
from snugfit.jobs.scaling import wanted_from_ray
from snugfit.jobs.training.spec import Order, carry_out
from snugfit.launch.launcher import Crew, Json, OnLog, Solo
from snugfit.launch.ray_cluster import Cluster
from snugfit.models.hub import ModelFolder

T = TypeVar("T")
Settings = TypeVar("Settings", bound=LoopOptions)


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _torchrun_may_restart() -> bool:
    """On several machines it also does so when one comes or goes, and does not count that."""
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    return restarts > 0 or int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1


def with_crew(options: Settings, job: Callable[[Crew, Settings], T]) -> T:
    """Run `job` once, however many processes make this call."""
    if options.tensorboard:
        require("--tensorboard", "tensorboard", "tensorboard")
    wanted = wanted_from_ray(options)
    if options.overwrite and _torchrun_may_restart():
        raise UserError(
            "torchrun may start this command again, and --overwrite would then discard the run's "
            "own checkpoints. Delete the old run or choose another --out, and leave the flag out."
        )
    if is_under_torchrun():
        from snugfit.launch.torchrun import take_part

        size = int(os.environ["WORLD_SIZE"])
        if wanted and (wanted.ray_address or not wanted.least <= size <= (wanted.most or size)):
            raise UserError(
                f"torchrun has started {size} workers. Drop --workers and --ray-address."
            )
        return take_part(options.device, carry_out, lambda crew: job(crew, options))
    if wanted is None:
        return job(Solo(options.device), options)
    with ExitStack() as stack:
        cluster = Cluster(wanted, stack)
        from snugfit.launch.ray_train import RayTrain

        return job(RayTrain(cluster), options)


def require_in_view(crew: Crew, out: Place, *others: Place) -> None:
    """Refuse at the start what another machine would fail to find later."""
    if not crew.is_spread:
        return
    # Each machine may have a folder of its own by this name, so they look for something new.
    mark = out / FOR_WORKERS / f"{uuid.uuid4().hex}.json"
    write_json(mark, {})
    faults = crew.unseen([address(place) for place in (mark, *others)])
    remove(mark)
    if faults:
        shown = dict.fromkeys(fault.replace(address(mark), address(out)) for fault in faults)
        raise UserError(
            f"{'; '.join(list(shown)[:4])}.\nWith several machines, --out and a token store must "
            "be in a shared folder, or at a URL such as s3://bucket/run that each may read."
        )


class Handover:
    """Says where workers find something. For other machines, that is a copy in the run's folder."""

    def __init__(self, crew: Crew, out: Place) -> None:
        self.crew, self._copies = crew, out / FOR_WORKERS

    def model(self, folder: ModelFolder, weights: bool = True) -> list[str]:
        """Its name and its address."""
        if not self.crew.is_spread:
            return [folder.name, address(folder.path)]
        files = [folder.path / name for name in folder.needed(weights)]
        return [folder.name, self._copy(folder.path, files, folder.fingerprint(weights))]

    def cached(self, folder: Path) -> str:
        """For an entry of this machine's cache, whose name follows from its content."""
        if not self.crew.is_spread:
            return address(folder)
        return self._copy(folder, (p for p in folder.rglob("[!.]*") if p.is_file()), folder.name)

    def _copy(self, folder: Path, files: Iterable[Path], content: str) -> str:
        names = sorted(file.relative_to(folder).as_posix() for file in files)
        copy = self._copies / fingerprint(content, names)
        for name in names:
            source, target = folder / name, copy / name
            if target.exists() and target.stat().st_size == source.stat().st_size:
                continue
            if is_remote(target):
                upload(source, target)
            else:
                with published(target) as aside:
                    shutil.copyfile(source, aside)
        return address(copy)

    def run(self, order: Order, on_log: OnLog | None) -> TrainResult:
        result = self.crew.run(carry_out, asdict(order), _harmless(on_log))
        with writing(self._copies):
            remove(self._copies)
        return result


def _harmless(on_log: OnLog | None) -> OnLog:
    """A tracker that is down must not cost the run."""
    faults: set[str] = set()

    def call(line: Json) -> Any:
        try:
            return on_log and on_log(line)
        except Exception as error:
            if (fault := f"{type(error).__name__}: {first_line(error)}") not in faults:
                faults.add(fault)
                log.warning(f"on_log failed at step {line['step']:,} ({fault}). The run goes on.")

    return call
