"""`snugfit evaluate`."""

from typing import Any

from snugfit.core.console import log
from snugfit.data.columns import Columns
from snugfit.data.source import open_source
from snugfit.data.splits import scoring_split
from snugfit.data.tables import Data
from snugfit.jobs.inputs import labelled_for
from snugfit.jobs.options import EvaluateOptions
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.results import EvaluateResult
from snugfit.jobs.spread import scorer_for
from snugfit.jobs.trained import find_trained
from snugfit.jobs.workers import wanted_from_ray


def evaluate(
    model: PathLike, data: Data, *, config: PathLike | None = None, **options: Any
) -> EvaluateResult:
    """Score a fine-tuned model on labelled data, or a `pretrain` run on text.

    Args:
        model: A run's folder, or the folder or hub name of any stock fine-tuned model.
        data: As for `train`; of a folder or a named data set, the dev part. For a pre-trained
            model, as for `prepare`, or a token store.
        options: The flags of `snugfit evaluate`.
    """
    settings = parse(EvaluateOptions, with_config(options, config))
    trained = find_trained(model, settings)
    if trained.task is None:
        if wanted_from_ray(settings):
            log.warning("A pre-trained model is scored by this process alone, not by workers.")
        return trained.load_pretrained(settings).evaluate(data, settings)
    data, given = scoring_split(data, "dev", "test"), Columns(settings.text, settings.label)
    source = open_source(data, given, trained.columns, task=trained.task, hints=settings.hints)
    advice = "Fix the label, rename it with --label-map, or choose another column with --label."
    whose = "the model's labels"
    rows = labelled_for(source, trained.labels, settings, whose, advice, trained)

    with scorer_for(trained, settings, may_abstain="unanswerable" in rows.found.notes) as scorer:
        task, tallies = scorer.about.task, scorer.tally(rows, len(rows), source.halves)
    if collapse := task.collapse(tallies.total):
        log.warning(collapse)
    return EvaluateResult(task=trained.task, rows=len(rows), metrics=tallies.metrics(task))
