"""The folder of one run: who may write it, what it was started with, and its final result."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snugfit.core.errors import UserError, listed
from snugfit.core.files import PARTIAL, published, read_manifest, remove, write_json, writing
from snugfit.data.columns import Columns
from snugfit.jobs.options import ModelOptions
from snugfit.jobs.parsing import flag

FORMAT = 1
_MANIFEST, _LOG, _LOCK, _STAGING = "snugfit.json", "metrics.jsonl", ".lock", ".model"
_HARMLESS = {_LOCK, _MANIFEST + PARTIAL, ".DS_Store", "Thumbs.db", ".gitkeep"}


def read_run(path: Path) -> dict[str, Any] | None:
    return read_manifest(path / _MANIFEST, FORMAT)


def trained_columns(path: Path) -> Columns:
    """The columns that a model was trained on, if it is one of ours."""
    settings = (read_run(path) or {}).get("settings", {})
    return Columns(tuple(settings.get("text", ())), settings.get("label"))


def defining(options: ModelOptions) -> dict[str, Any]:
    """The options that define a run, as its manifest stores them."""
    values = json.loads(json.dumps(asdict(options)))
    return {f.name: values[f.name] for f in fields(options) if not f.metadata["per_leg"]}


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Refuses a place that holds anything but a run."""
        self.path = path
        self.checkpoints = path / "checkpoints"
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file. Give --out a folder that is new or empty.")
        with writing(path):
            self.manifest = read_run(path)
            found = {entry.name for entry in path.iterdir()} - _HARMLESS if path.exists() else ()
        if (
            found and self.manifest is None and read_run(path) is None
        ):  # a rival may just have begun
            raise UserError(
                f"{path} holds files that are not a snugfit run: {listed(sorted(found), 4)}.\n"
                "Give --out a folder that is new or empty. Even --overwrite only replaces a run."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The lock is the operating system's, and goes with the process."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise UserError(
                    f"Another run is writing to {self.path}. Wait for it, or choose another --out."
                ) from None
        try:
            self.manifest = read_run(self.path)
            yield
        finally:
            lock.release()

    @property
    def result(self) -> Any:
        """What the run returned, if it has finished and its model is still there."""
        manifest = self.manifest or {}
        whole = all((self.path / name).exists() for name in manifest.get("files", ()))
        return manifest.get("result") if whole else None

    def holds_work(self) -> bool:
        return self.result is not None or any(self.checkpoints.glob("step-*[0-9]"))

    def check_same(self, options: ModelOptions, inputs: dict[str, str | None]) -> None:
        """Refuse other settings or inputs. A default and its value spelt out are the same."""
        assert self.manifest is not None
        given, settled = self.manifest["options"], self.manifest["settings"]
        changes = [
            f"{flag(name)} was {_shown(settled[name])} and is now {_shown(value)}"
            for name, value in defining(options).items()
            # The model and tokenizer are known by their content, wherever they now are.
            if name in given and name not in inputs and value not in (given[name], settled[name])
        ]
        changes += [
            f"the {'--eval data' if name == 'eval' else name} is not the same"
            for name, digest in inputs.items()
            if digest != self.manifest["fingerprints"].get(name)
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a run that was started differently: {'; '.join(changes)}.\n"
                "Repeat the first command to carry on, choose another --out, or pass --overwrite "
                "to discard that run."
            )

    def start(self, manifest: dict[str, Any]) -> None:
        """Begin a new run, removing what an earlier one wrote and nothing else."""
        with writing(self.path):
            ours = {self.checkpoints.name, _LOG, _STAGING, *(self.manifest or {}).get("files", ())}
            for entry in [entry for entry in self.path.iterdir() if entry.name in ours]:
                remove(entry)
        self.manifest = {"format": FORMAT}
        self.update(**manifest)

    def update(self, **entries: Any) -> None:
        self.manifest = (self.manifest or {}) | entries
        write_json(self.path / _MANIFEST, self.manifest)

    @contextmanager
    def model_files(self) -> Iterator[Path]:
        """Give a folder to save the model in, whose files then move into the run's folder."""
        staging = self.path / _STAGING
        with published(staging) as aside:
            yield aside
        # Without its config.json a folder is not yet a model, so that goes last.
        names = sorted((entry.name for entry in staging.iterdir()), key="config.json".__eq__)
        self.update(files=names)
        with writing(self.path):
            for name in names:
                (staging / name).replace(self.path / name)
            staging.rmdir()

    def record(self, line: dict[str, Any]) -> None:
        # JSON has no NaN, so a loss that is not finite is logged as null.
        text = json.dumps(json.loads(json.dumps(line), parse_constant=lambda _: None))
        with writing(self.path / _LOG), (self.path / _LOG).open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def rewind_log(self, step: int) -> None:
        """Forget the lines after `step`, whose steps are about to be taken again."""
        with published(self.path / _LOG) as aside, aside.open("wb") as kept:
            (self.path / _LOG).touch()
            with (self.path / _LOG).open("rb") as lines:
                for line in lines:
                    try:
                        if not line.endswith(b"\n") or json.loads(line)["step"] > step or not step:
                            break
                    except ValueError:  # torn by a crash
                        break
                    kept.write(line)


def _shown(value: Any) -> str:
    return "left out" if value in (None, []) else json.dumps(value, ensure_ascii=False)
