"""`snugfit evaluate`."""

import time
from collections.abc import Iterator
from typing import Any

from snugfit.core.console import log, progress
from snugfit.core.errors import counted
from snugfit.core.examples import Examples
from snugfit.data.columns import Columns
from snugfit.data.labels import labelled_rows, match_labels, survey
from snugfit.data.source import in_chunks, open_source
from snugfit.data.tables import Data
from snugfit.jobs.options import EvaluateOptions
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.results import EvaluateResult
from snugfit.jobs.stores import report_cut
from snugfit.jobs.trained import find_trained
from snugfit.tasks.classify import encode


def evaluate(
    model: PathLike, data: Data, *, config: PathLike | None = None, **options: Any
) -> EvaluateResult:
    """Score a fine-tuned classifier on labelled data, or a `pretrain` run on text.

    Args:
        model: A run's folder, or the folder or hub name of any stock classifier.
        data: As for `train`. Its labels are matched to the model's by name. For a pre-trained
            model, as for `prepare`, or a token store.
        options: The flags of `snugfit evaluate`.
    """
    settings = parse(EvaluateOptions, with_config(options, config))
    trained = find_trained(model, settings)
    if not trained.labels:
        return trained.load_pretrained(settings).evaluate(data, settings)
    given = Columns(settings.text, settings.label)
    source = open_source(data, given, trained.columns, header=settings.header)
    found = survey(source)
    advice = "Fix the label, or choose another column with --label."
    ids = match_labels(source, found, trained.labels, "the model's labels", advice)
    rows = labelled_rows(source, found, ids, len(trained.labels))

    from snugfit.engine import evaluation  # importing torch takes seconds

    loaded = trained.load(settings)

    def chunks() -> Iterator[Examples]:
        cut = 0
        with progress("Evaluating", len(rows), "rows") as advance:
            for chunk in in_chunks(rows):
                examples = encode(chunk, loaded.tokenizer, ids)
                cut += int(examples["cut"].values.sum())
                yield examples
                advance(len(chunk))
        report_cut(cut, len(rows), loaded.tokenizer.max_length)

    started = time.perf_counter()
    tally = evaluation.evaluate(loaded.model, loaded.task, chunks(), loaded.device)
    speed = len(rows) / (time.perf_counter() - started)
    log.info(f"Scored {counted(len(rows), 'row')} on {loaded.device}, {speed:,.0f} a second")
    if collapse := loaded.task.collapse(tally):
        log.warning(collapse)
    return EvaluateResult(task="classify", rows=len(rows), metrics=loaded.task.metrics(tally))
