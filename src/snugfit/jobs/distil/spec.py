"""A student's set-up before any worker starts."""

from functools import partial

from snugfit.core.console import log
from snugfit.core.places import address
from snugfit.jobs.distil.inputs import DistilInputs
from snugfit.jobs.distil.rows import affordable_rows, student_rows
from snugfit.jobs.distil.worker import DistilPayload
from snugfit.jobs.finetune.preparing import prepare
from snugfit.jobs.finetune.spec import manifest_of, payload_of
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training import setup
from snugfit.jobs.training.costs import training_speed
from snugfit.jobs.training.spec import JobSpec, to_json
from snugfit.jobs.training.staging import InputStager
from snugfit.models.hub import download_seconds
from snugfit.tasks.registry import STUDENTS


def make_spec(
    inputs: DistilInputs,
    options: TrainOptions,
    folder: RunFolder,
    stager: InputStager,
    began: float,
) -> JobSpec:
    """Build the workers' spec. `began` is when the job did, by `job_time`."""
    setup.check_device(options)
    earlier, teacher = folder.earlier, inputs.teacher
    wanted = earlier["pool_rows"] if earlier else sum(pool.count for pool in inputs.pools)
    if options.budget and not earlier:
        speed = stager.launcher.run_on_one(partial(training_speed, options))
        wanted = affordable_rows(inputs, options, speed)
    rows = student_rows(inputs, options, wanted)
    log.info(f"Loss: {(loss := STUDENTS[inputs.task].loss_name)}")
    start = prepare(inputs, options, earlier and earlier["settings"], rows)
    payload = DistilPayload(
        student=to_json(payload_of([start], stager, None, loss)),
        teacher=stager.model(teacher.folder),
        rows=stager.cached(rows.rows.folder),
        unlabelled=rows.unlabelled,
        count=len(rows),
        compared=stager.cached(rows.compared.folder),
        started=began + download_seconds(),
    )
    manifest = earlier or manifest_of([start], options)
    if not earlier:
        manifest |= {"pool_rows": wanted, "teacher_revision": teacher.folder.revision}
        manifest["spellings"] = teacher.spellings | manifest["spellings"]
    return JobSpec(address(folder.path), to_json(options), manifest, to_json(payload))
