"""The inputs of a fine-tuning run, checked as far as they can be without importing torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, listed, quoted
from snugfit.core.files import fingerprint
from snugfit.core.places import place_of
from snugfit.data.dataset.audit import auditing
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
from snugfit.data.dataset.splits import scoring_split, training_split
from snugfit.data.dataset.survey import DatasetStats, report, survey
from snugfit.data.files.finding import Data
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.label_kinds import kind_of_labels
from snugfit.jobs import defaults
from snugfit.jobs.finetune.continuing import added_classes, kept_by_auto, kept_head
from snugfit.jobs.finetune.starts import Need, choose_start, need_of
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import ConvertOptions, LabelOptions, TrainOptions
from snugfit.jobs.run_folder import RunFolder, read_run, trained_columns
from snugfit.models.hub import PRESETS, ModelFolder, locate
from snugfit.models.starts import INFERENCE, QUESTIONS, Start, start_named
from snugfit.tasks.registry import TASKS, refuse_foreign_options

_EARLIER_DEFAULTS = "fast", "google-t5/t5-small"  # of runs from before --model auto


@dataclass(frozen=True)
class Inputs:
    """The data and the model of a fine-tuning run, checked but not yet loaded.

    Attributes:
        model_name: The value of --model, or the start that auto chose.
        is_auto: Whether it chose.
        need: What it chose by; None if it did so in an earlier start of the run.
        continued: The starting model, if its head is kept.
        eval_rows: The validation rows, of which there may be none.
    """

    model_name: str
    is_auto: bool
    need: Need | None
    model: ModelFolder
    tokenizer: ModelFolder
    continued: ModelInfo | None
    rows: Labelled
    eval_rows: Labelled
    eval_share: float
    fingerprints: dict[str, str | None]

    @property
    def task(self) -> str:
        return self.rows.source.task

    @property
    def start(self) -> Start | None:
        return start_named(self.model.name)

    @property
    def adds_classes(self) -> bool:
        return bool(self.continued and len(self.rows.labels) > len(self.continued.labels))

    @property
    def absent_classes(self) -> list[int]:
        """Of a model that gains classes, the old ones that have no row to train on."""
        return [n for n, count in enumerate(self.rows.counts) if self.adds_classes and not count]

    def starting_from(self, model: ModelFolder, options: TrainOptions) -> Self:
        """Return the same data with another of the starts that auto chooses from."""
        continued = kept_by_auto(model, self.rows, options)
        return replace(self, model=model, tokenizer=model, continued=continued)

    def sizes(self, examples: int) -> defaults.DataSizes:
        """Return the facts that the defaults depend on, if the rows make so many examples."""
        trained_on = self.start and self.start.trained_on
        return defaults.DataSizes(
            rows=examples,
            labels=len(self.rows.labels),
            pairs=len(self.rows.source.columns.text) > 1 and trained_on != INFERENCE,
            held_out_rows=len(self.eval_rows) if self.eval_share else 0,
            task=self.task,
            new_head=not self.continued,
            adds_classes=self.adds_classes,
            lacks_classes=bool(self.absent_classes),
            knows_task=bool(self.continued) and trained_on in (INFERENCE, QUESTIONS),
        )

    def audited(self) -> AbstractContextManager[None]:
        is_english = not self.start.is_multilingual if self.start else self.model_name == "best"
        return auditing(self.rows, self.eval_rows, is_english)


def check_inputs(
    data: Data,
    eval: Data | None,
    options: TrainOptions,
    has_gpu: Callable[[], bool],
    folder: RunFolder | None,
) -> Inputs:
    """Read and check the data, and locate the model. `folder` is None for `snugfit check`."""
    data, dev = training_split(data)
    if eval is not None:
        eval = scoring_split(eval, "dev", "test")
    elif options.eval_share is None:
        eval = dev
    earlier = folder.earlier if folder else None
    name = _named_model(options, earlier)
    source = open_training_data(data, options, None if options.new_head else name)
    refuse_foreign_options(source.task, vars(options))
    if name is None and options.tokenizer:  # which would not fit whatever auto chose
        name = _EARLIER_DEFAULTS[TASKS[source.task].generates]
    is_auto = earlier.get("auto", False) if earlier else name is None
    # These bring no labels of their own, so bad data need not wait for a download.
    if is_plain := name is None or is_auto or name in PRESETS:
        rows, eval_rows, share = _split(checked_rows(source, None, options), eval, options, earlier)

    need = None
    if name is None:
        need = need_of(rows, has_gpu())
        model = choose_start(need)
    elif folder:
        model = folder.starting_model(name, options)
    else:
        model = locate(name, allow_pickle=options.allow_pickle)
    tokenizer = locate(options.tokenizer, weights=False) if options.tokenizer else model
    if is_plain:
        continued = kept_by_auto(model, rows, options)
    else:
        continued, rows = _labelled_for(model, source, options)
        rows, eval_rows, share = _split(rows, eval, options, earlier, continued)

    labels = f"{len(rows.labels)} labels ({listed(rows.labels, 4)})"
    log.info(
        f"{TASKS[source.task].summary.format(labels=labels)} (--task {source.task}): "
        f"{counted(len(rows), 'row')} to train on, "
        f"{len(eval_rows):,} {'held out' if eval is None else 'more'} to validate on"
    )
    fingerprints = {
        "data": source.fingerprint,
        "eval": None if eval is None else eval_rows.source.fingerprint,
        "classes": options.classes and fingerprint(rows.names),
        "model": model.fingerprint(),
        "tokenizer": tokenizer.fingerprint(weights=False),
    }
    models = name or model.name, is_auto, need, model, tokenizer, continued
    return Inputs(*models, rows, eval_rows, share, fingerprints)


def _named_model(options: TrainOptions, earlier: dict[str, Any] | None) -> str | None:
    """Return the model that the user named or the run began with; None if auto is to choose."""
    if options.model not in (None, "auto"):
        return options.model
    if earlier and earlier.get("auto", earlier["options"]["model"] in _EARLIER_DEFAULTS):
        return str(earlier["options"]["model"])
    return None


def _split(
    rows: Labelled,
    eval: Data | None,
    options: TrainOptions,
    earlier: dict[str, Any] | None,
    continued: ModelInfo | None = None,
) -> tuple[Labelled, Labelled, float]:
    """Return the training rows, the validation rows, and the share that is held out."""
    _check_metric(rows, options)
    if earlier and "auto" not in earlier:  # such a run trains only on each word's first token
        rows = rows.tagged_by_word(keeps_labels=bool(continued))
    share = options.eval_share or 0.0
    if eval is not None:
        return rows, _validation_rows(eval, rows, options, continued), share
    if options.eval_share is None:
        share = earlier["settings"]["eval_share"] if earlier else defaults.eval_share(len(rows))
    return *rows.split(share), share


def _labelled_for(
    model: ModelFolder, source: Source, options: TrainOptions
) -> tuple[ModelInfo | None, Labelled]:
    """Check the rows for a model that the user named, and return its details if its head stays."""
    continued = kept_head(model, source.task, options)
    if not continued:
        return None, checked_rows(source, None, options)
    names = names_for(source, survey(source), options, continued)
    if start_named(model.name) and set(names.values()) - set(continued.labels):
        log.info(f"The head of {model.name} has other labels, so it gets a new one.")
        return None, checked_rows(source, None, options)
    labels = continued.labels + added_classes(source, names, continued)
    advice = "Fix the label, or pass --new-head to learn the labels of this data instead."
    whose = f"those of {model.name}"
    return continued, checked_rows(source, labels, options, whose, advice, continued)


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
    names = names_for(source, found, options, model)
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


def open_training_data(
    data: Data, options: TrainOptions | ConvertOptions, start: str | None = None
) -> Source:
    """Open the training data, and infer its task.

    `start` names the model whose head is kept. The columns that it was trained on are tried first.
    """
    given, earlier, task = Columns(options.text, options.label), Columns(), str(options.task)
    earlier_task = None
    if start:
        path = place_of(start)
        earlier, earlier_task = trained_columns(path), (read_run(path) or {}).get("task")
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


def _check_metric(rows: Labelled, options: TrainOptions) -> None:
    task, choices = rows.source.task, list(TASKS[rows.source.task].kind.choices)
    if rows.source.schema.label == "class" and len(rows.labels) != 2 and "f1" in choices:
        choices.remove("f1")
    if options.metric not in (None, *choices):
        raise UserError(
            f"--metric {options.metric} is not one that {task} has here. Choose one of "
            f"{', '.join(choices)}."
        )


def _validation_rows(
    data: Data, rows: Labelled, options: TrainOptions, model: ModelInfo | None
) -> Labelled:
    given, source = Columns(options.text, options.label), rows.source
    other = open_source(data, given, source.columns, task=source.task, hints=options.hints)
    if other.fingerprint == source.fingerprint:
        log.warning("The --eval data is the training data, so its scores will flatter the model.")
    advice = "Fix the label, or add training rows that have it."
    return checked_rows(other, rows.labels, options, "the training labels", advice, model)
