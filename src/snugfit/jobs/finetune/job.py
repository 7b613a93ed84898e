"""The fine-tuning job's three steps, for `run_job`. torch is imported only where it is needed."""

from functools import partial
from typing import cast

from snugfit.data.files.finding import Data
from snugfit.jobs.finetune.inputs import Inputs, check_inputs
from snugfit.jobs.finetune.starts import has_gpu
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.out_folder import out_folder
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.results import FinetuneResult, TrainResult
from snugfit.jobs.run_folder import RunFolder, read_run
from snugfit.jobs.training.clock import job_time
from snugfit.jobs.training.skeleton import run_job
from snugfit.jobs.training.spec import JobSpec
from snugfit.jobs.training.staging import InputStager
from snugfit.launch.launcher import Json, Launcher, OnLog, WorkerContext


def run(
    data: Data,
    eval: Data | None,
    out: PathLike,
    options: TrainOptions,
    on_log: OnLog | None,
    launcher: Launcher,
) -> FinetuneResult:
    began = job_time()

    def build(inputs: Inputs, folder: RunFolder, stager: InputStager) -> JobSpec:
        with inputs.audited():
            from snugfit.jobs.finetune.spec import make_spec

            return make_spec(inputs, options, folder, stager, began)

    check = partial(check_inputs, data, eval, options, partial(has_gpu, options, launcher))
    result = run_job(launcher, out, options, on_log, check_inputs=check, make_spec=build, work=work)
    if "model" not in result:  # which an earlier version stored
        start = (read_run(out_folder(out)) or {})["settings"]["model"]
        return cast(FinetuneResult, {**result, "model": start, "candidates": []})
    return cast(FinetuneResult, result)


def work(spec: Json, worker: WorkerContext) -> TrainResult:
    from snugfit.jobs.finetune.worker import run_worker

    return run_worker(JobSpec(**spec), worker)
