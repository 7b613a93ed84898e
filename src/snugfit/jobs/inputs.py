"""What a classification run learns from: all that can be checked without importing torch."""

from dataclasses import dataclass
from pathlib import Path

from snugfit.core.console import log
from snugfit.core.errors import counted, listed
from snugfit.data.columns import Columns
from snugfit.data.labels import Labelled, find_labels, labelled_rows, match_labels, survey
from snugfit.data.source import open_source
from snugfit.data.tables import Data
from snugfit.jobs import defaults
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.run_folder import RunFolder, trained_columns
from snugfit.models.config import has_sequence_head, trained_labels
from snugfit.models.hub import PRESETS, ModelFolder, locate


@dataclass(frozen=True)
class Inputs:
    """What a run learns from, checked but not yet loaded."""

    model: ModelFolder
    tokenizer: ModelFolder
    labels: tuple[str, ...]
    keeps_head: bool
    rows: Labelled
    eval_rows: Labelled  # may be empty
    eval_share: float
    fingerprints: dict[str, str | None]


def check_inputs(data: Data, eval: Data | None, options: TrainOptions, folder: RunFolder) -> Inputs:
    earlier = folder.earlier(options)
    given = Columns(options.text, options.label)
    continued = Columns() if options.new_head else trained_columns(Path(options.model).expanduser())
    source = open_source(data, given, continued, header=options.header)
    found = survey(source)
    if options.model in PRESETS:  # no preset has labels, so bad ones need not wait for a download
        find_labels(source, found)

    model = folder.starting_model(options.model, options)
    tokenizer = locate(options.tokenizer, weights=False) if options.tokenizer else model

    kept = None if options.new_head else trained_labels(model.config())
    if kept is None and not options.new_head and has_sequence_head(model.config()):
        log.info(f"The head of {model.name} does not pick one class, so it gets a new one.")
    labels = kept or find_labels(source, found)
    advice = "Fix the label, or pass --new-head to learn the labels of this data instead."
    ids = match_labels(source, found, labels, f"those of {model.name}", advice)
    rows = labelled_rows(source, found, ids, len(labels))

    share = options.eval_share or 0.0
    if eval is None:
        if options.eval_share is None:
            share = earlier["settings"]["eval_share"] if earlier else defaults.eval_share(len(rows))
        rows, eval_rows = rows.split(share)
    else:
        other = open_source(eval, given, source.columns, header=options.header)
        if other.fingerprint == source.fingerprint:
            log.warning(
                "The --eval data is the training data, so its scores will flatter the model."
            )
        found = survey(other)
        advice = "Fix the label, or add training rows that have it."
        ids = match_labels(other, found, labels, "the training labels", advice)
        eval_rows = labelled_rows(other, found, ids, len(labels))
    log.info(
        f"Classifying into {len(labels)} labels ({listed(labels, 4)}): {counted(len(rows), 'row')} "
        f"to train on, {len(eval_rows):,} {'held out' if eval is None else 'more'} to validate on"
    )
    fingerprints = {
        "data": source.fingerprint,
        "eval": None if eval is None else eval_rows.source.fingerprint,
        "model": model.fingerprint(),
        "tokenizer": tokenizer.fingerprint(weights=False),
    }
    return Inputs(model, tokenizer, labels, kept is not None, rows, eval_rows, share, fingerprints)
