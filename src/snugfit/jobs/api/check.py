"""`snugfit check`: a dry run of `train`, which validates the data and estimates the time."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from snugfit.core.console import noting_warnings
from snugfit.core.samples import first_rows
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.pool import spread_sample
from snugfit.data.files.finding import Data
from snugfit.data.schema.tags import are_entity_tags, entities
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs import defaults
from snugfit.jobs.distil import inputs as distil
from snugfit.jobs.finetune.inputs import Inputs, check_inputs
from snugfit.jobs.finetune.search_rows import search_rows
from snugfit.jobs.finetune.starts import has_gpu
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.parsing import PathLike, parse_training
from snugfit.jobs.preparation.misfits import report_misfits
from snugfit.jobs.preparation.stores import report_cut
from snugfit.jobs.results import CheckResult, Sizes
from snugfit.launch.launcher import LocalLauncher
from snugfit.tasks.registry import new_task

_SAMPLE_ROWS = 2000


@takes(TrainOptions)
def check(
    data: Data,
    *,
    eval: Data | None = None,
    unlabeled: Data | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> CheckResult:
    """Read data as `train` would, and say what was understood and what is wrong with it.

    The arguments are those of `train`, without `out`.

    Raises:
        UserError: For whatever would stop `train` before its first step.
    """
    given = {"eval": eval, "unlabeled": unlabeled, **options}
    settings, unlabeled, eval = parse_training(given, config)
    on_gpu = partial(has_gpu, settings, LocalLauncher(settings.device))
    with noting_warnings() as warnings:
        if settings.teacher is None:
            inputs = check_inputs(data, eval, settings, on_gpu, None)
        else:
            inputs = distil.check_inputs(data, unlabeled, eval, settings, None)
        with inputs.audited():
            sizes = _sizes(inputs, settings)
    source, found = inputs.rows.source, inputs.rows.found
    types = _entities(inputs.rows)
    pools = inputs.pools if isinstance(inputs, distil.DistilInputs) else []
    return CheckResult(
        task=source.task,
        format=source.tables[0][0].format,
        text=list(source.columns.text),
        label=list(source.columns.labels),
        rows=found.rows,
        eval_rows=len(inputs.eval_rows),
        unlabeled_rows=sum(pool.count for pool in pools),
        labels=types if "spans" in found.notes else inputs.rows.label_counts,
        entities=types,
        model=inputs.model.name,
        **sizes,
        warnings=warnings,
    )


def _entities(rows: Labelled) -> dict[str, int]:
    if not (rows.source.schema.is_per_word and are_entity_tags(rows.labels)):
        return {}
    types = Counter(each.type for row, _ in rows.both_sides() for each in entities(row.label))
    return dict(sorted(types.items()))


def _sizes(inputs: Inputs, options: TrainOptions) -> Sizes:
    """Estimate the token lengths and the training time from a sample of the rows."""
    from snugfit.jobs.distil.rows import row_seconds, student_rows
    from snugfit.jobs.training.costs import Cost, training_speed
    from snugfit.models.loading import load_config, load_tokenizer

    rows, config = inputs.rows, load_config(inputs.model, options.keep_layers)
    hf_tokenizer = load_tokenizer(inputs.tokenizer, config, rows.source.schema.is_per_word)
    length = defaults.training_length(options, config, hf_tokenizer, rows, inputs.own_length)
    trained: Any
    speed, teaching = training_speed(options), 0.0
    if isinstance(inputs, distil.DistilInputs):
        trained = student_rows(inputs, options, sum(pool.count for pool in inputs.pools))
        teaching = len(trained) * row_seconds(inputs, options, speed)[0]
    else:  # BM25 mines as many negatives as a model, and sooner
        trained = search_rows(rows, options, None) or rows
    size = len(first_rows(trained, _SAMPLE_ROWS))
    sample = list(spread_sample(trained, len(trained), size, seed=0))
    task = new_task(inputs.task, rows.labels, config)
    if trained is not rows and inputs.continued:
        task = task.with_settings(inputs.continued.decoding)
    task = task.with_settings(vars(options)).with_overlap(defaults.overlap(options))
    task = task if trained is rows else trained.suited(task, options)
    tokenizer = Tokenizer(hf_tokenizer, length)
    examples = task.encode(sample, tokenizer)
    texts = [row.texts for row in sample]
    texts = [(text,) for row in texts for text in row] if inputs.task == "embed" else texts
    whole = Tokenizer(hf_tokenizer, 1 << 20).encode(texts)["tokens"].lengths
    none = np.zeros(len(examples), np.uint8)
    cut, cut_targets = (
        examples[name].values if name in examples.columns else none
        for name in ("cut", "cut_target")
    )
    report_cut(int(cut.sum()), len(sample), length, "sampled rows", task)
    report_misfits(rows, inputs.eval_rows, tokenizer)
    task.fitted(rows.found, [examples])  # for its warnings

    count = round(len(trained) * len(examples) / len(sample))
    hparams = defaults.choose_hyperparameters(options, config, length, inputs.sizes(count))
    written = len(examples["targets"].values) if "targets" in examples.columns else 0
    parts = examples.columns.get("windows") or examples.columns.get("lengths")
    sequences = len(parts.values if parts else examples)
    cost = Cost.of(config, (examples.tokens + written) / sequences, speed)
    cost = cost._replace(row=cost.row * sequences / len(examples))
    seconds = cost.training(hparams.steps, min(hparams.batch_size, count), written / len(examples))
    minutes = (teaching + seconds + hparams.warm_start_rows * cost.row) / 60
    shown = {"median": 0.5, "p95": 0.95, "longest": 1}
    return {
        "tokens": {name: round(float(np.quantile(whole, q))) for name, q in shown.items()},
        "max_length": length,
        "cut_share": int((cut | cut_targets).sum()) / len(sample),
        "steps": hparams.steps,
        "minutes": round(min(minutes, options.budget or minutes), 1),
    }
