"""What every job that runs the loop does before and after it."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.device import Device, choose_device
from snugfit.engine.schedule import Schedule
from snugfit.engine.state import State
from snugfit.engine.updates import OptimizerSettings
from snugfit.jobs.options import LoopOptions
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder
from snugfit.models.loading import save_model

_LIBRARIES = ("snugfit", "torch", "transformers", "tokenizers")


def versions() -> dict[str, str]:
    return {library: version(library) for library in _LIBRARIES}


def devices(options: LoopOptions) -> tuple[Device, Device]:
    """To train on, and the same one in the precision that `evaluate` uses."""
    where = options.device, options.precision, options.micro_batch_tokens
    return choose_device(*where, training=True), choose_device(*where, training=False)


def optimizer_settings(options: LoopOptions, rule: str = "adamw") -> OptimizerSettings:
    limits = options.weight_decay, options.adam_epsilon, options.max_grad_norm
    return OptimizerSettings(*limits, (options.adam_beta1, options.adam_beta2), rule)


def schedule(options: LoopOptions, lr: float, steps: int, warmup_steps: int) -> Schedule:
    shape = options.schedule, options.decay_power, options.decay_share
    return Schedule(lr, steps, warmup_steps, *shape)


@dataclass(frozen=True)
class Leg:
    """This process's part of a run, from the newest checkpoint on."""

    folder: RunFolder
    checkpoints: Checkpoints
    state: State
    resumed_from: int

    @classmethod
    def begin(cls, folder: RunFolder, options: LoopOptions) -> Self:
        every = options.checkpoint_every, options.checkpoint_minutes
        checkpoints = Checkpoints(folder.checkpoints, *every)
        state = checkpoints.newest() or State()
        folder.rewind_log(state.step)
        return cls(folder, checkpoints, state, state.step)

    def finish(
        self,
        model: Any,
        tokenizer: Any,
        max_length: int,
        *,
        task: str,
        rows: int,
        eval_rows: int,
        metrics: dict[str, float],
        warnings: list[str],
    ) -> TrainResult:
        """Save the model, and then the result, which marks the run as finished."""
        with self.folder.model_files() as place:
            save_model(place, model, tokenizer, max_length)
        result = TrainResult(
            task=task,
            steps=self.state.step,
            rows=rows,
            eval_rows=eval_rows,
            train_tokens=self.state.tokens,
            train_seconds=round(self.state.seconds, 3),
            resumed_from_step=self.resumed_from,
            workers=1,
            metrics=metrics,
            warnings=warnings,
        )
        self.folder.update(result=result)
        self.checkpoints.prune(keep=1)
        return result
