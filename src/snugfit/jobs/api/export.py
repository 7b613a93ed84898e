"""`snugfit export`."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from snugfit.core.errors import UserError, listed
from snugfit.core.extras import require
from snugfit.core.files import (
    atomic_write,
    file_digest,
    fingerprint,
    locked,
    remove,
    write_json,
    writing,
)
from snugfit.core.places import StoragePath, scratch
from snugfit.data.files.finding import Data
from snugfit.jobs.api.evaluate import evaluate
from snugfit.jobs.inference.exported import FORMAT, read_export
from snugfit.jobs.inference.model_info import ModelInfo, find_trained
from snugfit.jobs.inference.verdict import judge
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import ExportOptions, LoadOptions
from snugfit.jobs.out_folder import NEXT, foreign_entries, out_folder, promote
from snugfit.jobs.parsing import PathLike, parse_with_eval
from snugfit.jobs.results import ExportResult
from snugfit.models.hub import EXPORT_MANIFEST, TRUST
from snugfit.tasks.registry import TASKS


@takes(ExportOptions)
def export(
    model: PathLike,
    out: PathLike,
    *,
    eval: Data | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> ExportResult:
    """Write a fine-tuned model as ONNX, and check it against the model.

    `load`, `predict` and `evaluate` take the result, and then need neither torch nor transformers.

    Args:
        model: A run's folder, or the folder or hub name of any stock fine-tuned model.
        eval: Labelled data to score both the model and the export on.
        options: The flags of `snugfit export`, such as `int8=True`.
    """
    settings, eval = parse_with_eval(ExportOptions, {"eval": eval, **options}, config)
    require("Exporting", "onnx", "onnx", "onnxruntime", "onnxscript")
    of_model: dict[str, Any] = {"task": settings.task, "allow_pickle": settings.allow_pickle}
    trained, place = find_trained(model, LoadOptions(**of_model), allow_mlm=True), out_folder(out)
    _check_exportable(trained)
    manifest = {
        "format": FORMAT,
        "task": trained.task,
        "columns": asdict(trained.columns),
        "decoding": trained.decoding,
        "spellings": trained.spellings,
        "int8": settings.int8,
        "token_scales": settings.int8,
        "source": _source(trained),
        "has_trust": TRUST in trained.folder.files(),
    }
    _earlier_export(place, manifest, settings.overwrite)  # before the lock makes the folder
    before = None if eval is None else evaluate(model, eval, **of_model)
    with locked(place):
        if (written := _earlier_export(place, manifest, settings.overwrite)) is None:
            from snugfit.jobs.inference.export_files import write_files  # imports torch

            with scratch("export") as folder:
                written = manifest | write_files(folder, trained, settings.int8)
                _publish(folder, place, written)
    scores = None if before is None or eval is None else (before, evaluate(out, eval))
    source_metrics, metrics = (each["metrics"] for each in scores) if scores else ({}, {})
    result = written["result"] | judge(written, scores)._asdict()
    return ExportResult(**result, metrics=metrics, source_metrics=source_metrics)  # type: ignore[typeddict-item]


def _check_exportable(trained: ModelInfo) -> None:
    name = trained.folder.name
    if trained.export:
        raise UserError(f"{name} is an export already. Name the model that it was made from.")
    if trained.is_cloze:
        raise UserError(
            f"{name} classifies through a pattern, which an export cannot. Run fewshot with "
            "--unlabeled and without --no-distill, and export that model."
        )
    if trained.task is None:
        raise UserError(
            f"{name} is trained for no task, and export takes {', '.join(TASKS)}. Use the folder "
            "as it is: it is a stock model."
        )
    kind = trained.folder.config().get("model_type")
    if TASKS[trained.task].generates and kind not in ("t5", "mt5"):
        raise UserError(
            f"{name} is a {kind} model, and of those that write text, export takes T5, Flan-T5 and "
            "mT5. Use the folder as it is: it is a stock model."
        )


def _source(trained: ModelInfo) -> str:
    """Hash the model and, if it has one, its generation config."""
    model, path = trained.folder.fingerprint(), trained.folder.path / "generation_config.json"
    generates = TASKS[str(trained.task)].generates and path.exists()
    return fingerprint(model, file_digest(path)) if generates else model


def _earlier_export(place: StoragePath, manifest: dict[str, Any], overwrite: bool) -> Any:
    """Return the manifest of an identical, complete export in `place`. Refuse other content."""
    earlier = read_export(place)
    if earlier is None and (found := foreign_entries(place, EXPORT_MANIFEST)):
        raise UserError(
            f"{place} holds files that are not an export: {listed(found, 4)}.\n"
            "Give --out a folder that is new or empty. Even --overwrite only replaces an export."
        )
    if overwrite or earlier is None or "result" not in earlier:
        return None
    if any(earlier[key] != manifest[key] for key in ("source", "task", "decoding", "int8")):
        raise UserError(
            f"{place} holds an export of another model, or with other options. Choose another "
            "--out, or pass --overwrite."
        )
    if manifest["has_trust"] and not earlier.get("has_trust"):  # trained again, to the same weights
        return None
    return earlier if all((place / x).exists() for x in earlier["files"]) else None


def _publish(folder: Path, place: StoragePath, manifest: dict[str, Any]) -> None:
    """Move the files into `place`, where an earlier export stays until all have arrived."""
    names = sorted(entry.name for entry in folder.iterdir())
    with writing(place):
        remove(place / NEXT)
    for name in names:
        with atomic_write(place / NEXT / name) as aside:
            shutil.move(folder / name, aside)
    write_json(place / NEXT / EXPORT_MANIFEST, manifest | {"files": names})
    promote(place, (read_export(place) or {}).get("files", ()), EXPORT_MANIFEST)
