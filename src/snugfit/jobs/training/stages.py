"""A run as a series of stages, each of which is done once however often the run is started.

A stage keeps what it made in OUT/checkpoints/stage-NAME. Every worker makes the same calls.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.console import log, progress
from snugfit.core.errors import Interrupted
from snugfit.core.examples import Indices
from snugfit.core.files import atomic_write, read_manifest, remove, write_json, writing
from snugfit.core.places import StoragePath, address, local_file, place_of
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.state import State, diverged
from snugfit.jobs.options import LoopOptions
from snugfit.jobs.run_folder import STAGE, RunFolder
from snugfit.jobs.training import setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec, model_at
from snugfit.launch.launcher import WorkerContext
from snugfit.models.hub import ModelFolder
from snugfit.models.loading import save_model

FORMAT = 1
PART_ROWS = 1024
Scoring = Callable[[Indices], NDArray[Any]]


@dataclass(frozen=True)
class Scores:
    """A stage's outputs for each row, on disk in parts of `PART_ROWS` rows."""

    folder: StoragePath
    rows: int

    @property
    def files(self) -> list[StoragePath]:
        return [self.folder / f"{start}.npy" for start in range(0, self.rows, PART_ROWS)]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for file in self.files:
            with local_file(file) as path:
                yield np.load(path, allow_pickle=False)

    def whole(self) -> NDArray[Any]:
        return np.concatenate(list(self))


class Stages:
    def __init__(self, spec: JobSpec, options: LoopOptions, worker: WorkerContext) -> None:
        self._spec, self._options, self._worker, self.comm = spec, options, worker, worker.comm
        self._folder = place_of(spec.out) / "checkpoints"
        self._total, self._resumed_from = State(), 0

    def begin(self, *loaders: Callable[[], Any]) -> None:
        """Claim the run's folder. With --overwrite, first see that each of these models loads."""
        for load in loaders if self._options.overwrite else ():
            setup.check_model(load(), self._options, self._worker)
        self.comm.barrier()
        if self.comm.is_main:
            RunFolder(place_of(self._spec.out)).start(self._spec.manifest)

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """Return rank 0's result of `make`, which must be JSON. A resumed run reads it back."""
        path = self._folder / f"{STAGE}{name}" / "stage.json"
        stored = self.comm.broadcast_json(self.comm.is_main and read_manifest(path, FORMAT))
        if stored is None:
            stored = {"format": FORMAT, "made": make()}
            if self.comm.is_main:
                write_json(path, stored)
            stored = self.comm.broadcast_json(stored)
        return stored["made"]

    def context(self, name: str, model: Any) -> AbstractContextManager[TrainContext]:
        stage = setup.Stage(name, self._total.step)
        return setup.train_context(self._spec, self._options, self._worker, model, stage)

    @contextmanager
    def trial(self, name: str, model: Any) -> Iterator[TrainContext]:
        """Yield the context of a model that is trained only to be scored, and is not kept."""
        with self.context(name, model) as context:
            yield context
        self._remove(self._folder / f"{STAGE}{name}")

    def clear(self) -> None:
        """Remove the stages of a run that has finished outside them."""
        self._remove(*(self._folder.glob(f"{STAGE}*") if self.comm.is_main else ()))

    def trained(
        self,
        name: str,
        load: Callable[[], Any],
        fit: Callable[[TrainContext], None],
        tokenizer: Any,
    ) -> Callable[[], ModelFolder]:
        """Train and save a model, once. Return a getter of its folder, valid until `discard`."""
        place, resumed_from = self._folder / f"{STAGE}{name}" / "model", []

        def make() -> list[float]:
            model = load()
            with self.context(name, model) as context:
                fit(context)
                if context.recorder:
                    context.recorder.log.flush()
                    with atomic_write(place) as aside:
                        save_model(aside, model.hf_model, tokenizer, tokenizer.model_max_length)
            resumed_from.append(context.resumed_from)
            return [context.state.step, context.state.tokens, context.state.seconds]

        steps, tokens, seconds = self.once(name, make)
        self._count(State(steps, tokens, seconds), *resumed_from or [steps])
        self._remove(*(place.parent.glob("step-*") if self.comm.is_main else ()))
        return lambda: model_at(name, address(place))

    def discard(self, name: str) -> None:
        """Delete a trained stage's model."""
        self._remove(self._folder / f"{STAGE}{name}" / "model")

    def scored(self, name: str, title: str, count: int, start: Callable[[], Scoring]) -> Scores:
        """Score the rows that are not yet on disk. `start` is called only if there are any."""
        scores = Scores(self._folder / f"{STAGE}{name}" / "scores", count)
        files = scores.files
        done = sum(file.exists() for file in files) if self.comm.is_main else 0
        if (done := self.comm.broadcast_json(done)) == len(files):
            return scores
        score = start()
        with progress(title, count, "rows", done=done * PART_ROWS) as advance:
            for index in range(done, len(files)):
                rows = np.arange(index * PART_ROWS, min((index + 1) * PART_ROWS, count))
                part = score(rows).astype(np.float32)
                if not np.isfinite(part).all():
                    raise diverged("a model's outputs are not finite")
                if self.comm.is_main:
                    with atomic_write(files[index]) as aside, aside.open("wb") as file:
                        np.save(file, part)
                self._stop_if_asked()
                advance(len(rows))
        return scores

    def finish(self, context: TrainContext, tokenizer: Tokenizer, **result: Any) -> Any:
        """Finish the last stage with the whole run's totals, and remove the stages."""
        self._count(context.state, context.resumed_from)
        whole = replace(context, state=self._total, resumed_from=self._resumed_from)
        finished = whole.finish(tokenizer.hf_tokenizer, tokenizer.max_length, **result)
        self._remove(self._folder)
        return finished

    def _count(self, state: State, resumed_from: int) -> None:
        self._total.step += state.step
        self._total.tokens += state.tokens
        self._total.seconds += state.seconds
        self._resumed_from += resumed_from

    def _stop_if_asked(self) -> None:
        """Stop if any worker got a signal. As a barrier, it keeps a part unread until written."""
        if signal := max(self.comm.all_gather_json(max(self.comm.signals, default=0))):
            log.info("Saved the scores so far. Run the same command to carry on.")
            self.comm.barrier()
            raise Interrupted(signal)

    def _remove(self, *places: StoragePath) -> None:
        for place in places if self.comm.is_main else ():
            with writing(place):
                remove(place)
