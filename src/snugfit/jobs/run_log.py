"""A run's log: metrics.jsonl, and the same figures for TensorBoard."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from snugfit.core.files import atomic_write, remove, writing
from snugfit.core.places import StoragePath, is_remote, local_file, scratch, upload

LOG, BOARD = "metrics.jsonl", "tensorboard"


class RunLog:
    """The log's writer. Object storage cannot append, so there `flush` uploads a local copy."""

    def __init__(self, folder: StoragePath, step: int, tensorboard: bool, stack: ExitStack) -> None:
        """Open the log and drop the lines after `step`, since those steps will run again."""
        self._folder = folder
        self._local = stack.enter_context(scratch("log")) if is_remote(folder) else folder
        with atomic_write(self._local / LOG) as aside, aside.open("wb") as kept:
            if step and (folder / LOG).exists():
                with local_file(folder / LOG) as earlier:
                    kept.writelines(_lines_until(earlier, step))
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # The events are rebuilt from the log, so that no step is shown twice.
            with writing(folder / BOARD):
                remove(folder / BOARD)
                self._board = stack.enter_context(SummaryWriter(str(self._local / BOARD)))
            with (self._local / LOG).open("rb") as lines:
                for line in lines:
                    self._plot(json.loads(line))

    def record(self, line: dict[str, Any]) -> None:
        # JSON has no NaN, so a loss that is not finite is logged as null.
        line = json.loads(json.dumps(line), parse_constant=lambda _: None)
        with writing(self._local / LOG), (self._local / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        if self._board:
            self._plot(line)

    def _plot(self, line: dict[str, Any]) -> None:
        part = "validation" if "validation" in line else "train"
        for name, value in line.get("validation", line).items():
            if name not in ("step", "stage") and value is not None:
                self._board.add_scalar(f"{part}/{name.removeprefix('train_')}", value, line["step"])

    def flush(self) -> None:
        if self._board:
            self._board.flush()
        if is_remote(self._folder):
            upload(self._local, self._folder)


def _lines_until(path: Path, step: int) -> Iterator[bytes]:
    with path.open("rb") as lines:
        for line in lines:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    return
            except ValueError:  # torn by a crash
                return
            yield line
