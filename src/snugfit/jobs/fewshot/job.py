"""The few-shot job's three steps, for `run_job`. torch is imported only where it is needed."""

from functools import partial

from snugfit.data.files.finding import Data
from snugfit.jobs.fewshot.inputs import Inputs, check_inputs
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training.skeleton import run_job
from snugfit.jobs.training.spec import JobSpec
from snugfit.jobs.training.staging import InputStager
from snugfit.launch.launcher import Json, Launcher, OnLog, WorkerContext


def run(
    data: Data | None,
    pool: Data | None,
    eval: Data | None,
    out: PathLike,
    options: FewshotOptions,
    on_log: OnLog | None,
    launcher: Launcher,
) -> TrainResult:
    def build(inputs: Inputs, folder: RunFolder, stager: InputStager) -> JobSpec:
        from snugfit.jobs.fewshot.spec import make_spec

        return make_spec(inputs, options, folder, stager)

    check = partial(check_inputs, data, pool, eval, options)
    return run_job(launcher, out, options, on_log, check_inputs=check, make_spec=build, work=work)


def work(spec: Json, worker: WorkerContext) -> TrainResult:
    from snugfit.jobs.fewshot.worker import run_worker

    return run_worker(JobSpec(**spec), worker)
