"""Large text for benchmarks, made from the shared Wikipedia paragraphs: one on each line."""

from pathlib import Path

import numpy as np

from snugfit.data.corpus.worker import documents_of
from snugfit.data.raw.blocks import Reading, open_raw
from snugfit.data.raw.sources import find_sources

WIKIPEDIA = "wikiextractor/doc", "wikitext-2-raw", "mediawiki_dump/enwiki-latest*"


def paragraphs(data: Path) -> list[str]:
    files = find_sources([data / name for name in WIKIPEDIA])
    blocks = (block for file in files for block, _ in open_raw(file, Reading()).blocks)
    texts = (text.decode() for block in blocks for text in documents_of(block)[0])
    return [line for text in texts for line in text.split("\n") if len(line) > 100]


def write_parts(
    folder: Path, lines: list[str], files: int, megabytes: float, rare_share: float = 0.0
) -> int:
    """Write files of random paragraphs, and return how many different words they hold.

    Repeating a few megabytes flatters a word cache. So `rare_share` of the words can be replaced
    with made-up ones from a Zipf tail, most of which come only once, as in a large real corpus.
    """
    rng = np.random.default_rng(0)
    split = [line.split() for line in lines]
    seen = {word for words in split for word in words}
    stems = sorted(word for word in seen if word.isalpha() and 3 < len(word) < 8)
    folder.mkdir()
    for number in range(files):
        left, chosen = megabytes * 1e6 / files, []
        while left > 0:
            words = split[rng.integers(len(split))].copy()
            for place in np.flatnonzero(rng.random(len(words)) < rare_share).tolist():
                first, second = divmod(int(1e4 * 5000 ** rng.random()), len(stems))
                words[place] = stems[second] + stems[first * 7919 % len(stems)][-4:]
                seen.add(words[place])
            chosen.append(" ".join(words).encode())
            left -= len(chosen[-1]) + 1
        (folder / f"part-{number:03d}.txt").write_bytes(b"\n".join(chosen) + b"\n")
    return len(seen)
