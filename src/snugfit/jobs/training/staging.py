"""Staging a run's inputs where its workers can read them."""

import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from snugfit.core.errors import UserError
from snugfit.core.files import FOR_WORKERS, atomic_write, fingerprint, remove, write_json, writing
from snugfit.core.places import StoragePath, address, is_remote, upload
from snugfit.launch.launcher import Launcher
from snugfit.models.hub import ModelFolder


def require_visible(launcher: Launcher, out: StoragePath, *others: StoragePath) -> None:
    """Fail at the start if a worker's machine cannot see `out` or one of `others`."""
    if not launcher.is_multi_node:
        return
    # Each machine may have a folder of its own by this name, so they look for a new file.
    mark = out / FOR_WORKERS / f"{uuid.uuid4().hex}.json"
    write_json(mark, {})
    faults = launcher.unseen([address(place) for place in (mark, *others)])
    remove(mark)
    if faults:
        shown = dict.fromkeys(fault.replace(address(mark), address(out)) for fault in faults)
        raise UserError(
            f"{'; '.join(list(shown)[:4])}.\nWith several machines, --out and a token store must "
            "be in a shared folder, or at a URL such as s3://bucket/run that each may read."
        )


class InputStager:
    """The source of inputs' addresses. For other machines, it copies them to the run's folder."""

    def __init__(self, launcher: Launcher, out: StoragePath) -> None:
        self.launcher, self._copies = launcher, out / FOR_WORKERS

    def clean_up(self) -> None:
        with writing(self._copies):
            remove(self._copies)

    def model(self, folder: ModelFolder, weights: bool = True) -> list[str]:
        """Stage a model folder, and return its name and its address."""
        if not self.launcher.is_multi_node:
            return [folder.name, address(folder.path)]
        files = [folder.path / name for name in folder.needed(weights)]
        return [folder.name, self._copy(folder.path, files, folder.fingerprint(weights))]

    def model_and_tokenizer(self, model: ModelFolder, tokenizer: ModelFolder) -> list[list[str]]:
        staged = self.model(model)
        return [staged, staged if tokenizer == model else self.model(tokenizer, weights=False)]

    def cached(self, folder: Path) -> str:
        """Stage a cache entry, whose name is a hash of its content, and return its address."""
        if not self.launcher.is_multi_node:
            return address(folder)
        return self._copy(folder, (p for p in folder.rglob("[!.]*") if p.is_file()), folder.name)

    def _copy(self, folder: Path, files: Iterable[Path], content: str) -> str:
        names = sorted(file.relative_to(folder).as_posix() for file in files)
        copy = self._copies / fingerprint(content, names)
        for name in names:
            source, target = folder / name, copy / name
            if target.exists() and target.stat().st_size == source.stat().st_size:
                continue
            if is_remote(target):
                upload(source, target)
            else:
                with atomic_write(target) as aside:
                    shutil.copyfile(source, aside)
        return address(copy)
