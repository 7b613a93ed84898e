"""`snugfit check`: a dry run of `train`, which validates the data and estimates the time."""

from functools import partial
from typing import Any

import numpy as np

from snugfit.core.console import noting_warnings
from snugfit.core.samples import first_rows
from snugfit.data.dataset.pool import spread_sample
from snugfit.data.files.finding import Data
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs import defaults
from snugfit.jobs.finetune.inputs import Inputs, check_inputs
from snugfit.jobs.finetune.starts import has_gpu
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.parsing import PathLike, parse_with_eval
from snugfit.jobs.preparation.stores import report_cut
from snugfit.jobs.results import CheckResult, Sizes
from snugfit.launch.launcher import LocalLauncher
from snugfit.tasks.registry import new_task

_SAMPLE_ROWS = 2000


@takes(TrainOptions)
def check(
    data: Data, *, eval: Data | None = None, config: PathLike | None = None, **options: Any
) -> CheckResult:
    """Read data as `train` would, and say what was understood and what is wrong with it.

    The arguments are those of `train`, without `out`.

    Raises:
        UserError: For whatever would stop `train` before its first step.
    """
    settings, eval = parse_with_eval(TrainOptions, {"eval": eval, **options}, config)
    on_gpu = partial(has_gpu, settings, LocalLauncher(settings.device))
    with noting_warnings() as warnings:
        inputs = check_inputs(data, eval, settings, on_gpu, None)
        with inputs.audited():
            sizes = _sizes(inputs, settings)
    source, found = inputs.rows.source, inputs.rows.found
    return CheckResult(
        task=source.task,
        format=source.tables[0][0].format,
        text=list(source.columns.text),
        label=list(source.columns.labels),
        rows=found.rows,
        eval_rows=len(inputs.eval_rows),
        labels=inputs.rows.label_counts,
        **sizes,
        warnings=warnings,
    )


def _sizes(inputs: Inputs, options: TrainOptions) -> Sizes:
    """Estimate the token lengths and the training time from a sample of the rows."""
    from snugfit.jobs.training.costs import Cost, training_speed
    from snugfit.models.loading import load_config, load_tokenizer

    rows, config = inputs.rows, load_config(inputs.model)
    hf_tokenizer = load_tokenizer(inputs.tokenizer, config, rows.source.schema.is_per_word)
    length = defaults.training_length(options, config, hf_tokenizer, rows)
    size = len(first_rows(rows, _SAMPLE_ROWS))
    sample = list(spread_sample(rows, len(rows), size, seed=0))
    task = new_task(inputs.task, rows.labels, config).with_settings(vars(options))
    task = task.with_overlap(defaults.overlap(options, length))
    examples = task.encode(sample, Tokenizer(hf_tokenizer, length))
    whole = Tokenizer(hf_tokenizer, 1 << 20).encode([row.texts for row in sample])["tokens"].lengths
    cut = int(examples["cut"].values.sum()) if "cut" in examples.columns else 0
    report_cut(cut, len(sample), length, "sampled rows", task)

    count = round(len(rows) * len(examples) / len(sample))
    hparams = defaults.choose_hyperparameters(options, config, length, inputs.sizes(count))
    written = len(examples["targets"].values) if "targets" in examples.columns else 0
    sequences = len(examples["windows"].values) if "windows" in examples.columns else len(examples)
    cost = Cost.of(config, (examples.tokens + written) / sequences, training_speed(options))
    cost = cost._replace(row=cost.row * sequences / len(examples))
    seconds = cost.training(hparams.steps, min(hparams.batch_size, count), written / len(examples))
    shown = {"median": 0.5, "p95": 0.95, "longest": 1}
    return {
        "tokens": {name: round(float(np.quantile(whole, q))) for name, q in shown.items()},
        "max_length": length,
        "cut_share": cut / len(sample),
        "steps": hparams.steps,
        "minutes": round((seconds + hparams.warm_start_rows * cost.row) / 60, 1),
    }
