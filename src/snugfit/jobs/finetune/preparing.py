"""One start's preparation: its tokens, its task and its hyperparameters."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np

from snugfit.core.console import log
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.plan import sample_rows
from snugfit.data.tokens.store import Store
from snugfit.data.tokens.word_tokenizer import WordTokenizer
from snugfit.jobs import defaults
from snugfit.jobs.defaults import Hyperparameters
from snugfit.jobs.finetune.inputs import Inputs
from snugfit.jobs.finetune.parts import StartPayload
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.preparation.misfits import report_misfits
from snugfit.jobs.preparation.stores import tokenize_cached, tokenize_rows
from snugfit.jobs.training.spec import from_json, to_json
from snugfit.jobs.training.staging import InputStager
from snugfit.models.loading import load_config, load_tokenizer
from snugfit.models.starts import SIMILARITY
from snugfit.tasks.registry import new_task
from snugfit.tasks.supervised.classify import balanced_weights
from snugfit.tasks.task import Supervised

_LONG_TOKENS, _FEW_ROWS = 256, 2000
_FITTED_ROWS = 1_000_000  # the most that a length limit is drawn from


class DerivedRows(Protocol):
    """Rows to train on in place of the inputs' own: `SearchRows`, or a student's."""

    @property
    def fingerprint(self) -> str: ...

    def suited(self, task: Supervised, options: TrainOptions) -> Supervised:
        """Return the task as it must be to train on these rows."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Row]: ...


@dataclass(frozen=True)
class Prepared:
    inputs: Inputs
    config: Any
    store: Store
    task: Supervised
    hparams: Hyperparameters
    pools_mean: bool
    derived: DerivedRows | None

    @property
    def settings(self) -> dict[str, Any]:
        """The choices that a resumed run must repeat."""
        pooling, overlap = "mean" if self.pools_mean else None, self.task.settings.get("overlap")
        return asdict(self.hparams) | {"pooling": pooling, "overlap": overlap}

    def staged(self, stager: InputStager) -> StartPayload:
        inputs, found = self.inputs, self.inputs.rows.label_counts
        model, tokenizer = stager.model_and_tokenizer(inputs.model, inputs.tokenizer)
        counts = np.array([found.get(label, 0) for label in inputs.rows.labels])
        return StartPayload(
            model=model,
            tokenizer=tokenizer,
            store=stager.cached(self.store.folder),
            task_name=inputs.task,
            task=to_json(self.task),
            hparams=self.settings,
            labels=inputs.rows.labels,
            keeps_head=bool(inputs.continued),
            known_labels=len(inputs.continued.labels) if inputs.continued else 0,
            head_bias=self.task.initial_bias(counts, inputs.rows.found.rows),
        )


def prepare(
    inputs: Inputs,
    options: TrainOptions,
    earlier: dict[str, Any] | None,
    derived: DerivedRows | None,
) -> Prepared:
    """Tokenize the rows, and resolve the defaults unless a resumed run has `earlier` settings."""
    config, rows = load_config(inputs.model, options.keep_layers), inputs.rows
    hf_tokenizer = load_tokenizer(inputs.tokenizer, config, rows.source.schema.is_per_word)
    if earlier:
        length, overlap = earlier["max_length"], earlier.get("overlap")
    else:
        length = defaults.training_length(options, config, hf_tokenizer, rows, inputs.own_length)
        overlap = defaults.overlap(options)

    task = _choose_task(inputs, options, config).with_overlap(overlap)
    tokenizer = WordTokenizer(hf_tokenizer, length)
    report_misfits(rows, inputs.eval_rows, tokenizer)
    if derived:
        task = derived.suited(task, options)
        store = tokenize_cached(derived, len(derived), derived.fingerprint, task, tokenizer)
    else:
        store = tokenize_rows(rows, task, tokenizer)
    if earlier:
        hparams, pools_mean = from_json(Hyperparameters, earlier), bool(earlier.get("pooling"))
    else:
        hparams = defaults.choose_hyperparameters(options, config, length, inputs.sizes(len(store)))
        pools_mean = _pools_mean(inputs, options, store)
    sample = store.chunks(sample_rows(len(store), _FITTED_ROWS, seed=0))
    task = task.fitted(rows.found, sample).with_settings(vars(options))
    return Prepared(inputs, config, store, task, hparams, pools_mean, derived)


def _choose_task(inputs: Inputs, options: TrainOptions, config: Any) -> Supervised:
    task = new_task(inputs.task, inputs.rows.labels, config)
    if options.class_weights == "balanced":
        task = task.replace(class_weights=balanced_weights(inputs.rows.counts), metric="macro_f1")
    if absent := inputs.absent_classes:
        task = task.replace(absent=tuple(absent))
        log.warning(
            f"The data has no rows of {len(absent):,} of the model's classes, so its scores say "
            "nothing of those, and by default only the new classes' weights are fitted. To "
            "fine-tune too, include rows of every class."
        )
    metric = options.metric or inputs.rows.source.metric
    task = task.replace(metric=metric) if metric else task
    task = task.with_settings(inputs.continued.decoding if inputs.continued else {})
    return task.with_settings(vars(options))


def _pools_mean(inputs: Inputs, options: TrainOptions, store: Store) -> bool:
    """Return whether a similarity model is to be read through the mean that it was trained with.

    On the six-layer English one that adds a sixth to the time, so it takes a --budget and few
    rows, or texts so long that the first token stands poorly for them. LoRA would adapt the layer
    that averages.
    """
    need, start = inputs.need, inputs.start
    if not (need and start) or options.lora:
        return False
    is_long = store.tokens > _LONG_TOKENS * len(store)
    is_worth_it = (
        start.is_multilingual or is_long or bool(options.budget and len(store) < _FEW_ROWS)
    )
    return need.kind == "single texts" and start.trained_on == SIMILARITY and is_worth_it
