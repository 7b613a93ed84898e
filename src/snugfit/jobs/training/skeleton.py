"""The steps of every job that writes a run: check, claim the folder, build, launch, finish."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

from snugfit.core.console import log, noting_warnings
from snugfit.core.errors import UserError, first_line, listed
from snugfit.jobs.options import LoopOptions
from snugfit.jobs.out_folder import NEXT, out_folder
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

    With --overwrite, a finished run stays until its successor has finished. An unfinished one is
    discarded by the workers, once they have loaded their models.

    Args:
        check_inputs: Reads and checks the data and finds the models. It writes nothing to `out`.
        make_spec: Tokenizes, and makes every choice that the options left open.
        work: What each worker does with that spec.
    """
    if options.compile and options.activation_checkpointing:
        raise UserError("--compile does not go with --activation-checkpointing. Leave one out.")
    path = out_folder(out)
    with noting_warnings() as warnings:
        current = RunFolder(path, options.overwrite)
        require_visible(launcher, path)
        folder, inputs = _choose_folder(current, options, check_inputs)
        with folder.locked():
            if folder.earlier:
                folder.check_same(options, inputs.fingerprints)
            if folder.earlier and folder.result is not None:
                log.info(f"The run in {path} has already finished.")
                result = folder.result
            else:
                if folder.earlier and folder.has_finished:
                    gone = listed(folder.missing_files)
                    log.warning(f"The run in {path} has lost {gone}, so its model is made again.")
                stager = InputStager(launcher, path)
                spec = make_spec(inputs, folder, stager)
                result = launcher.run(work, asdict(spec), _catching_errors(on_log))
                stager.clean_up()
                own = tuple(result["warnings"])  # which were logged with advice after them
                result["warnings"] += [text for text in warnings if not text.startswith(own)]
                RunFolder(folder.path).update(result=result)
            if folder is not current:
                RunFolder(path).promote_successor()
            if not options.report:
                RunFolder(path).remove_quotes()
    return result


def _choose_folder(
    current: RunFolder, options: LoopOptions, check_inputs: Callable[[RunFolder], Inputs]
) -> tuple[RunFolder, Inputs]:
    """Return where to train, with the checked inputs. A successor that was stopped carries on."""
    if not current.has_finished:
        return current, check_inputs(current)
    successor = RunFolder(current.path / NEXT)
    if successor.earlier:
        inputs = check_inputs(successor)
        if not successor.changes(options, inputs.fingerprints):
            return successor, inputs
    folder = RunFolder(successor.path, overwrite=True) if options.overwrite else current
    return folder, check_inputs(folder)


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
