"""`snugfit glue`: a run for each task and seed, the table of their scores, and the submission."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from snugfit.core.console import log
from snugfit.core.errors import UserError, did_you_mean, listed, quoted
from snugfit.core.files import atomic_write, read_manifest, remove, write_json, writing
from snugfit.core.places import StoragePath, local_file
from snugfit.data.dataset.named import fetch
from snugfit.data.schema.columns import plain_name
from snugfit.data.schema.glue import TASKS, GlueTask
from snugfit.jobs.api.predict import predict_chunks
from snugfit.jobs.finetune import job
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import GlueOptions, PredictOptions, TrainOptions, TuneOptions
from snugfit.jobs.out_folder import foreign_entries, out_folder
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.results import GlueResult, GlueScores
from snugfit.jobs.training.launching import with_launcher
from snugfit.launch.launcher import Launcher, OnLog

_FORMAT = 1
_MANIFEST, _TABLE, _SUBMISSION = "glue.json", "results.md", "submission.zip"
_DOWNLOAD = "glue"
_MNLI_FILES = {"MNLI-m.tsv": "test_matched.tsv", "MNLI-mm.tsv": "test_mismatched.tsv"}
_ALL_FILES = [f"{task.folder}.tsv" for task in TASKS.values() if task.folder != "MNLI"]
_ALL_FILES += [*_MNLI_FILES, "AX.tsv"]


@takes(GlueOptions)
def glue(
    data: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    **options: Any,
) -> GlueResult:
    """Train and score GLUE tasks, and write results.md and submission.zip in `out`.

    The same call resumes. A later one may add tasks or seeds.

    Args:
        data: The folder that holds CoLA, MRPC and so on, or one of those. "glue" downloads them.
        on_log: As for `train`, for each run in turn.
        options: The flags of `snugfit glue`, such as `tasks=["cola", "rte"]` or `seeds=5`.
    """
    settings = parse(GlueOptions, with_config(options, config))
    return with_launcher(settings, job.work, partial(_glue, str(data), out, settings, on_log))


def _glue(
    data: str, out: PathLike, settings: GlueOptions, on_log: OnLog | None, launcher: Launcher
) -> GlueResult:
    folders, root = _find_tasks(data, settings.tasks), out_folder(out)
    if (found := foreign_entries(root, _MANIFEST)) and _MANIFEST not in found:
        raise UserError(
            f"{root} holds files that are not from snugfit glue: {listed(found, 4)}.\n"
            "Give --out a folder that is new or empty."
        )
    if not found:
        write_json(root / _MANIFEST, {"format": _FORMAT})

    scores, files = dict[str, GlueScores](), dict[str, tuple[str, Path]]()
    for task, folder in folders.items():
        scores[task.folder] = _run_seeds(launcher, task, fetch(folder), root, settings, on_log)
    for task, folder in folders.items():
        for name, test in _test_files(task, folder):
            files[name] = scores[task.folder]["best"], test
    submitted = _write_submission(root / _SUBMISSION, files, settings)
    earlier = (read_manifest(root / _MANIFEST, _FORMAT) or {}).get("result", {}).get("tasks", {})
    scores = {t.folder: s for t in TASKS.values() if (s := (earlier | scores).get(t.folder))}
    result = GlueResult(
        tasks=scores,
        score=fmean(fmean(each["mean"].values()) for each in scores.values()),
        missing=[name for name in _ALL_FILES if name not in submitted],
    )
    begun = (task.folder for task in TASKS.values() if (root / task.folder).is_dir())
    if unfinished := [name for name in begun if name not in scores]:
        log.warning(f"The table leaves out {listed(unfinished)}, whose runs were not finished.")
    if result["missing"]:
        log.warning(f"GLUE takes only a whole submission; this lacks {listed(result['missing'])}.")
    with atomic_write(root / _TABLE) as aside:
        aside.write_text(table(result), encoding="utf-8")
    write_json(root / _MANIFEST, {"format": _FORMAT, "result": result})
    return result


def _find_tasks(data: str, wanted: tuple[str, ...]) -> dict[GlueTask, str]:
    names = [plain_name(name) for entry in wanted for name in entry.split(",")]
    if unknown := [name for name in names if name not in TASKS]:
        raise UserError(
            f"GLUE has no task {quoted(unknown[0])}.{did_you_mean(unknown[0], TASKS)} "
            f"Choose from {', '.join(TASKS)}."
        )
    path = Path(data).expanduser()
    if data == _DOWNLOAD and not path.exists():
        return {TASKS[name]: f"glue:{name}" for name in names or TASKS}
    inside = sorted(path.iterdir()) if path.is_dir() else []
    folders = (folder for folder in (path, *inside) if (folder / "train.tsv").is_file())
    there = {plain_name(folder.resolve().name): folder for folder in folders}
    names = names or [name for name in TASKS if name in there]
    if not names or (absent := [name for name in names if name not in there]):
        missing = TASKS[absent[0]].folder if names else "CoLA"
        raise UserError(
            f"{data} has no {missing}/train.tsv. Name the folder that holds GLUE's task folders, "
            f"or pass {_DOWNLOAD} in its place to download them."
        )
    for name in names:
        if not any(there[name].glob("dev*.tsv")):
            raise UserError(f"{there[name]} has no dev.tsv to score. Add it, or pass --tasks.")
    return {TASKS[name]: str(there[name]) for name in names}


def _run_seeds(
    launcher: Launcher,
    task: GlueTask,
    folder: str,
    root: StoragePath,
    options: GlueOptions,
    on_log: OnLog | None,
) -> GlueScores:
    shared = {field.name: getattr(options, field.name) for field in fields(TuneOptions)}
    shared["model"] = options.model or "fast"  # the benchmark scores one model on every task
    if task.task != "classify":
        shared |= {"warm_start": None, "class_weights": None}
    runs: dict[str, dict[str, float]] = {}
    for seed in range(options.seed, options.seed + options.seeds):
        place = root / task.folder / f"seed-{seed}"
        log.info(f"\n{task.folder}, seed {seed}")
        each = parse(TrainOptions, with_config(shared | {"task": task.task, "seed": seed}, None))
        metrics = job.run(folder, None, str(place), each, on_log, launcher)["metrics"]
        runs[str(place)] = {name: metrics[name] for name in task.metrics if name in metrics}
        runs[str(place)] = runs[str(place)] or {"accuracy": metrics["accuracy"]}
        with writing(place):
            remove(place / "checkpoints")  # four times the model's size, and no longer needed
    seeds = list(runs.values())
    by_metric = {name: [each[name] for each in seeds] for name in seeds[0]}
    return GlueScores(
        mean={name: fmean(values) for name, values in by_metric.items()},
        deviation={name: stdev(x) if x[1:] else 0.0 for name, x in by_metric.items()},
        seeds=seeds,
        best=max(runs, key=lambda place: fmean(runs[place].values())),
    )


def _test_files(task: GlueTask, folder: str) -> Iterator[tuple[str, Path]]:
    """Yield the name of each submission file, with the test file that it answers."""
    path = Path(fetch(folder))
    files = {f"{task.folder}.tsv": path / "test.tsv"}
    if task.folder == "MNLI":
        files = {name: path / file for name, file in _MNLI_FILES.items()}
        is_download = folder.startswith("glue:")
        beside = Path(fetch("glue:ax")) if is_download else path.parent / "diagnostic"
        files["AX.tsv"] = beside / "diagnostic.tsv"
    return ((name, file) for name, file in files.items() if file.is_file())


def _write_submission(
    path: StoragePath, files: dict[str, tuple[str, Path]], options: GlueOptions
) -> list[str]:
    """Zip the predictions for each test file, keeping earlier entries. Return all the names."""
    device = "auto" if options.ray_address else options.device  # this machine may have no GPU
    settings = PredictOptions(device=device, micro_batch_tokens=options.micro_batch_tokens)
    with atomic_write(path) as aside, ZipFile(aside, "w", ZIP_DEFLATED) as archive:
        if path.exists():
            with local_file(path) as copy, suppress(BadZipFile), ZipFile(copy) as earlier:
                for name in set(earlier.namelist()) - set(files):
                    archive.writestr(name, earlier.read(name))
        for name, (model, test) in files.items():
            rows = (row for chunk in predict_chunks(model, test, (), settings) for row in chunk)
            with archive.open(name, "w") as file:
                file.write(b"index\tprediction\n")
                for index, row in enumerate(rows):
                    value = row.get("label") or f"{min(max(row['score'], 0), 5):.3f}"
                    file.write(f"{index}\t{value}\n".encode())
        return archive.namelist()


def table(result: GlueResult) -> str:
    """Format the dev scores as a Markdown table."""
    lines = ["| Task | Metric | Mean | Deviation | Each seed |", "|---" * 5 + "|"]
    for task, scores in result["tasks"].items():
        for metric, mean in scores["mean"].items():
            each = ", ".join(f"{seed[metric]:.4f}" for seed in scores["seeds"])
            deviation = f"{scores['deviation'][metric]:.4f}" if scores["seeds"][1:] else "-"
            lines.append(f"| {task} | {metric} | {mean:.4f} | {deviation} | {each} |")
    return "\n".join([*lines, f"| Mean of the tasks | | {result['score']:.4f} | | |", ""])
