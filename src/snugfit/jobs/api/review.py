"""`snugfit review`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, listed
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.near_duplicates import conflicting_pairs
from snugfit.data.dataset.splits import training_split
from snugfit.data.files.finding import Data
from snugfit.data.readers.sheet import TASKS, TEXTS
from snugfit.data.schema.rows import Row, write_texts
from snugfit.data.schema.tags import OUTSIDE
from snugfit.jobs.finetune.rows import checked_rows, open_training_data
from snugfit.jobs.finetune.starts import choose_start, has_gpu, need_of
from snugfit.jobs.keywords import takes
from snugfit.jobs.labelling.sheets import sheet_path, write_sheet
from snugfit.jobs.labelling.targets import Targets
from snugfit.jobs.options import ReviewOptions
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.results import Confusion, Duplicate, ReviewResult
from snugfit.jobs.run_folder import trained_columns
from snugfit.launch.launcher import LocalLauncher
from snugfit.models.hub import ModelFolder, locate
from snugfit.tasks.task import rounded

_USUAL_COUNT, _MOST_PAIRS = 1000, 100
_MOST_DOUBTFUL = 0.3  # the share of rows beyond which the model is more at fault than the labels
_FEWEST_ROWS = 3  # of a class, for the others to vouch for one
_LEAST_SHARE, _LEAST_MISTAKES = 0.2, 5  # for two classes to be named; chance gives a share of 0.5


@takes(ReviewOptions)
def review(
    data: Data, *, out: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> ReviewResult:
    """Find the labels that are likely wrong, by predicting each row from all the others.

    Args:
        data: As for `train`, with classes, several labels or tags. It is never changed.
        out: Also write the rows to this .csv, .xlsx or .jsonl file. Edit its labels, and give it
            to `train` as `corrections`.
        options: The flags of `snugfit review`, such as `count=200`.
    """
    settings = parse(ReviewOptions, with_config(options, config))
    inputs = [data, *settings.corrections]
    path = None if out is None else sheet_path(out, inputs, settings.overwrite)
    rows = _open(data, settings)
    source, folder, targets = rows.source, _find_model(rows, settings), Targets.of_rows(rows)

    from snugfit.jobs.labelling.doubts import find_doubts
    from snugfit.jobs.labelling.features import load_encoder

    encoder = load_encoder(folder, len(source.columns.text), targets.is_tags, settings)
    found = find_doubts(rows, targets, encoder, settings.count or _USUAL_COUNT)
    if found.doubtful > _MOST_DOUBTFUL * len(rows):
        log.warning(
            f"{folder.name} predicts these labels poorly without fine-tuning, so most rows that it "
            "doubts will be right. Check the first few, and stop when they are."
        )
    duplicates, duplicate_count = _duplicates(rows, targets)
    source.check_unchanged()
    # `row` counts on through several files, so each row also says where it is in its own.
    columns = ["row", *TEXTS[: len(source.columns.text)], "label", "suggested", "score"]
    columns += ["place"] * (len(source.tables) > 1)
    worst = [
        _shown(int(row.id), row, rows, targets)
        | {"suggested": targets.suggested_cell(row, suggested), "score": rounded(score)}
        for score, row, suggested in found.worst
        if settings.count or score > 0.5
    ]
    worst = [{name: each[name] for name in columns} for each in worst]
    if path:
        write_sheet(path, columns, worst, targets.names, source.task == "classify")
    return ReviewResult(
        task=source.task,
        model=folder.name,
        reviewed=len(rows),
        doubtful=found.doubtful,
        rows=worst,
        duplicates=duplicates,
        duplicate_count=duplicate_count,
        confusions=_confusions(found.confusion, targets),
    )


def _open(data: Data, options: ReviewOptions) -> Labelled:
    source = open_training_data(training_split(data)[0], options)
    if source.task not in TASKS:
        raise UserError(
            f"review is for classes, several labels and tags, but the task of {source.name} is "
            f"{source.task}. If its labels are classes, pass --task classify."
        )
    rows = checked_rows(source, None, options)
    rare = [label for label, count in rows.label_counts.items() if 0 < count < _FEWEST_ROWS]
    if rare and not source.schema.is_per_word:
        log.warning(
            f"Fewer than {_FEWEST_ROWS} rows have {'each of ' * (len(rare) > 1)}{listed(rare, 6)}. "
            "Those rows will look doubtful, right or wrong."
        )
    return rows


def _find_model(rows: Labelled, options: ReviewOptions) -> ModelFolder:
    if options.model in (None, "auto"):
        return choose_start(need_of(rows, has_gpu(options, LocalLauncher(options.device))))
    folder = locate(str(options.model), allow_pickle=options.allow_pickle)
    if trained_columns(folder.path).text:
        log.warning(
            f"{folder.name} is fine-tuned. If it learnt from these rows, it has learnt their wrong "
            "labels too, and will hide them."
        )
    return folder


def _shown(place: int, row: Row, rows: Labelled, targets: Targets) -> dict[str, Any]:
    where = rows.source.place(row.table, row.number)
    return {"row": place, **write_texts(row), "label": targets.cell(row), "place": where}


def _duplicates(rows: Labelled, targets: Targets) -> tuple[list[Duplicate], int]:
    def entries() -> Iterator[tuple[int, tuple[str, ...], str]]:
        with progress("Comparing", len(rows), "rows") as advance:
            for place, row in rows.numbered():
                advance(1)
                yield place, row.texts, targets.identity(row)

    pairs, count = conflicting_pairs(entries(), _MOST_PAIRS)
    wanted = {place for pair in pairs for place in (pair.first, pair.second)}
    numbered = rows.numbered() if wanted else ()
    shown = {n: _shown(n, row, rows, targets) for n, row in numbered if n in wanted}
    found = [Duplicate(rows=[shown[a], shown[b]], similarity=rounded(x)) for x, a, b in pairs]
    return found, count


def _confusions(counts: Counter[tuple[int, int]], targets: Targets) -> list[Confusion]:
    """Find the pairs of labels that are each taken for the other, on average, for a large share."""
    totals = Counter[int]()
    for (own, _), count in counts.items():
        totals[own] += count

    def rate(own: int, other: int) -> float:
        return counts[own, other] / max(totals[own], 1)

    found = []
    for one, other in sorted({(min(pair), max(pair)) for pair in counts if pair[0] != pair[1]}):
        names = [targets.names[one], targets.names[other]]
        mistakes = counts[one, other] + counts[other, one]
        share = (rate(one, other) + rate(other, one)) / 2
        is_missed = targets.marks_entities and OUTSIDE in names
        if share >= _LEAST_SHARE and mistakes >= _LEAST_MISTAKES and not is_missed:
            found.append(Confusion(labels=names, mistakes=mistakes, share=rounded(share)))
    return sorted(found, key=lambda each: -each["share"])[:_MOST_PAIRS]
