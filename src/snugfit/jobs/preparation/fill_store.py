"""Tokenizing raw files into a token store, keeping what that already holds."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any

from snugfit.core.console import log, progress
from snugfit.core.errors import Interrupted, UserError, counted, flag
from snugfit.core.files import fingerprint, read_manifest, remove, write_json, writing
from snugfit.core.places import StoragePath, is_remote, scratch
from snugfit.core.pool import Submit, cores, pool
from snugfit.data.corpus.build import Builder, Job, in_parts
from snugfit.data.corpus.duplicates import HashIndex, scratch_index
from snugfit.data.corpus.ledger import Ledger, Receipt
from snugfit.data.corpus.store import MANIFEST, SHARDS, Corpus, read_corpus_manifest
from snugfit.data.corpus.worker import make_worker
from snugfit.data.files.text_file import TextFile
from snugfit.data.raw.blocks import Reading
from snugfit.data.raw.sources import opening, stamp
from snugfit.jobs.options import PrepareOptions
from snugfit.jobs.out_folder import NEXT, promote
from snugfit.jobs.preparation import tokenizers
from snugfit.jobs.preparation.source_report import report, warn_of_unknown
from snugfit.jobs.results import PrepareResult
from snugfit.launch.launcher import Scaling
from snugfit.launch.ray_pool import ray_pool
from snugfit.models.hub import TOKENIZER_FOLDER

_SETTINGS = "deduplicate", "vocab_size", "tokenizer_type", "lowercase"  # fixed for a store's life
_SMALL_BYTES = 1 << 20  # less than this is done before more processes would have started
_CHANGED = ".changed"  # where the files that have changed are prepared again
_REQUEST = ".request.json"  # in a successor: what it is being made from
_START_AGAIN = "choose another --out, or pass --overwrite to start the store again"


def fill_store(
    folder: StoragePath, files: Sequence[TextFile], options: PrepareOptions
) -> PrepareResult:
    """Add the files that the store lacks, or that have changed. The caller holds the lock."""
    reading = Reading(options.format, options.text, options.header)
    earlier = None if options.overwrite else read_corpus_manifest(folder)
    holds_text = any((folder / SHARDS).glob("*.arrow"))
    if earlier and not holds_text and not earlier["settings"]["vocab_size"]:
        earlier = None  # it has no text and no trained tokenizer to stay consistent with
    settings = _settings(folder, options, earlier)
    if earlier and (tokenizers.saved_tokenizer(folder) or holds_text):
        tokenizer = tokenizers.own_tokenizer(folder, options.tokenizer)
    else:
        tokenizer = tokenizers.new_tokenizer(options, files, reading)
        # Only now, so that --overwrite discards nothing for a start that fails.
        with writing(folder):
            remove(folder / SHARDS)
            remove(folder / _CHANGED)
            remove(folder / TOKENIZER_FOLDER)
        Ledger(folder, settings).publish()
        tokenizers.save_tokenizer(folder, tokenizer)
    addresses = [file.address for file in files]
    ledger, deduplicate = Ledger(folder, settings, addresses), settings["deduplicate"]

    def add(target: Ledger, jobs: dict[str, Job]) -> list[str]:
        """Prepare files into a ledger, and return what went wrong with any."""
        parts = [[jobs[f.address] for f in part if f.address in jobs] for part in in_parts(files)]
        # A begun file goes first, since which of two duplicates stays depends on the order.
        parts = sorted(filter(None, parts), key=lambda part: not any(j.receipt.start for j in part))
        if not parts:
            return []
        log.info(f"Preparing {counted(len(jobs), 'file')} of {len(files):,}")
        with _duplicates(folder, target, deduplicate) as seen:
            return _build(target, parts, reading, tokenizer, seen, options)

    jobs, changed = _plan(ledger, files, reading, deduplicate)
    failures = []
    try:
        if changed:  # whose old text stays until the new is whole
            aside = Ledger(folder / _CHANGED, settings, addresses)
            aside.drop(aside.sources().keys() - {file.address for file in changed})
            failures += add(aside, _plan(aside, changed, reading, deduplicate, keep=False)[0])
            ledger.take_from(aside)
            ledger.publish()
        failures += add(ledger, jobs)
    except KeyboardInterrupt:
        log.info("Stopped. The finished shards are kept; run the same command to carry on.")
        raise Interrupted(signal.SIGINT) from None
    ledger.publish()
    result = report(ledger.sources())
    if failures:
        shown = "\n".join(failures[:10])
        raise UserError(
            f"{shown}\n{counted(len(failures), 'file')} could not be prepared. The finished work "
            "is kept: mend or leave out what is named above, and run the command again."
        )
    with writing(folder):
        remove(folder / _CHANGED)
    (corpus := Corpus(folder)).check_whole()
    warn_of_unknown(corpus, tokenizer.unk_token_id)
    return result


def replace_store(
    folder: StoragePath, files: Sequence[TextFile], options: PrepareOptions
) -> PrepareResult:
    """Build a new store beside the one in `folder`, and then swap. The same call resumes."""
    successor, names = folder / NEXT, (*_SETTINGS, "tokenizer")
    key = fingerprint([file.address for file in files], [getattr(options, x) for x in names])
    request = {"format": 1, "key": key}
    if read_manifest(successor / _REQUEST, 1) != request:
        with writing(successor):
            remove(successor)
        write_json(successor / _REQUEST, request)
    try:
        result = fill_store(successor, files, replace(options, overwrite=False))
    except UserError as error:
        raise UserError(f"{error}\nThe store in {folder} is as it was.") from error
    promote(folder, [_CHANGED], MANIFEST)
    return result


def _settings(folder: StoragePath, options: PrepareOptions, earlier: Any) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in _SETTINGS}
    if earlier is None:
        return given
    kept = earlier["settings"]
    if changed := [flag(name) for name in given if given[name] not in (None, kept[name])]:
        raise UserError(
            f"The store {folder} was begun with another {' and '.join(changed)}. "
            f"Leave that out to add to it, or {_START_AGAIN}."
        )
    return kept


def _plan(
    ledger: Ledger,
    files: Sequence[TextFile],
    reading: Reading,
    deduplicate: bool,
    keep: bool = True,
) -> tuple[dict[str, Job], list[TextFile]]:
    """Return the files still to prepare, by address, and drop out-of-date ones from the store.

    With `keep`, changed files that the store has whole are not dropped, and are returned apart.
    """
    stored = ledger.sources()
    unnamed = stored.keys() - {file.address for file in files}
    moved = {stored[address].opening: address for address in unnamed if stored[address].last}
    stale = {address for address in unnamed if deduplicate and not stored[address].last}
    jobs, changed = {}, []
    for file in files:
        now, before = fingerprint(stamp(file), repr(reading)), stored.get(file.address)
        if before and before.stamp == now:
            if not before.last:
                rest = Receipt(file.address, now, before.opening, "", before.stop, before.stop)
                jobs[file.address] = Job(file, rest)
            continue
        receipt = Receipt(file.address, now, opening(file), "")
        if not before and receipt.opening in moved:
            log.info(f"{file.name} is in the store already, as {moved[receipt.opening]}.")
            continue
        is_kept = keep and before and before.last
        if is_kept and deduplicate and len(stored) > 1:
            raise UserError(
                f"{file.name}, or how it is read, has changed since it went into {ledger.folder}, "
                "and other files' documents may have been left out as copies of its own.\n"
                f"Leave it out to keep its old text, or {_START_AGAIN}."
            )
        if before and keep:
            log.info(f"{file.name}, or how it is read, has changed, so it is prepared again.")
        if is_kept:
            changed.append(file)
            continue
        if before:
            stale.add(file.address)
        jobs[file.address] = Job(file, receipt)
    if stale:
        ledger.drop(stale)
        ledger.publish()
    return jobs, changed


@contextmanager
def _duplicates(folder: StoragePath, ledger: Ledger, wanted: bool) -> Iterator[HashIndex | None]:
    if not wanted:
        yield None
        return
    index = scratch(".seen") if is_remote(folder) else nullcontext(folder / ".seen")
    with index as path, writing(path.parent), scratch_index(path) as seen:
        for shard in ledger.shards:
            seen.add(ledger.rows(shard))
        yield seen


@contextmanager
def _pool(options: PrepareOptions, is_small: bool, make: Any) -> Iterator[tuple[Submit, int]]:
    if options.ray_address:
        wanted = Scaling(options.workers or 1, options.workers, "cpu", options.ray_address)
        with ray_pool(wanted, make, one_core_each=True) as spread:
            yield spread
    else:
        workers = options.workers or (1 if is_small else cores())
        with pool(workers, make) as submit:
            yield submit, workers


def _build(
    ledger: Ledger,
    parts: list[list[Job]],
    reading: Reading,
    tokenizer: Any,
    seen: HashIndex | None,
    options: PrepareOptions,
) -> list[str]:
    sizes = [job.file.size for part in parts for job in part]
    is_small = all(sizes) and sum(sizes) < _SMALL_BYTES
    make = partial(make_worker, tokenizers.rules_of(tokenizer), seen is not None)
    with (
        _pool(options, is_small, make) as (submit, workers),
        progress("Preparing", sum(sizes) >> 20, "MB") as advance,
    ):
        lock, done = Lock(), 0

        def advance_bytes(size: int) -> None:
            nonlocal done
            with lock:
                advance(((done + size) >> 20) - (done >> 20))
                done += size

        builder = Builder(ledger, reading, submit, workers, seen, advance_bytes)
        builder.run(parts)
    return sorted(builder.failures.values())
