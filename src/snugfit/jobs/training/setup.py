"""A worker's steps before and after the training loop, shared by all jobs."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from snugfit.core.console import log
from snugfit.core.errors import counted, first_line
from snugfit.core.examples import Examples
from snugfit.core.files import fingerprint
from snugfit.core.places import local_file, place_of
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.communicator import Communicator
from snugfit.engine.device import Device, choose_device
from snugfit.engine.learner import Learner
from snugfit.engine.loop import Loop, Validation
from snugfit.engine.memory import needing_memory
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.schedule import Phases, Schedule
from snugfit.engine.optim.updates import OptimizerSettings, Update
from snugfit.engine.state import State
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.inference.trust_file import Trust
from snugfit.jobs.options import LoopOptions
from snugfit.jobs.report.card import write_card
from snugfit.jobs.report.findings import Findings
from snugfit.jobs.report.page import write_page
from snugfit.jobs.report.verdict import more_labels
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import CARD, REPORT, STAGE, RunFolder
from snugfit.jobs.run_log import LOG, RunLog
from snugfit.jobs.training.spec import JobSpec
from snugfit.launch.launcher import OnLog, WorkerContext
from snugfit.models.config import fits_fp16
from snugfit.models.heads.embedder import Embedder
from snugfit.models.loading import save_model
from snugfit.models.ops.cuda.graphs import use_graphs
from snugfit.models.ops.recompute import recomputing
from snugfit.tasks.task import Supervised, Task


def check_device(options: LoopOptions) -> None:
    """Fail early on a bad --device, before tokenizing, unless the workers are on a cluster."""
    if not options.ray_address:
        choose_device(options.device, "fp32", None, training=False)


def schedule(options: LoopOptions, lr: float, steps: int, warmup_steps: int) -> Schedule:
    shape = options.schedule, options.decay_power, options.decay_share
    return Schedule(lr, steps, warmup_steps, *shape)


class Stage(NamedTuple):
    """One of several models that a run trains in turn. The log counts their steps as one series."""

    name: str
    steps_before: int


@dataclass(frozen=True)
class _FolderRecorder:
    """The loop's recorder, which writes the log and the checkpoints into the run's folder."""

    folder: RunFolder
    checkpoints: Checkpoints
    log: RunLog
    on_log: OnLog
    stage: Stage | None

    def record(self, line: dict[str, Any]) -> None:
        if self.stage:
            line = line | {"step": self.stage.steps_before + line["step"], "stage": self.stage.name}
        self.log.record(line)
        self.on_log(line)

    def due(self, step: int) -> bool:
        return self.checkpoints.due(step)

    def save(self, state: State, tensors: dict[str, Tensor]) -> None:
        self.log.flush()
        self.checkpoints.save(state, tensors)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.checkpoints.restore(tensors)


@dataclass(frozen=True)
class TrainContext:
    """A worker's model on its device, with the state of the newest checkpoint.

    Attributes:
        scoring: The same device, in the precision that `evaluate` uses.
        recorder: Only rank 0 has one.
        name: Of this worker's part in this stage of this run, the same whenever it resumes.
    """

    options: LoopOptions
    comm: Communicator
    model: Any
    device: Device
    scoring: Device
    recorder: _FolderRecorder | None
    state: State
    resumed_from: int
    name: str

    @property
    def where(self) -> str:
        if self.comm.size == 1:
            return str(self.device)
        workers = counted(self.comm.size, "worker")
        return f"{workers}, each on {self.device.where.type} in {self.device.precision}"

    def fit(
        self,
        task: Task,
        batch_at: Callable[[int], Examples],
        schedules: Iterable[Schedule],
        seed: int,
        validation: Validation | None = None,
        updates: Mapping[str, Update] | None = None,
        max_seconds: float = math.inf,
    ) -> None:
        """Run the training loop to its end. `batch_at` gives this worker's rows of a step."""
        learner, phases = self.learner(task, updates or {}), Phases(tuple(schedules))
        recorder, state = self.recorder, self.state
        Loop(learner, batch_at, phases, seed, validation, recorder, state, max_seconds).run()

    def local_rows(self, batch: Examples) -> Examples:
        """Return this worker's share of a global batch."""
        return batch.take(self.comm.local_indices(batch["tokens"].lengths))

    def scorer(self, task: Supervised, tokenizer: Tokenizer) -> Scorer:
        return Scorer.local(ModelRunner.of(self.model, task, tokenizer, self.scoring, self.comm))

    def learner(self, task: Task, updates: Mapping[str, Update]) -> Learner:
        """Build the optimizer, in which a parameter that `updates` does not name gets AdamW."""
        options = self.options
        settings = OptimizerSettings(
            options.weight_decay,
            options.adam_epsilon,
            options.max_grad_norm,
            (options.adam_beta1, options.adam_beta2),
            sharded=options.shard_optimizer,
            scales_loss=self.device.precision == "fp16",
            overrides=updates,
        )
        optimizer, bucket_tokens = Optimizer(self.model.hf_model, settings, self.comm), 0
        # Recomputing a layer reads the random state, which cannot be done inside a graph.
        if self.device.where.type == "cuda" and not options.activation_checkpointing:
            bucket_tokens = use_graphs(self.model, at_any_size=options.compile)
        if bucket_tokens:
            self.device.release = self.scoring.release = self.model.backbone.graphs.release
        elif options.compile:
            log.warning("Not compiling: CUDA graphs are for packed models on a GPU.")
        return Learner(self.model, task, optimizer, self.device, bucket_tokens)

    def finish(
        self,
        tokenizer: Any,
        max_length: int,
        *,
        task: str,
        rows: int,
        eval_rows: int,
        metrics: dict[str, float],
        warnings: list[str],
        findings: Findings,
        more: Any = None,
        trust: Trust | None = None,
        **entries: Any,
    ) -> TrainResult:
        """Save the model, and then `entries` and the result, which marks the run as finished.

        `more` has the result's keys that only this job has.
        """
        result = TrainResult(
            task=task,
            steps=self.state.step,
            rows=rows,
            eval_rows=eval_rows,
            train_tokens=self.state.tokens,
            train_seconds=round(self.state.seconds, 3),
            resumed_from_step=self.resumed_from,
            workers=self.comm.size,
            metrics=metrics,
            warnings=warnings,
        )
        if more:
            result.update(more)
        if recorder := self.recorder:
            recorder.log.flush()
            with recorder.folder.model_files(**entries) as place:
                save_model(place, self.model.hf_model, tokenizer, max_length)
                if isinstance(self.model, Embedder):
                    self.model.save_modules(place, max_length)
                if trust:
                    trust.write(place)
                _describe(place, recorder.folder, entries, result, findings)
            recorder.folder.update(result=result)
            recorder.checkpoints.prune(keep=1)
        return result


def _describe(
    place: Path, folder: RunFolder, entries: dict[str, Any], result: TrainResult, findings: Findings
) -> None:
    manifest = (folder.manifest or {}) | entries
    settings = manifest["settings"] | manifest.get("decoding", {}) | manifest["versions"]
    settings |= {f"plan: {name}": value for name, value in manifest.get("plan", {}).items()}
    try:
        if curve := manifest.get("learning_curve"):
            findings = findings | {"more_labels": more_labels(curve, result["rows"])}
        if folder.has_finished and (folder.path / CARD).exists():  # the user may have edited it
            (place / CARD).write_bytes((folder.path / CARD).read_bytes())
        else:
            write_card(place / CARD, manifest, result)
        with local_file(folder.path / LOG) as path, path.open("rb") as lines:
            title = folder.out.absolute().name
            write_page(place / REPORT, title, result, settings, findings, map(json.loads, lines))
    except Exception as error:  # a failed report must not lose the model
        reason = f"{type(error).__name__}: {first_line(error)}"
        log.warning(f"The report could not be written: {reason}.")


def move_to_device(model: Any, options: LoopOptions, worker: WorkerContext) -> Device:
    """Move a model to its training device, and return that device."""
    device = _device(options, worker, training=True, fits_fp16=fits_fp16(model.hf_model.config))
    device.place(model)
    return device


def check_model(model: Any, options: LoopOptions, worker: WorkerContext) -> None:
    """Raise whatever `train_context` would raise about this model."""
    move_to_device(model, options, worker)
    with recomputing(model) if options.activation_checkpointing else nullcontext():
        pass


def _device(options: LoopOptions, worker: WorkerContext, **use: bool) -> Device:
    return choose_device(worker.device, options.precision, options.micro_batch_tokens, **use)


def _needing_memory(
    model: Any, options: LoopOptions, device: Device
) -> AbstractContextManager[None]:
    """Explain an out-of-memory error. A trained weight also has a gradient and two moments."""
    has_lora = getattr(options, "lora", None)
    size = sum(parameter.nbytes for parameter in model.parameters()) * (1 if has_lora else 4)
    ways = ["train adapters with --lora"] * (hasattr(options, "lora") and not has_lora)
    ways += ["spread it over --workers with --shard-optimizer"] * (not options.shard_optimizer)
    return needing_memory(device.where, "training", size, "".join(f", {way}" for way in ways))


@contextmanager
def train_context(
    spec: JobSpec,
    options: LoopOptions,
    worker: WorkerContext,
    model: Any,
    stage: Stage | None = None,
) -> Iterator[TrainContext]:
    """Move the model to its device, claim the run's folder and find the newest checkpoint.

    It takes a loaded model, so that a failed load never overwrites an earlier run.
    """
    device = move_to_device(model, options, worker)
    scoring = _device(options, worker, training=False)
    with ExitStack() as stack:
        stack.enter_context(_needing_memory(model, options, device))
        if options.activation_checkpointing:
            stack.enter_context(recomputing(model))
        comm, recorder, state = worker.comm, None, State()
        comm.barrier()
        if comm.is_main:
            folder = RunFolder(place_of(spec.out))
            folder.start(spec.manifest)
            every = options.checkpoint_every, options.checkpoint_minutes
            place = folder.checkpoints / f"{STAGE}{stage.name}" if stage else folder.checkpoints
            checkpoints = Checkpoints(place, *every)
            state = checkpoints.newest() or state
            logged = state.step + (stage.steps_before if stage else 0)
            run_log = RunLog(folder.path, logged, options.tensorboard, stack)
            recorder = _FolderRecorder(folder, checkpoints, run_log, worker.on_log, stage)
        state = State(**comm.broadcast_json(asdict(state)))
        name = fingerprint(spec.manifest.get("id"), stage and stage.name, comm.rank)
        yield TrainContext(options, comm, model, device, scoring, recorder, state, state.step, name)
