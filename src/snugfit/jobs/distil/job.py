"""The job's three steps, for `run_job`. torch is imported only where it is needed."""

from functools import partial
from typing import cast

from snugfit.data.files.finding import Data
from snugfit.jobs.distil.inputs import DistilInputs, check_inputs
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.results import FinetuneResult, TrainResult
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training.clock import job_time
from snugfit.jobs.training.skeleton import run_job
from snugfit.jobs.training.spec import JobSpec
from snugfit.jobs.training.staging import InputStager
from snugfit.launch.launcher import Json, Launcher, OnLog, WorkerContext


def run(
    data: Data,
    unlabeled: Data | None,
    eval: Data | None,
    out: PathLike,
    options: TrainOptions,
    on_log: OnLog | None,
    launcher: Launcher,
) -> FinetuneResult:
    began = job_time()

    def build(inputs: DistilInputs, folder: RunFolder, stager: InputStager) -> JobSpec:
        with inputs.audited():
            from snugfit.jobs.distil.spec import make_spec

            return make_spec(inputs, options, folder, stager, began)

    check = partial(check_inputs, data, unlabeled, eval, options)
    result = run_job(launcher, out, options, on_log, check_inputs=check, make_spec=build, work=work)
    return cast(FinetuneResult, result)


def work(spec: Json, worker: WorkerContext) -> TrainResult:
    from snugfit.jobs.distil.worker import run_worker

    return run_worker(JobSpec(**spec), worker)
