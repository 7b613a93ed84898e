"""What is done once before any worker fine-tunes: tokenizing, and making every choice."""

from dataclasses import asdict, fields, replace
from itertools import islice
from typing import Any

from snugfit.core.places import address
from snugfit.data.dataset.cached_rows import keep
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.tokens.plan import sample_rows
from snugfit.data.tokens.word_tokenizer import WordTokenizer
from snugfit.jobs import defaults
from snugfit.jobs.defaults import Hyperparameters
from snugfit.jobs.finetune.inputs import Inputs
from snugfit.jobs.finetune.worker import FinetunePayload
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.preparation.stores import store_of
from snugfit.jobs.run_folder import RunFolder, defining, new_manifest
from snugfit.jobs.tasks import changed, new_task, with_settings
from snugfit.jobs.training import heads, setup
from snugfit.jobs.training.spec import JobSpec, plain
from snugfit.jobs.training.staging import InputStager
from snugfit.models.loading import load_config, load_tokenizer
from snugfit.tasks.supervised.classify import balanced_weights
from snugfit.tasks.task import Supervised

_CHECK_ROWS = 128
_FITTED_ROWS = 1_000_000  # the most that a length limit is drawn from


def make_spec(
    inputs: Inputs, options: TrainOptions, folder: RunFolder, stager: InputStager
) -> JobSpec:
    setup.check_device(options)
    config, rows, held = load_config(inputs.model), inputs.rows, inputs.eval_rows
    stock = load_tokenizer(inputs.tokenizer, config, for_words=inputs.task == "tag")
    earlier = folder.earlier(options)
    settled = earlier["settings"] if earlier else {}
    length = settled.get("max_length") or defaults.training_length(options, config, stock, rows)

    task = _choose_task(inputs, options, config)
    store = store_of(rows, task, WordTokenizer(stock, length))
    if earlier:
        hparams = Hyperparameters(
            **{field.name: settled[field.name] for field in fields(Hyperparameters)}
        )
    else:
        pairs, held_out = len(rows.source.columns.text) > 1, len(held) if inputs.eval_share else 0
        shape = defaults.DataSizes(len(store), len(rows.labels), pairs, held_out, inputs.task)
        hparams = defaults.choose_hyperparameters(
            options, config, length, shape, not inputs.continued
        )
    sample = store.chunks(sample_rows(len(store), _FITTED_ROWS, seed=0))
    task = with_settings(task.fitted(rows.found, sample), vars(options))

    model, has_own = stager.model(inputs.model), inputs.tokenizer != inputs.model
    payload = FinetunePayload(
        model=model,
        tokenizer=stager.model(inputs.tokenizer, weights=False) if has_own else model,
        store=stager.cached(store.folder),
        held=stager.cached(keep(held).folder) if held else None,
        rows=len(rows),
        eval_rows=len(held),
        halves=held.source.halves,
        sample=[] if held else _sample(rows),
        task=plain(task),
        labels=rows.labels,
        keeps_head=bool(inputs.continued),
        head_bias=heads.frequencies(rows) if inputs.task in ("multilabel", "tag") else None,
    )
    manifest = earlier or _manifest(inputs, options, task, hparams)
    return JobSpec(address(folder.path), plain(options), manifest, plain(payload))


def _choose_task(inputs: Inputs, options: TrainOptions, config: Any) -> Supervised:
    task = new_task(inputs.task, inputs.rows.labels, config)
    if options.class_weights == "balanced":
        task = changed(task, class_weights=balanced_weights(inputs.rows.counts), metric="macro_f1")
    metric = options.metric or inputs.rows.source.metric
    task = changed(task, metric=metric) if metric else task
    task = with_settings(task, inputs.continued.decoding if inputs.continued else {})
    return with_settings(task, vars(options))


def _sample(rows: Labelled) -> list[Any]:
    """Enough training rows to notice a collapse. Only a few where there is none to notice."""
    count = 4 if rows.source.task in ("qa", "seq2seq") else _CHECK_ROWS
    stride = max(min(len(rows), 100_000) // count, 1)
    return list(islice(rows, 0, stride * count, stride))


def _manifest(
    inputs: Inputs, options: TrainOptions, task: Supervised, hparams: Hyperparameters
) -> dict[str, Any]:
    given = defining(replace(options, model=inputs.model_name))
    choices = {"task": inputs.task, "metric": task.metric, "eval_share": inputs.eval_share}
    choices |= {"model": inputs.model.name, **asdict(inputs.rows.source.columns)}
    renamed = {old: new for old, new in inputs.rows.names.items() if old != new}
    return new_manifest(
        task=inputs.task,
        options=given,
        settings=given | choices | asdict(hparams),
        spellings=(inputs.continued.spellings if inputs.continued else {}) | renamed,
        fingerprints=inputs.fingerprints,
        model_revision=inputs.model.revision,
    )
