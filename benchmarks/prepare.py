"""`snugfit prepare` against `datasets.map(num_proc=2)`, and its memory from 40 MB to 4 GB.

Run it on an otherwise idle Linux machine with 5 GB of free disk. It prints Markdown tables.
"""

import argparse
import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from measure import DATA, Measured, download_model, script, snugfit
from raw_text import paragraphs, write_parts

from snugfit.data.corpus.store import Corpus

TOKENIZER = "google-bert/bert-base-uncased"


def prepare(text: Path, out: Path) -> Measured:
    return snugfit("prepare", text, "--out", out, "--tokenizer", TOKENIZER, "--overwrite")


def against_datasets(lines: list[str], folder: Path) -> None:
    print("\n| 400 MB in 80 files | Different words | snugfit | datasets | Ratio | Same ids |")
    print(f"{'|---' * 6}|")
    for name, share in (("Wikipedia, repeated", 0.0), ("A tenth of the words rare", 0.1)):
        text, store = folder / f"text-{share}", folder / "store"
        words = write_parts(text, lines, 80, 400, share)
        before = prepare(text, store)
        peer = script("datasets_map.py", text, tempfile.mkdtemp(dir=folder), TOKENIZER)
        after = prepare(text, store)
        seconds = (before.seconds + after.seconds) / 2
        same = _stored_ids(store) == _mapped_ids(peer.result["files"])
        print(
            f"| {name} | {words:,} | {seconds:.1f} s, {after.private_megabytes:,.0f} MB "
            f"| {peer.seconds:.0f} s, {peer.private_megabytes:,.0f} MB "
            f"| {peer.seconds / seconds:.1f} | {same} |",
            flush=True,
        )


def growth(lines: list[str], folder: Path) -> None:
    """Larger sizes are more links to the same files, whose rare words keep the cache turning."""
    write_parts(folder / "parts", lines, 80, 400, rare_share=0.1)
    parts = sorted((folder / "parts").iterdir())
    print(f"\n| Text | Private memory, MB | Tokens | Store, MB |\n{'|---' * 4}|")
    for files in (8, 80, 800):
        text, store = folder / f"links-{files}", folder / "store"
        text.mkdir()
        for number in range(files):
            (text / f"{number}.txt").hardlink_to(parts[number % 80])
        run = prepare(text, store)
        size = sum(path.stat().st_size for path in store.rglob("*")) / 1e6
        figures = f"{run.private_megabytes:,.0f} | {run.result['tokens']:,}"
        print(f"| {5 * files:,} MB | {figures} | {size:,.0f} |", flush=True)


def _stored_ids(store: Path) -> tuple[str, str]:
    """Hashes of all the ids, and of the documents' lengths."""
    corpus, ids, lengths = Corpus(store), hashlib.sha256(), hashlib.sha256()
    for shard in range(len(corpus.sizes)):
        tokens = corpus.shard(shard)["tokens"]
        ids.update(np.delete(tokens.values, tokens.offsets[1:] - 1).astype(np.int64))
        lengths.update(tokens.lengths - 1)
    return ids.hexdigest(), lengths.hexdigest()


def _mapped_ids(files: list[str]) -> tuple[str, str]:
    ids, lengths = hashlib.sha256(), hashlib.sha256()
    for batch in (batch for file in files for batch in pa.ipc.open_stream(file)):
        ids.update(batch["input_ids"].flatten().to_numpy().astype(np.int64))
        lengths.update(batch["input_ids"].value_lengths().to_numpy().astype(np.int64))
    return ids.hexdigest(), lengths.hexdigest()


def main() -> None:
    parts = {"peer": against_datasets, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model(TOKENIZER)
    lines = paragraphs(args.data)
    for name in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](lines, Path(folder))


if __name__ == "__main__":
    main()
