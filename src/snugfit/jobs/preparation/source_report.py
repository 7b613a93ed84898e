"""The summary of a token store by source file, for the log and for the result."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.data.corpus.ledger import Counts, Receipt, is_alias
from snugfit.data.corpus.store import Corpus
from snugfit.data.raw.records import FAULTS
from snugfit.data.tokens.plan import sample_rows
from snugfit.jobs.results import PrepareResult, SourceResult

_MOST_LINES = 100
_MOST_UNKNOWN = 0.02


def report(sources: Mapping[str, Receipt]) -> PrepareResult:
    """Log the sources that were read to their end, and sum them up."""
    here = Path.cwd().as_posix() + "/"
    whole = {name.removeprefix(here): source for name, source in sources.items() if source.last}
    # Those with faults come first, in case not all are shown.
    shown = sorted(whole, key=lambda name: not _has_faults(whole[name].counts))[:_MOST_LINES]
    for name in shown:
        say = log.warning if _has_faults(whole[name].counts) else log.info
        say(f"{name} ({whole[name].format}): {_described(whole[name].counts)}")
    if len(whole) > len(shown):
        log.info(f"... and {counted(len(whole) - len(shown), 'more source')}, which --json lists.")

    _warn_of_copies(whole)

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
    total = sum((source.counts for source in whole.values()), Counts())
    documents, tokens, skipped = total.documents, total.tokens, sum(total.skipped.values())
    return PrepareResult(documents=documents, tokens=tokens, skipped=skipped, sources=entries)


def _warn_of_copies(sources: Mapping[str, Receipt]) -> None:
    """Warn of likely duplicates: a file that was renamed or compressed is added a second time."""
    first: dict[tuple[int, int], str] = {}
    sizes = {name: (x.counts.documents, x.counts.tokens) for name, x in sources.items()}
    for name, size in sizes.items():
        # Among many parts, some are of one size by chance, so one must be an earlier command's.
        other = first.setdefault(size, name)
        if other != name and size[1] and any(map(_may_have_gone, (sources[name], sources[other]))):
            log.warning(
                f"{name} has as many documents and tokens as {other}. If one is the other under a "
                "new name, its text is now in the store twice; --overwrite starts the store again."
            )


def _may_have_gone(source: Receipt) -> bool:
    address = source.address
    return is_alias(address) or ("://" not in address and not Path(address).exists())


def warn_of_unknown(corpus: Corpus, unknown: int | None) -> None:
    """Warn if the unknown token is common, going by the start of a few sampled shards."""
    shards = sample_rows(len(corpus.sizes), 16, seed=0).tolist()
    tokens = np.concatenate([corpus.read(shard, 0, 1 << 18) for shard in shards])
    if (share := np.mean(tokens == unknown)) > _MOST_UNKNOWN:
        log.warning(
            f"About {share:.0%} of the tokens are the unknown one, from which a model learns "
            "nothing. Use a --tokenizer that suits this text, or a larger --vocab-size."
        )


def _has_faults(counts: Counts) -> bool:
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
