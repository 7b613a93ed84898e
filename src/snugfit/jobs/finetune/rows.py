"""Opening labelled data, and checking every row against a set of labels."""

from snugfit.core.errors import UserError, quoted
from snugfit.core.places import place_of
from snugfit.data.dataset.corrections import corrected
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.labels import (
    find_labels,
    match_labels,
    numbered,
    parse_label_map,
    read_classes,
    renamed,
)
from snugfit.data.dataset.source import Source, open_source
from snugfit.data.dataset.survey import DatasetStats, report, survey
from snugfit.data.dataset.typed_labels import sheet_names
from snugfit.data.files.finding import Data
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.label_kinds import kind_of_labels
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import ConvertOptions, LabelOptions, TrainOptions
from snugfit.jobs.run_folder import read_run, trained_columns


def checked_rows(
    source: Source,
    labels: tuple[str, ...] | None,
    options: LabelOptions,
    whose: str = "",
    advice: str = "",
    model: ModelInfo | None = None,
    is_few: bool = False,
) -> Labelled:
    """Check every row, and match its labels to `labels`; or, given None, find the labels first.

    `whose` and `advice` word the error for an unknown label. `model` is the source of `labels`, and
    may know other spellings of them. Unless `is_few`, a different label on nearly every row is
    taken to mean a wrong column.
    """
    found = survey(source)
    report(source, found)
    names = sheet_names(source, found, names_for(source, found, options, model))
    if labels is None:
        labels = find_labels(source, found, names, also=() if is_few else None)
    names = match_labels(source, found, names, labels, whose, advice, bool(model and model.has_ids))
    return Labelled.of(source, found, labels, names)


def names_for(
    source: Source, found: DatasetStats, options: LabelOptions, model: ModelInfo | None = None
) -> dict[str, str]:
    """Map each spelling of a label to its name: by --classes and --label-map, or as `model` did."""
    if model and not options.label_map and not options.classes:
        return {spelling: model.spellings.get(spelling, spelling) for spelling in found.counts}
    named = numbered(source, found, read_classes(options.classes)) if options.classes else {}
    return renamed(source, found, named | parse_label_map(options.label_map))


def with_corrections(
    source: Source, options: TrainOptions | ConvertOptions, model: ModelInfo | None = None
) -> Source:
    """Lay --corrections over the source's labels. `model` may know other spellings of them."""
    if not options.corrections:
        return source
    if not source.schema.has_label_names:
        raise UserError(
            f"--corrections is for classes, several labels and tags, but the task here is "
            f"{source.task}. Leave it out, or choose another --task."
        )
    return corrected(source, options.corrections, names_for(source, survey(source), options, model))


def open_training_data(
    data: Data, options: TrainOptions | ConvertOptions, start: str | None = None
) -> Source:
    """Open the training data, infer its task, and apply any corrections.

    `start` names the model whose head is kept. The columns that it was trained on are tried first.
    """
    return with_corrections(_open_for_task(data, options, start), options)


def _open_for_task(data: Data, options: TrainOptions | ConvertOptions, start: str | None) -> Source:
    given, earlier, task = Columns(options.text, options.label), Columns(), str(options.task)
    earlier_task = None
    if start:
        path = place_of(start)
        earlier, earlier_task = trained_columns(path), (read_run(path) or {}).get("task")
    if earlier_task in SEARCH_TASKS and task != earlier_task:  # its head is not kept
        earlier = Columns()
    source = open_source(data, given, earlier, task=task, hints=options.hints)
    if task != "auto" or source.task != "classify":
        return source
    # The task was chosen by the first rows. Now all the labels are known.
    counts, column = survey(source).counts, quoted(source.columns.label)
    task = kind_of_labels(counts, f"{source.name}: the column {column}")
    # A part of multi-label data, or of scores, may by itself look like classes.
    if earlier.label == source.columns.label and earlier_task in ("multilabel", "regress"):
        task = earlier_task
    if task == "classify":
        return source
    return open_source(data, given, earlier, task=task, hints=options.hints)
