"""The pre-training job's three steps, for `run_job`. torch is imported only where it is needed."""

from collections.abc import Collection
from typing import Any

from snugfit.core.places import StoragePath
from snugfit.data.corpus.store import MANIFEST, Corpus
from snugfit.data.files.finding import Data
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.out_folder import out_folder
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.preparation.pretrain_data import find_text
from snugfit.jobs.pretrain.defaults import with_defaults
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training.clock import job_time
from snugfit.jobs.training.skeleton import run_job
from snugfit.jobs.training.spec import JobSpec
from snugfit.jobs.training.staging import InputStager, require_visible
from snugfit.launch.launcher import Json, Launcher, OnLog, WorkerContext


def run(
    data: Data,
    eval: Data | None,
    out: PathLike,
    options: PretrainOptions,
    given: Collection[str],
    on_log: OnLog | None,
    launcher: Launcher,
) -> TrainResult:
    """Run the job. `given` names the options that the user set."""
    began = job_time()
    options = with_defaults(options, given, RunFolder(out_folder(out), options.overwrite).earlier)
    stores: list[StoragePath] = []  # the user's own, which the workers read where they are

    def check(folder: RunFolder) -> Any:
        source = find_text(data, skipping=folder.out)
        held_out = None if eval is None else find_text(eval, skipping=folder.out)
        stores.extend(each.folder for each in (source, held_out) if isinstance(each, Corpus))
        if stores:
            require_visible(launcher, folder.out, *(store / MANIFEST for store in stores))
        model = folder.starting_model(options.model, options) if options.model else None
        from snugfit.jobs.pretrain.inputs import check_inputs
        from snugfit.jobs.training.setup import check_device

        check_device(options)
        return check_inputs(source, held_out, model, options)

    def build(inputs: Any, folder: RunFolder, stager: InputStager) -> JobSpec:
        from snugfit.jobs.pretrain.spec import make_spec

        return make_spec(inputs, options, folder, stager, stores, began)

    return run_job(launcher, out, options, on_log, check_inputs=check, make_spec=build, work=work)


def work(spec: Json, worker: WorkerContext) -> TrainResult:
    from snugfit.jobs.pretrain.worker import run_worker

    return run_worker(JobSpec(**spec), worker)
