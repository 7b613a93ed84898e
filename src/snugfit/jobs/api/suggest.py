"""`snugfit suggest`."""

import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted
from snugfit.data.dataset.pool import as_table
from snugfit.data.files.finding import Data, as_paths
from snugfit.data.readers.sheet import TASKS
from snugfit.data.schema.markup import marked_up
from snugfit.data.schema.rows import Row, write_texts
from snugfit.data.schema.spans import Span
from snugfit.data.schema.tags import OUTSIDE, are_entity_tags, type_of
from snugfit.jobs.inference.model_info import ModelInfo, find_trained
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.keywords import takes
from snugfit.jobs.labelling.candidates import Candidates, open_candidates
from snugfit.jobs.labelling.coverage import covering
from snugfit.jobs.labelling.label_studio import config_path, write_tasks
from snugfit.jobs.labelling.sheets import SUFFIXES, sheet_path, write_sheet
from snugfit.jobs.labelling.uncertainty import Uncertain, uncertainties
from snugfit.jobs.options import LoadOptions, SuggestOptions
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.results import SuggestResult
from snugfit.tasks.task import Prediction, rounded

# The picks are spread over the most uncertain rows: so many for each pick, within these bounds.
_SHORTLIST, _SHORTEST, _LONGEST = 10, 1000, 30_000
_TASKS_SUFFIX = ".json"


@takes(SuggestOptions)
def suggest(
    model: PathLike,
    pool: Data,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> SuggestResult:
    """Pick the rows of `pool` that are most worth labelling next: uncertain, and varied.

    Args:
        model: A run's folder, or any stock model for classes, several labels or entities.
        pool: Unlabelled rows: as for `train`, as a list of texts, or as a text on each line.
        out: Also write the rows to this .csv, .xlsx or .jsonl file, or as Label Studio's tasks to
            a .json file. `train` reads any of them once it is filled in.
        options: The flags of `snugfit suggest`, such as `count=50` or `exclude="train.csv"`.
    """
    values = with_config(options, config)
    exclude: Any = as_table(values.pop("exclude", ()))
    excluded: list[Any] = as_paths(exclude) or [exclude] * bool(len(exclude))
    settings = parse(SuggestOptions, values)
    path = None if out is None else _checked_path(out, [as_table(pool), *excluded], settings)
    names = "max_length", "allow_pickle", "device", "precision", "micro_batch_tokens"
    loading = LoadOptions(**{name: getattr(settings, name) for name in names})
    trained = _find(model, loading)
    with open_candidates(pool, excluded, trained, settings) as candidates:
        if candidates.count < settings.count:
            log.warning(
                f"There {'is' if candidates.count == 1 else 'are'} only "
                f"{counted(candidates.count, 'row')} to pick."
            )
        rows = _pick(trained, candidates, loading, settings.count)
    task, labels = str(trained.task), trained.labels
    if task == "tag":
        labels = tuple(dict.fromkeys(type_of(tag) for tag in labels if tag != OUTSIDE))
    if path and path.suffix.lower() == _TASKS_SUFFIX:
        write_tasks(path, rows, task, labels)
        log.info(f"The labelling config for these tasks is {config_path(path)}")
    elif path:
        write_sheet(path, list(rows[0]), rows, labels, task == "classify")
    return SuggestResult(task=task, candidates=candidates.count, rows=rows)


def _checked_path(out: PathLike, inputs: list[Data], options: SuggestOptions) -> Path:
    path = sheet_path(out, inputs, options.overwrite, (*SUFFIXES, _TASKS_SUFFIX))
    if path.suffix.lower() == _TASKS_SUFFIX:
        sheet_path(config_path(path), inputs, options.overwrite, [".xml"])
    return path


def _find(model: PathLike, options: LoadOptions) -> ModelInfo:
    trained = find_trained(model, options)
    if trained.export:
        raise UserError(
            f"{trained.folder.name} is an export, which does not show how alike two texts are. "
            "Give the run that it was made from."
        )
    if trained.task not in TASKS or (trained.is_per_word and not are_entity_tags(trained.labels)):
        job = "tags that are not entities" if trained.is_per_word else trained.task or "no task"
        raise UserError(
            f"{trained.folder.name} is trained for {job}. suggest takes a model for classes, "
            "several labels or entities."
        )
    return trained


def _pick(
    trained: ModelInfo, candidates: Candidates, options: LoadOptions, count: int
) -> list[dict[str, Any]]:
    from snugfit.jobs.labelling.features import load_encoder, vectors_of

    model, size = trained.load(options), min(max(_SHORTLIST * count, _SHORTEST), _LONGEST)
    assert isinstance(model, ModelRunner)
    scored = _with_progress(uncertainties(model, candidates), candidates.count)
    shortlist = heapq.nlargest(size, scored, lambda each: each.uncertainty)

    encoder = load_encoder(trained.folder, len(shortlist[0].row.texts), False, options)
    parts = []
    with progress("Comparing", len(shortlist), "rows") as advance:
        for chunk, vectors in vectors_of(encoder, (each.row for each in shortlist), quiet=True):
            parts.append(vectors)
            advance(len(chunk))
    weights = np.array([each.uncertainty for each in shortlist])
    picks = [shortlist[index] for index in covering(np.concatenate(parts), weights, count)]
    predicted = (x for chunk in Scorer.local(model).predict(x.row for x in picks) for x in chunk)
    return [
        {"row": int(row.id), **write_texts(row), "label": None}
        | {"suggested": _suggested(row, prediction), "score": rounded(score)}
        for (_, score, row), prediction in zip(picks, predicted, strict=True)
    ]


def _with_progress(scored: Iterable[Uncertain], count: int) -> Iterator[Uncertain]:
    with progress("Predicting", count, "rows") as advance:
        for each in scored:
            advance(1)
            yield each


def _suggested(row: Row, prediction: Prediction) -> Any:
    if "entities" not in prediction:
        return prediction["labels" if "labels" in prediction else "label"]
    spans = [Span(each["start"], each["end"], each["label"]) for each in prediction["entities"]]
    return marked_up(row.texts[0], spans)
