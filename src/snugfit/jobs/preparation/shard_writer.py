"""Writing a folder of shards: all pairs' offsets go to disk, and are then read back shuffled."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted
from snugfit.core.examples import Examples
from snugfit.core.files import atomic_write, remove, writing
from snugfit.core.pool import Submit, cores, in_order, pool
from snugfit.core.seeds import derive_seed, row_keys
from snugfit.data.corpus.store import Corpus
from snugfit.data.instances.builder import PAIR, PairBuilder, read_segments
from snugfit.data.instances.hdf5 import CHUNK_ROWS, write_hdf5
from snugfit.data.instances.lddl import write_lddl
from snugfit.data.tokens.plan import BatchPlan
from snugfit.jobs.options import ShardsOptions
from snugfit.jobs.results import ShardSet
from snugfit.tasks.pretraining.masking import Masking
from snugfit.tasks.pretraining.pairs import PAIR_FRAME_TOKENS, frame_pairs
from snugfit.tasks.pretraining.vocabulary import Vocabulary

_USUAL_FILES, _FEWEST_ROWS = 256, 1000
_MOST_FILE_TOKENS = 1 << 26  # a reader holds a whole file, widened to 64 bits
_SMALL_TOKENS = 1 << 18  # fewer are done before more processes would have started


class _Pass(NamedTuple):
    shard: int
    repeat: int
    held_out: bool


class _File(NamedTuple):
    name: str
    held_out: bool
    bin: int
    start: int  # among the shuffled pairs of its bin
    rows: int


@dataclass(frozen=True)
class _ShardWriter:
    """A worker's state for both steps: making the pairs, and writing the files."""

    store: Path
    place: Path
    length: int
    options: ShardsOptions
    masking: Masking
    names: dict[int, str]

    def pairs_path(self, held_out: bool, bin: int) -> Path:
        return self.place / ".pairs" / f"{held_out:d}-{bin}"

    def start(self) -> Callable[[_Pass | _File], Any]:
        corpus, options = Corpus(self.store), self.options
        shares = options.short_share, options.eval_share
        builder = PairBuilder(corpus, self.length - PAIR_FRAME_TOKENS, *shares, options.seed)
        return lambda item: (
            builder.pairs(*item) if isinstance(item, _Pass) else self._write(corpus, item)
        )

    def _write(self, corpus: Corpus, file: _File) -> None:
        chunks = self._instances(corpus, file)
        with atomic_write(self.place / file.name) as aside:
            if self.options.format == "hdf5":
                write_hdf5(aside, chunks, file.rows, self.length, self.masking.most or 0)
            else:
                write_lddl(aside, chunks, self.names, file.bin)

    def _instances(self, corpus: Corpus, file: _File) -> Iterator[Examples]:
        """Yield a file's masked pairs. The shuffle wraps around, which makes the files equal."""
        pairs = np.memmap(self.pairs_path(file.held_out, file.bin), PAIR, "r")
        seed = derive_seed(self.options.seed, self.length, file.held_out, file.bin)
        plan, end = BatchPlan(len(pairs), CHUNK_ROWS, seed), file.start + file.rows
        for start in range(file.start, end, CHUNK_ROWS):
            stop = min(start + CHUNK_ROWS, end)
            some = pairs[np.concatenate([rows for _, rows in plan.stretch(start, stop)])]
            first, second = (read_segments(corpus, some[side]) for side in "ab")
            examples = frame_pairs(self.masking.vocabulary, first, second, some["random"])
            yield self.masking.apply(examples, row_keys(seed, np.arange(start, stop)))


def partial_folder(place: Path) -> Path:
    """Return where a folder is built. It is renamed when complete, so no reader sees half."""
    return place.with_name(f".{place.name}-building")


def write_shards(place: Path, corpus: Corpus, tokenizer: Any, options: ShardsOptions) -> ShardSet:
    """Write one folder of shards. The name of `place` is the sequence length."""
    length, is_hdf5 = int(place.name), options.format == "hdf5"
    # Up to a multiple of four, which gives NVIDIA's 20 for 128 and 80 for 512.
    most = 4 * math.ceil(options.mask_rate * length / 4)
    masking = Masking(Vocabulary.of(tokenizer), options.mask_rate, options.whole_word, most)
    names = {id: token for token, id in tokenizer.get_vocab().items()}
    work = _ShardWriter(corpus.folder, partial_folder(place), length, options, masking, names)
    workers = options.workers or (1 if corpus.tokens < _SMALL_TOKENS else cores())

    with pool(workers, work.start) as submit:
        bin_size = length if is_hdf5 else _first_bin_size(length, options.bin_size)
        # LDDL's loader needs every bin to have rows, which on little text takes wider ones.
        while not _fills_bins(counts := _pair_up(work, corpus, bin_size, submit, workers)):
            if bin_size == length:
                raise UserError("No document is left to train on. Lower --eval-share.")
            bin_size = _first_bin_size(length, bin_size + 1)
        files = _plan_files(counts, length, options)
        waiting = [file for file in files if not (work.place / file.name).is_file()]
        done = len(files) - len(waiting)
        with progress(f"Writing {place}", len(files), "files", done) as advance:
            for _ in in_order(submit, waiting, 2 * workers):
                advance(1)

    with writing(place):
        remove(work.place / ".pairs")
        if not is_hdf5:
            sizes = json.dumps({file.name: file.rows for file in files})
            (work.place / ".num_samples.json").write_text(sizes, encoding="utf-8")
        remove(place)
        work.place.rename(place)
    training = [file for file in files if not file.held_out]
    bins, rows = 1 + training[-1].bin, sum(file.rows for file in training)
    again = rows - sum(count for (held_out, _), count in counts.items() if not held_out)
    log.info(
        f"{place}: {counted(rows, 'row')} in {counted(len(training), 'file')}; "
        f"{again:,} of them repeat a pair, with other masks, to make the files equal"
    )
    test_rows = sum(file.rows for file in files) - rows
    return ShardSet(
        files=len(training) // bins, bins=bins, rows=rows, test_rows=test_rows, max_predictions=most
    )


def _first_bin_size(length: int, least: int) -> int:
    """Return the smallest divisor of `length` from `least` up, or else `length` itself."""
    return next(size for size in range(min(least, length), length + 1) if length % size == 0)


def _fills_bins(counts: Counter[tuple[bool, int]]) -> bool:
    bins = sorted(bin for held_out, bin in counts if not held_out)
    return bool(bins) and bins == list(range(len(bins)))


def _pair_up(
    work: _ShardWriter, corpus: Corpus, bin_size: int, submit: Submit, workers: int
) -> Counter[tuple[bool, int]]:
    """Write the offsets of all pairs to disk, and count them by (held out, bin)."""
    sides = (False, True) if work.options.eval_share else (False,)
    shards, repeats = range(len(corpus.sizes)), range(work.options.dupe_factor)
    passes = [_Pass(*each) for each in product(shards, repeats, sides)]
    counts, kept, cut = Counter[tuple[bool, int]](), 0, 0
    with writing(work.place), progress("Pairing", len(passes), "passes") as advance:
        remove(work.place / ".pairs")
        (work.place / ".pairs").mkdir(parents=True)
        for item, pairs in in_order(submit, passes, 2 * workers):
            tokens = sum(pairs[side][:, 2].astype(np.int64) - pairs[side][:, 1] for side in "ab")
            bins = (tokens + PAIR_FRAME_TOKENS - 1) // bin_size
            for bin in np.unique(bins).tolist():
                with work.pairs_path(item.held_out, bin).open("ab") as file:
                    file.write(pairs[bins == bin].tobytes())
                counts[item.held_out, bin] += int((bins == bin).sum())
            kept, cut = kept + int(np.sum(tokens)), cut + int(pairs["cut"].sum())
            advance(1)
    cut_share = cut / max(kept + cut, 1)
    log.info(f"Fitting pairs into {work.length} tokens cut {cut_share:.1%} of their text")
    return counts


def _plan_files(
    counts: Counter[tuple[bool, int]], length: int, options: ShardsOptions
) -> list[_File]:
    training = [count for (held_out, _), count in counts.items() if not held_out]
    number = options.shards or _file_count(min(training), sum(training) * length)
    files = []
    for (held_out, bin), count in sorted(counts.items()):
        shards = -(-count * length // _MOST_FILE_TOKENS) if held_out else number
        rows = -(-count // shards)
        for index in range(shards):
            if options.format == "hdf5":
                name = f"corpus_{'test' if held_out else 'training'}_{index}.hdf5"
            else:
                name = f"shard-{index}.parquet_{bin}"
            files.append(_File(name, held_out, bin, index * rows, rows))
    return files


def _file_count(rows: int, tokens: int) -> int:
    """Choose a power of two, to divide evenly: 256 files, unless they would be tiny or huge."""
    few = 1 << max(rows // _FEWEST_ROWS, 1).bit_length() - 1
    return max(min(few, _USUAL_FILES), 1 << (max(tokens - 1, 0) // _MOST_FILE_TOKENS).bit_length())
