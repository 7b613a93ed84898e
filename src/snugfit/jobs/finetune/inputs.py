"""The inputs of a fine-tuning run, checked as far as they can be without importing torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, listed
from snugfit.core.files import fingerprint
from snugfit.data.dataset.audit import auditing
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.source import Source, open_source
from snugfit.data.dataset.splits import scoring_split, training_split
from snugfit.data.files.finding import Data
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs import defaults
from snugfit.jobs.finetune.continuing import kept_by_auto, rows_for
from snugfit.jobs.finetune.rows import checked_rows, open_training_data
from snugfit.jobs.finetune.starts import Need, choose_start, need_of
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.run_folder import RunFolder
from snugfit.models.hub import MODULES, PRESETS, ModelFolder, locate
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

    @property
    def own_length(self) -> int | None:
        """An embedding model's own token limit."""
        return self.continued.decoding.get("max_length") if self.continued else None

    def starting_from(self, model: ModelFolder, options: TrainOptions) -> Self:
        """Return the same data with another of the starts that auto chooses from."""
        continued = kept_by_auto(model, self.rows, options)
        return replace(self, model=model, tokenizer=model, continued=continued)

    def sizes(self, examples: int) -> defaults.DataSizes:
        """Return the facts that the defaults depend on, if the rows make so many examples."""
        trained_on = self.start and self.start.trained_on
        searches = self.task == "rank" or (self.task == "embed" and MODULES in self.model.files())
        return defaults.DataSizes(
            rows=examples,
            labels=len(self.rows.labels),
            pairs=len(self.rows.source.columns.text) > 1 and trained_on != INFERENCE,
            held_out_rows=len(self.eval_rows) if self.eval_share else 0,
            task=self.task,
            new_head=not self.continued,
            adds_classes=self.adds_classes,
            lacks_classes=bool(self.absent_classes),
            knows_task=bool(self.continued) and (searches or trained_on in (INFERENCE, QUESTIONS)),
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
    data, eval = with_validation(data, eval, options)
    earlier = folder.earlier if folder else None
    name = named_model(options, earlier)
    source = open_training_data(data, options, None if options.new_head else name)
    refuse_foreign_options(source.task, vars(options))
    if name is None and options.tokenizer:  # which would not fit whatever auto chose
        name = _EARLIER_DEFAULTS[TASKS[source.task].generates]
    is_auto = earlier.get("auto", False) if earlier else name is None
    # These bring no labels of their own, so bad data need not wait for a download.
    if is_plain := name is None or is_auto or name in PRESETS or source.task in SEARCH_TASKS:
        rows, eval_rows, share = split(checked_rows(source, None, options), eval, options, earlier)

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
        continued, rows = rows_for(model, source, options, earlier)
        rows, eval_rows, share = split(rows, eval, options, earlier, continued)

    labels = f"{len(rows.labels)} labels ({listed(rows.labels, 4)})"
    log.info(
        f"{TASKS[source.task].summary.format(labels=labels)} (--task {source.task}): "
        f"{counted(len(rows), 'row')} to train on, "
        f"{len(eval_rows):,} {'held out' if eval is None else 'more'} to validate on"
    )
    fingerprints = {
        **data_fingerprints(source),
        "eval": None if eval is None else eval_rows.source.fingerprint,
        "classes": options.classes and fingerprint(rows.names),
        "model": model.fingerprint(),
        "tokenizer": tokenizer.fingerprint(weights=False),
    }
    models = name or model.name, is_auto, need, model, tokenizer, continued
    return Inputs(*models, rows, eval_rows, share, fingerprints)


def data_fingerprints(source: Source) -> dict[str, str | None]:
    """Hash the data and its corrections apart. A sheet that is only saved again hashes the same."""
    if not source.corrections:
        return {"data": source.fingerprint, "corrections": None}
    plain = replace(source, corrections={})
    return {"data": plain.fingerprint, "corrections": fingerprint(source.corrections)}


def with_validation(
    data: Data, eval: Data | None, options: TrainOptions
) -> tuple[Data, Data | None]:
    """Return the training data, and the validation data: the given one, or a folder's own."""
    data, dev = training_split(data)
    if eval is not None:
        return data, scoring_split(eval, "dev", "test")
    return data, dev if options.eval_share is None else None


def named_model(options: TrainOptions, earlier: dict[str, Any] | None) -> str | None:
    """Return the model that the user named or the run began with; None if auto is to choose."""
    if options.model not in (None, "auto"):
        return options.model
    if earlier and earlier.get("auto", earlier["options"]["model"] in _EARLIER_DEFAULTS):
        return str(earlier["options"]["model"])
    return None


def split(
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
