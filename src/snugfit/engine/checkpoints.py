"""Checkpoints: step-N folders of tensors and JSON. An incomplete one is ignored."""

import re
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from snugfit.core.console import log
from snugfit.core.files import PARTIAL, atomic_write, file_digest, read_manifest, remove, write_json
from snugfit.core.places import StoragePath, local_file
from snugfit.engine.state import State

FORMAT = 1
_MANIFEST, _TENSORS = "checkpoint.json", "tensors.safetensors"


class Checkpoints:
    """The checkpoints of one run, saved every so many steps, if given, and minutes."""

    def __init__(self, folder: StoragePath, every_steps: int | None, every_minutes: float) -> None:
        self.folder = folder
        self._every_steps, self._every_seconds = every_steps, every_minutes * 60
        self._saved_at = time.monotonic()
        self._found: Path | None = None  # the tensors of the newest, on this machine
        self._copies = ExitStack()

    def due(self, step: int) -> bool:
        by_steps = bool(self._every_steps and step % self._every_steps == 0)
        return by_steps or time.monotonic() - self._saved_at >= self._every_seconds

    def save(self, state: State, tensors: dict[str, Tensor]) -> None:
        with atomic_write(self.folder / f"step-{state.step}") as temporary:
            temporary.mkdir()
            save_file(
                {name: tensor.cpu() for name, tensor in tensors.items()}, temporary / _TENSORS
            )
            manifest = {"sha256": file_digest(temporary / _TENSORS), "state": asdict(state)}
            write_json(temporary / _MANIFEST, {"format": FORMAT, **manifest})
        self.prune(keep=2)  # one more than is needed, in case the newest gets damaged
        self._saved_at = time.monotonic()

    def newest(self) -> State | None:
        """Return the state of the newest intact checkpoint, and remove damaged ones after it."""
        for path in self._newest_first():
            manifest = read_manifest(path / _MANIFEST, FORMAT)
            tensors = path / _TENSORS
            if manifest and tensors.is_file():
                self._found = self._copies.enter_context(local_file(tensors))
                if file_digest(self._found) == manifest.get("sha256"):
                    return State(**manifest["state"])
            log.warning(f"{path} is damaged, so the steps since the one before are taken again.")
            remove(path)
        return None

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Fill `tensors`, one at a time, from the checkpoint that `newest` found."""
        assert self._found is not None
        with self._copies, safe_open(self._found, framework="pt") as stored:
            names = set(stored.keys())
            for name, tensor in tensors.items():
                # The run may have had another precision before it stopped.
                if name in names or not name.startswith("loss_scale/"):
                    tensor.copy_(stored.get_tensor(name))

    def prune(self, keep: int) -> None:
        for path in [*self._newest_first()[keep:], *self.folder.glob(f"*{PARTIAL}")]:
            remove(path)

    def _newest_first(self) -> list[StoragePath]:
        # By their files, since some storage keeps an emptied folder.
        found = {file.parent for file in self.folder.glob("step-*/*")}
        paths = [path for path in found if re.fullmatch(r"step-\d+", path.name)]
        return sorted(paths, key=lambda path: -int(path.name.removeprefix("step-")))
