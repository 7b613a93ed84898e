"""The folder of one run: its lock, its manifest, the resume checks and the final result."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from snugfit.core.errors import UserError, flag, listed
from snugfit.core.files import atomic_write, locked, read_manifest, remove, write_json, writing
from snugfit.core.places import StoragePath, is_remote, scratch, upload
from snugfit.data.schema.columns import Columns
from snugfit.jobs.options import LoopOptions, Options
from snugfit.jobs.out_folder import NEXT, foreign_entries, promote
from snugfit.jobs.run_log import BOARD, LOG
from snugfit.models.hub import ModelFolder, locate

FORMAT = 1
STAGE = "stage-"  # begins the name of a stage's folder, among the checkpoints
REPORT, CARD = "report.html", "README.md"
_MANIFEST, _STAGING = "snugfit.json", ".model"
_INPUTS = {
    "eval": "--eval data",
    "unlabeled": "--unlabeled data",
    "corrections": "effect of --corrections",
    "labels": "list of labels",
    "classes": "naming by --classes",
    "cloze_model": "cloze model",
    "nli_model": "inference model",
}
_LIBRARIES = ("snugfit", "torch", "transformers", "tokenizers")


def new_manifest(**entries: Any) -> dict[str, Any]:
    versions = {library: version(library) for library in _LIBRARIES}
    manifest = {"format": FORMAT, "id": uuid.uuid4().hex, **entries, "versions": versions}
    return json.loads(json.dumps(manifest))


def read_run(path: StoragePath) -> dict[str, Any] | None:
    return read_manifest(path / _MANIFEST, FORMAT)


def trained_columns(path: StoragePath) -> Columns:
    """Return the columns that a model was trained on; empty unless snugfit trained it."""
    settings = (read_run(path) or {}).get("settings", {})
    if "label" not in settings:
        return Columns()
    return Columns(tuple(settings["text"]), settings["label"], tuple(settings.get("more", ())))


def defining(options: Options) -> dict[str, Any]:
    """Return the options that must not change on resume, as the manifest stores them."""
    values = json.loads(json.dumps(asdict(options)))
    names = (f.name for f in fields(options) if not f.metadata["may_change_on_resume"])
    return {name: values[name] for name in names}


class RunFolder:
    """A run's files.

    Attributes:
        out: The folder that the user named. A run that replaces a finished one is in `out / NEXT`.
        overwrite: Whether a run that is already there is to be ignored.
    """

    def __init__(self, path: StoragePath, overwrite: bool = False) -> None:
        """Open a run's folder, and refuse one that holds anything else."""
        self.path, self.overwrite = path, overwrite
        self.out = path.parent if path.name == NEXT else path
        self.checkpoints = path / "checkpoints"
        found = foreign_entries(path, _MANIFEST)
        with writing(path):
            self.manifest = read_run(path)  # second, since a rival may just have begun
        if found and self.manifest is None:
            raise UserError(
                f"{path} holds files that are not a snugfit run: {listed(found, 4)}.\n"
                "Give --out a folder that is new or empty. Even --overwrite only replaces a run."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.out):
            self.manifest = read_run(self.path)
            yield

    @property
    def has_finished(self) -> bool:
        """Whether the run once finished, even if some of its files have gone since."""
        return "result" in (self.manifest or {})

    @property
    def earlier(self) -> dict[str, Any] | None:
        """The manifest of the run that is to be resumed, if there is one."""
        kept = (any(self.checkpoints.glob(f"{name}/*")) for name in ("step-*[0-9]", f"{STAGE}*"))
        return self.manifest if not self.overwrite and (self.has_finished or any(kept)) else None

    def starting_model(
        self, name: str, options: LoopOptions, option: str = "model", allow_export: bool = False
    ) -> ModelFolder:
        """Locate a starting model. A resumed run stays on the hub commit that it began with."""
        earlier = self.earlier
        same = earlier is not None and earlier["options"].get(option) == name
        pinned = earlier[f"{option}_revision"] if earlier and same else None
        model = locate(
            name, allow_pickle=options.allow_pickle, allow_export=allow_export, revision=pinned
        )
        if model.path.resolve() == self.out.resolve() or name.rstrip("/") == str(self.out):
            raise UserError(
                f"{flag(option)} and --out are both {self.out}. Give the new run a folder of its "
                "own."
            )
        return model

    @property
    def missing_files(self) -> list[str]:
        needed = set((self.manifest or {}).get("files", ())) - {REPORT, CARD}
        return sorted(name for name in needed if not (self.path / name).exists())

    @property
    def result(self) -> Any:
        """The run's result, if it has finished and its model files are still there."""
        return None if self.missing_files else (self.manifest or {}).get("result")

    def changes(self, options: Options, inputs: dict[str, str | None]) -> list[str]:
        """Say how these differ from the run's. Spelling out a default's value is no change."""
        assert self.manifest is not None
        # An option that is newer than the run had its default there.
        usual = defining(type(options)())
        given, resolved = usual | self.manifest["options"], usual | self.manifest["settings"]
        changes = [
            f"{flag(name)} was {_shown(resolved[name])} and is now {_shown(value)}"
            for name, value in defining(options).items()
            # The model and tokenizer are known by their content, wherever they now are.
            if name not in inputs and value not in (given[name], resolved[name])
        ]
        return changes + [
            f"the {_INPUTS.get(name, name)} is not the same"
            for name, digest in inputs.items()
            if digest != self.manifest["fingerprints"].get(name)
        ]

    def check_same(self, options: Options, inputs: dict[str, str | None]) -> None:
        """Refuse to resume with changed options or inputs."""
        if changes := self.changes(options, inputs):
            only_eval = self.has_finished and changes == [f"the {_INPUTS['eval']} is not the same"]
            raise UserError(
                f"{self.path} holds a run that was started differently: {'; '.join(changes)}.\n"
                "Repeat the first command to carry on, choose another --out, or pass --overwrite "
                "to replace that run." + " To score its model, use `snugfit evaluate`." * only_eval
            )

    @property
    def _entries(self) -> set[str]:
        """The names of all that the run may have written, except its manifest."""
        files = (self.manifest or {}).get("files", ())
        return {self.checkpoints.name, LOG, BOARD, _STAGING, *files}

    def start(self, manifest: dict[str, Any]) -> None:
        """Start this run unless it is already here, removing only what an earlier run wrote."""
        if self.manifest and self.manifest.get("id") == manifest.get("id"):
            return
        with writing(self.path):
            for name in self._entries & {entry.name for entry in self.path.glob("*")}:
                remove(self.path / name)
        self.manifest = {}
        self.update(**manifest)

    def promote_successor(self) -> None:
        """Replace this run by the finished one in `NEXT`."""
        promote(self.path, self._entries, _MANIFEST)

    def remove_quotes(self) -> None:
        """Remove what may quote the user's rows from a finished run: its report and warnings."""
        with writing(self.path):
            remove(self.path / REPORT)
        self.update(result=self.result | {"warnings": []})

    def update(self, **entries: Any) -> None:
        self.manifest = (self.manifest or {}) | entries
        write_json(self.path / _MANIFEST, self.manifest)

    @contextmanager
    def model_files(self, **entries: Any) -> Iterator[Path]:
        """Yield a staging folder to save the model in, then move its files into the run."""
        remote = is_remote(self.path)
        with scratch(_STAGING) if remote else nullcontext(self.path / _STAGING) as staging:
            with atomic_write(staging) as aside:
                yield aside
            # Without its config.json a folder is not yet a model, so that goes last.
            names = sorted((entry.name for entry in staging.iterdir()), key="config.json".__eq__)
            self.update(**entries, files=names)
            with writing(self.path):
                for name in names:
                    if (staging / name).is_dir():  # which cannot replace another
                        remove(self.path / name)
                    (upload if remote else Path.replace)(staging / name, self.path / name)
                remove(staging)


def _shown(value: Any) -> str:
    return "left out" if value in (None, []) else json.dumps(value, ensure_ascii=False)
