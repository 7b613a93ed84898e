"""What a store holds of each source, in words and as a result."""

from collections.abc import Mapping
from pathlib import Path

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.data.corpus.ledger import Counts, Receipt
from snugfit.data.raw.records import FAULTS
from snugfit.jobs.results import PrepareResult, SourceResult

_MOST_LINES = 100


def report(sources: Mapping[str, Receipt]) -> PrepareResult:
    """Log the sources that were read to their end, and sum them up."""
    here = Path.cwd().as_posix() + "/"
    whole = {name.removeprefix(here): source for name, source in sources.items() if source.last}
    # Those with something amiss come first, in case not all are shown.
    shown = sorted(whole, key=lambda name: not _is_amiss(whole[name].counts))[:_MOST_LINES]
    for name in shown:
        say = log.warning if _is_amiss(whole[name].counts) else log.info
        say(f"{name} ({whole[name].format}): {_described(whole[name].counts)}")
    if len(whole) > len(shown):
        log.info(f"... and {counted(len(whole) - len(shown), 'more source')}, which --json lists.")

    total = sum((source.counts for source in whole.values()), Counts())
    entries = [
        SourceResult(
            source=name,
            format=source.format,
            documents=source.counts.documents,
            tokens=source.counts.tokens,
            skipped=sum(source.counts.skipped.values()),
            skipped_by_reason=source.counts.skipped,
        )
        for name, source in whole.items()
    ]
    skipped = sum(total.skipped.values())
    return PrepareResult(
        documents=total.documents, tokens=total.tokens, skipped=skipped, sources=entries
    )


def _is_amiss(counts: Counts) -> bool:
    return any(fault.reason in counts.skipped for fault in FAULTS)


def _described(counts: Counts) -> str:
    text = f"{counted(counts.documents, 'document')}, {counted(counts.tokens, 'token')}"
    faults = {fault.reason for fault in FAULTS}
    reasons = [
        f"{number:,} {reason}"
        + (f" (first at line {counts.first_skipped[reason]})" if reason in faults else "")
        for reason, number in counts.skipped.items()
    ]
    if reasons:
        text += f"; skipped {', '.join(reasons)}"
    if counts.divided:
        text += f"; documents over 6 MB were divided in {counted(counts.divided, 'place')}"
    return text
