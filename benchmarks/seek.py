"""Opens a simulated store of 500 GB of text, and builds the batch of step one million.

The manifest is of full size, and each of its shards is a link to one real shard. So this measures
all but the disk, which has to deliver one page or two for each row.
"""

import argparse
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

from measure import DATA
from raw_text import paragraphs, write_parts

import snugfit
from snugfit.data.corpus.store import MANIFEST, SHARDS, Corpus
from snugfit.data.corpus.windows import hold_out
from snugfit.data.tokens.plan import BatchPlan
from snugfit.jobs.preparation.tokenizers import open_tokenizer, tokenizer_of
from snugfit.tasks.pretraining.objectives import Objective
from snugfit.tasks.pretraining.vocabulary import Vocabulary

SHARD_MEGABYTES = 36  # of text, which just fits one shard
STEP, BATCH_SIZE = 1_000_000, 256


def simulate(store: Path, gigabytes: float) -> None:
    manifest = json.loads((store / MANIFEST).read_text(encoding="utf-8"))
    real, count = manifest["shards"][0], round(gigabytes * 1000 / SHARD_MEGABYTES)
    manifest["shards"] = [real | {"file": f"{gigabytes}-{n}.arrow"} for n in range(count)]
    for entry in manifest["shards"]:
        (store / SHARDS / entry["file"]).hardlink_to(store / SHARDS / real["file"])
    (store / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def seek(store: Path, objective: Objective) -> int:
    corpus = Corpus(store)
    corpus.check_whole()
    feed = objective.over(corpus, hold_out(corpus, 1e-5)[0], 128)
    plan = BatchPlan(feed.rows, BATCH_SIZE, seed=0)
    for epoch, rows in plan.stretch(STEP * BATCH_SIZE, (STEP + 1) * BATCH_SIZE):
        feed.take(rows, epoch)
    return feed.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    lines = paragraphs(parser.parse_args().data)
    with tempfile.TemporaryDirectory() as folder:
        text, store = Path(folder, "text"), Path(folder, "store")
        write_parts(text, lines, 1, SHARD_MEGABYTES)
        snugfit.prepare(text, store)
        vocabulary = Vocabulary.of(open_tokenizer(tokenizer_of(store)))
        print(f"| Text | Objective | Rows | Seconds | Memory, MB |\n{'|---' * 5}|")
        for gigabytes in (5, 500):
            simulate(store, gigabytes)
            for name in ("mlm", "mlm+nsp"):
                started = time.perf_counter()
                rows = seek(store, Objective(name, vocabulary))
                seconds = time.perf_counter() - started
                tracemalloc.start()
                seek(store, Objective(name, vocabulary))
                megabytes = tracemalloc.get_traced_memory()[1] / 2**20
                tracemalloc.stop()
                print(f"| {gigabytes} GB | {name} | {rows:,} | {seconds:.2f} | {megabytes:.1f} |")


if __name__ == "__main__":
    main()
