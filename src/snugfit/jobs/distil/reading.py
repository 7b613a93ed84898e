"""Opening a student's data, in which any row, or every row, may lack a label."""

from dataclasses import replace
from itertools import islice

from snugfit.core.console import log
from snugfit.core.errors import UserError, quoted
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.labels import label_key, match_labels
from snugfit.data.dataset.pool import Pool, as_table, open_pool
from snugfit.data.dataset.source import Source, open_source, sample_of
from snugfit.data.dataset.survey import DatasetStats, report, report_bad_rows, survey
from snugfit.data.files.file_table import Malformed, Table
from snugfit.data.files.finding import Data
from snugfit.data.readers.plain_tables import LabelledLines
from snugfit.data.schema.columns import LABEL_NAMES, Columns, plain_name
from snugfit.data.schema.rows import Row
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs.finetune.rows import names_for, with_corrections
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import TrainOptions

_SAMPLE_ROWS = 200
_ADVICE = "Fix the label, rename it with --label-map OLD=NEW, or remove the column of labels."


def open_rows(data: Data, teacher: ModelInfo, options: TrainOptions) -> tuple[Labelled, list[Pool]]:
    """Return the labelled rows under the teacher's labels, and a pool of any others."""
    data = as_table(data)
    try:
        source = _open(data, teacher, options, labelled=True)
    except UserError:
        if options.label:
            raise
        source = _open(data, teacher, options)
        if _has_label_column(source.tables[0][0], source, teacher):
            raise
        return _unlabelled(source, teacher, options)
    if not _has_labels(source, teacher, options):
        return _unlabelled(_open(data, teacher, options), teacher, options)

    source = with_corrections(source, options, teacher)
    found = survey(source)
    report(
        source, replace(found, notes={k: n for k, n in found.notes.items() if k != "unlabelled"})
    )
    names, whose = names_for(source, found, options, teacher), f"those of {teacher.folder.name}"
    names = match_labels(source, found, names, teacher.labels, whose, _ADVICE, teacher.has_ids)
    pools = [Pool.of(source, may_be_empty=True)] if "unlabelled" in found.notes else []
    return Labelled.of(source, found, teacher.labels, names), [x for x in pools if x.count]


def open_unlabeled(data: Data, like: Source, options: TrainOptions) -> Pool:
    """Open --unlabeled. For an embedding model it is one column of texts, of any kind."""
    columns = Columns(like.columns.text[:1]) if like.task == "embed" else like.columns
    return open_pool(as_table(data), Columns(), columns, like.task, options.hints)[0]


def _open(data: Data, teacher: ModelInfo, options: TrainOptions, labelled: bool = False) -> Source:
    given, task = Columns(options.text, options.label if labelled else None), str(teacher.task)
    return open_source(
        data, given, teacher.columns, task=task, hints=options.hints, labelled=labelled
    )


def _unlabelled(
    source: Source, teacher: ModelInfo, options: TrainOptions
) -> tuple[Labelled, list[Pool]]:
    first, *later = (table for table, _ in source.tables)
    labelled = next((table for table in later if _has_label_column(table, source, teacher)), None)
    if labelled and not _has_label_column(first, source, teacher):
        raise UserError(
            f"{labelled.name} has labels, but {first.name} has none. Give the labelled files as "
            "the data, and the others to --unlabeled."
        )
    if options.corrections:
        raise UserError(f"{source.name} has no labels to correct. Leave --corrections out.")
    report_bad_rows(source)
    return Labelled.of(source, DatasetStats(), teacher.labels, {}), [Pool.of(source)]


def _is_named_label(column: str | None, teacher: ModelInfo) -> bool:
    known = {name for name in teacher.columns.labels if not name.isdecimal()}
    return plain_name(column or "") in LABEL_NAMES[0] | set(map(plain_name, known))


def _has_label_column(table: Table, source: Source, teacher: ModelInfo) -> bool:
    sample = sample_of(table, source.skips)
    return any(_is_named_label(name, teacher) and sample.values(name) for name in sample.columns)


def _has_labels(source: Source, teacher: ModelInfo, options: TrainOptions) -> bool:
    """Whether the label column holds labels, unlike the authors or first words that it may be."""
    is_lines = isinstance(source.tables[0][0], LabelledLines) and not options.layout
    if source.task in SEARCH_TASKS:
        return not is_lines
    entries = (row for *_, row in source.entries())
    filled = (row for row in entries if isinstance(row, Malformed) or row.label is not None)
    if not (sample := list(islice(filled, _SAMPLE_ROWS))):
        return False
    is_named = _is_named_label(source.columns.label, teacher) and not is_lines
    if is_named or options.label or options.label_map or options.classes:
        return True

    ids = map(str, range(len(teacher.labels) * teacher.has_ids))
    known = set(map(label_key, [*teacher.labels, *teacher.spellings, *ids]))

    def fits(row: Row | Malformed) -> bool:
        if isinstance(row, Malformed) or not source.schema.has_label_names:
            return isinstance(row, Row)
        labels = [row.label] if isinstance(row.label, str) else row.label
        return not labels or not known.isdisjoint(map(label_key, labels))

    if not (has_labels := sum(map(fits, sample)) > len(sample) / 2) and not is_lines:
        log.warning(
            f"The column {quoted(source.columns.label)} of {source.name} does not hold the "
            "teacher's labels, so every row is taken as unlabelled. To use it, pass --label and "
            "--label-map."
        )
    return has_labels
