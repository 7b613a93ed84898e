"""Finding, before training, the labelled spans that a model's tokens cannot express."""

from dataclasses import asdict
from typing import Any

from snugfit.core.files import fingerprint
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.source import Source, in_chunks
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.supervised.tag_units import Misfits, units_of

_FORMAT = 1


def report_misfits(rows: Labelled, held_out: Labelled, tokenizer: Tokenizer) -> None:
    """Warn of the spans in the training and validation data that start or end inside a token."""
    for side in [rows] if held_out.is_held_out else [rows, held_out]:
        if "spans" in side.found.notes:
            _find(side.source, tokenizer).report(side.source)


def _find(source: Source, tokenizer: Tokenizer) -> Misfits:
    def count() -> dict[str, Any]:
        total = Misfits()
        for chunk in in_chunks(row for row in source.rows() if row.offsets):
            for row, units in zip(chunk, units_of(chunk, tokenizer, by_token=True), strict=True):
                total += Misfits.of(row, units.offsets)
        return asdict(total)

    entry = f"misfits/{_FORMAT}-{fingerprint(source.fingerprint, tokenizer.fingerprint)}"
    found = source.cached_json(entry, "misfits.json", _FORMAT, count)
    return Misfits(found["count"], found["first"])
