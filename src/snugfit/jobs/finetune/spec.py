"""Fine-tuning set-up before any worker starts: tokenizing, and resolving every default."""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np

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
from snugfit.jobs.preparation.stores import tokenize_rows
from snugfit.jobs.run_folder import RunFolder, defining, new_manifest
from snugfit.jobs.training import setup
from snugfit.jobs.training.spec import JobSpec, from_json, to_json
from snugfit.jobs.training.staging import InputStager
from snugfit.models.loading import load_config, load_tokenizer
from snugfit.tasks.registry import new_task
from snugfit.tasks.supervised.classify import balanced_weights
from snugfit.tasks.task import Supervised

_FITTED_ROWS = 1_000_000  # the most that a length limit is drawn from


def make_spec(
    inputs: Inputs, options: TrainOptions, folder: RunFolder, stager: InputStager
) -> JobSpec:
    setup.check_device(options)
    config, rows, held_out = load_config(inputs.model), inputs.rows, inputs.eval_rows
    hf_tokenizer = load_tokenizer(inputs.tokenizer, config, rows.source.schema.is_per_word)
    earlier = folder.earlier(options)
    if earlier:
        length = earlier["settings"]["max_length"]
    else:
        length = defaults.training_length(options, config, hf_tokenizer, rows)

    task = _choose_task(inputs, options, config)
    store = tokenize_rows(rows, task, WordTokenizer(hf_tokenizer, length))
    if earlier:
        hparams = from_json(Hyperparameters, earlier["settings"])
    else:
        pairs, new_head = len(rows.source.columns.text) > 1, not inputs.continued
        held_out_rows = len(held_out) if inputs.eval_share else 0
        sizes = defaults.DataSizes(len(store), len(rows.labels), pairs, held_out_rows, inputs.task)
        hparams = defaults.choose_hyperparameters(options, config, length, sizes, new_head)
    sample = store.chunks(sample_rows(len(store), _FITTED_ROWS, seed=0))
    task = task.fitted(rows.found, sample).with_settings(vars(options))

    model, tokenizer = stager.model_and_tokenizer(inputs.model, inputs.tokenizer)
    found = rows.label_counts
    counts = np.array([found.get(label, 0) for label in rows.labels])
    payload = FinetunePayload(
        model=model,
        tokenizer=tokenizer,
        store=stager.cached(store.folder),
        held_out=stager.cached(keep(held_out).folder) if held_out else None,
        rows=len(rows),
        eval_rows=len(held_out),
        halves=held_out.source.halves,
        sample=[] if held_out else _sample(rows, task.check_rows),
        task=to_json(task),
        labels=rows.labels,
        keeps_head=bool(inputs.continued),
        head_bias=task.initial_bias(counts, rows.found.rows),
    )
    manifest = earlier or _manifest(inputs, options, task, hparams)
    return JobSpec(address(folder.path), to_json(options), manifest, to_json(payload))


def _choose_task(inputs: Inputs, options: TrainOptions, config: Any) -> Supervised:
    task = new_task(inputs.task, inputs.rows.labels, config)
    if options.class_weights == "balanced":
        task = task.replace(class_weights=balanced_weights(inputs.rows.counts), metric="macro_f1")
    metric = options.metric or inputs.rows.source.metric
    task = task.replace(metric=metric) if metric else task
    task = task.with_settings(inputs.continued.decoding if inputs.continued else {})
    return task.with_settings(vars(options))


def _sample(rows: Labelled, count: int) -> list[Any]:
    """Take evenly spaced training rows, on which to notice a collapse."""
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
