"""The two jobs of `gpu.py`: their random rows and model, and the arithmetic that they need."""

from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import flops
import numpy as np
import torch
import transformers

from snugfit.core.examples import Ragged
from snugfit.core.packed import pack

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LENGTH, _MASKS = 128, 19


@dataclass(frozen=True)
class Work:
    """Fine-tuning on rows as uneven as news items, or masked LM on full rows of 128 tokens."""

    folder: Path
    config: Any
    device: str
    is_masked: bool
    rows: int  # in a step
    warm_up: int  # steps before the clock starts
    steps: int  # in all

    @property
    def name(self) -> str:
        return "Pre-training" if self.is_masked else "Fine-tuning"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def data(self) -> Path:
        return self.folder / ("text.txt" if self.is_masked else "rows.csv")

    def tokens(self) -> list[np.ndarray]:
        """One epoch of rows, with [CLS] and [SEP]. Any word is as likely as another."""
        rng, count = np.random.default_rng(0), self.rows * self.steps
        uneven = rng.lognormal(np.log(45), 0.4, count).clip(4, 256).astype(int)
        lengths = [_LENGTH] * count if self.is_masked else uneven
        return [np.r_[2, rng.integers(5, self.config.vocab_size, n - 2), 3] for n in lengths]

    def mean_step(self) -> tuple[float, float]:
        """The real tokens and the useful FLOPs of an average step."""
        tokens = Ragged.from_arrays(self.tokens(), np.int32)
        reads = Ragged.from_rows([range(_MASKS if self.is_masked else 1)] * len(tokens), np.int64)
        arithmetic = flops.of_step(self.config, pack(tokens, reads=reads), self.is_masked)
        return len(tokens.values) / self.steps, arithmetic / self.steps


def write_inputs(works: list[Work]) -> None:
    """Save a model with its tokenizer, and each job's rows as the text that gives its tokens."""
    config, spellings = works[0].config, map("".join, product(ascii_lowercase, repeat=4))
    words = np.array([*_SPECIAL, *islice(spellings, config.vocab_size - len(_SPECIAL))])
    vocab = {word: index for index, word in enumerate(words.tolist())}
    torch.manual_seed(0)
    transformers.BertForPreTraining(config).save_pretrained(works[0].model)
    transformers.BertTokenizer(vocab=vocab, model_max_length=512).save_pretrained(works[0].model)
    for work in works:
        lines = [" ".join(words[row[1:-1]].tolist()) for row in work.tokens()]
        if not work.is_masked:
            lines = ["text,label", *(f"{line},{'ab'[n % 2]}" for n, line in enumerate(lines))]
        work.data.write_text("\n".join(lines) + "\n", encoding="utf-8")
