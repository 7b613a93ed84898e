"""Texts to token ids, exactly as the model's own tokenizer gives them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from snugfit.core.examples import Examples, Ragged
from snugfit.core.files import fingerprint


class Tokenizer:
    """Wraps a `transformers` tokenizer, with a length limit. Safe to share between threads."""

    def __init__(self, stock: Any, max_length: int) -> None:
        self.stock = stock
        self.max_length = max_length
        self._segments = "token_type_ids" in stock.model_input_names
        self._rust = None
        if stock.is_fast:
            # Our own copy, since the wrapper changes its settings on every call.
            self._rust = tokenizers.Tokenizer.from_str(stock.backend_tokenizer.to_str())
            self._rust.encode_special_tokens = stock.split_special_tokens
            self._rust.no_padding()
            self._rust.enable_truncation(max_length, direction=stock.truncation_side)

    @cached_property
    def fingerprint(self) -> str:
        if self._rust is not None:
            rules = self._rust.to_str()
        else:
            options = {k: v for k, v in self.stock.init_kwargs.items() if isinstance(v, bool)}
            rules = fingerprint(type(self.stock).__name__, self.stock.get_vocab(), options)
        sides = self.stock.truncation_side, self.stock.split_special_tokens
        return fingerprint(rules, self.max_length, self._segments, sides)

    def encode(self, rows: Sequence[tuple[str, ...]]) -> Examples:
        """Encode single texts or pairs as "tokens", "cut" (1 if too long) and maybe "segments"."""
        if self._rust is not None:
            encoded = self._rust.encode_batch_fast([row if row[1:] else row[0] for row in rows])
            tokens = [encoding.ids for encoding in encoded]
            segments = [encoding.type_ids for encoding in encoded] if self._segments else []
            cut = [bool(encoding.overflowing) for encoding in encoded]
        else:
            outputs = [self.stock(*r, truncation=True, max_length=self.max_length) for r in rows]
            tokens = [output["input_ids"] for output in outputs]
            segments = [output["token_type_ids"] for output in outputs] if self._segments else []
            cut = [
                len(ids) == self.max_length < len(self.stock.encode(*row, verbose=False))
                for ids, row in zip(tokens, rows, strict=True)
            ]
        columns = {
            "tokens": Ragged.from_rows(tokens, np.int32),
            "cut": Ragged.from_scalars(np.array(cut, np.uint8)),
        }
        if self._segments:
            columns["segments"] = Ragged.from_rows(segments, np.uint8)
        return Examples(columns)
