"""Samples of public data sets as JSON lines, so that both sides read the same rows."""

import json
import random
from pathlib import Path
from typing import Any

import snugfit

MINILM, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"
DISTILBERT_SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
TRAINING_FILES = {
    "tag": "wnut17/wnut17train.conll",
    "qa": "squad/train-v1.1-part.json",
    "seq2seq": "e2e_nlg/devset.csv",
}
_NAMES = {"1": "tokens", "2": "tags"}  # of CoNLL's columns


def write_sample(source: Path, size: int | None, folder: Path) -> Path:
    rows = [{_NAMES.get(k, k): v for k, v in row.items()} for row in snugfit.read_table(source)]
    rows = random.Random(0).sample(rows, size) if size else rows
    path = folder / f"{source.stem}-{len(rows)}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def in_windows(tokenizer: Any, questions: list[str], contexts: list[str]) -> Any:
    """As the transformers examples cut them, which is also snugfit's default."""
    return tokenizer(
        questions,
        contexts,
        truncation="only_second",
        max_length=384,
        stride=128,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
