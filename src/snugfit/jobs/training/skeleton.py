"""The steps of every job that writes a run: check, claim the folder, build, launch, finish."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

from snugfit.core.console import log
from snugfit.core.errors import UserError, first_line
from snugfit.core.files import out_folder
from snugfit.jobs.options import LoopOptions
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training.spec import JobSpec
from snugfit.jobs.training.staging import InputStager, require_visible
from snugfit.launch.launcher import Json, Launcher, OnLog, Work


class HasFingerprints(Protocol):
    @property
    def fingerprints(self) -> dict[str, str | None]:
        """A hash of each input, by which a resumed run knows that it has the same ones."""


Inputs = TypeVar("Inputs", bound=HasFingerprints)


def run_job(
    launcher: Launcher,
    out: PathLike,
    options: LoopOptions,
    on_log: OnLog | None,
    *,
    check_inputs: Callable[[RunFolder], Inputs],
    make_spec: Callable[[Inputs, RunFolder, InputStager], JobSpec],
    work: Work,
) -> TrainResult:
    """Start the run in `out`, resume it, or return its result if it has finished.

    An earlier run is discarded only by the workers, once they have loaded their models.

    Args:
        check_inputs: Reads and checks the data and finds the models. It writes nothing to `out`.
        make_spec: Tokenizes, and makes every choice that the options left open.
        work: What each worker does with that spec.
    """
    if options.compile and options.activation_checkpointing:
        raise UserError("--compile does not go with --activation-checkpointing. Leave one out.")
    folder = RunFolder(out_folder(out))
    require_visible(launcher, folder.path)
    inputs = check_inputs(folder)
    with folder.locked():
        if folder.resumes(options, inputs.fingerprints) and folder.result is not None:
            return folder.result
        stager = InputStager(launcher, folder.path)
        spec = make_spec(inputs, folder, stager)
        result = launcher.run(work, asdict(spec), _catching_errors(on_log))
        stager.clean_up()
        return result


def _catching_errors(on_log: OnLog | None) -> OnLog:
    """Wrap `on_log` so that its errors only warn: a tracker that is down must not stop a run."""
    faults: set[str] = set()

    def call(line: Json) -> Any:
        try:
            return on_log and on_log(line)
        except Exception as error:
            if (fault := f"{type(error).__name__}: {first_line(error)}") not in faults:
                faults.add(fault)
                log.warning(f"on_log failed at step {line['step']:,} ({fault}). The run goes on.")

    return call
