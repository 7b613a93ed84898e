"""What the pre-training objectives need to know about a tokenizer."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Ragged, side_by_side

SENTINELS = tuple(f"<extra_id_{number}>" for number in range(100))


def separator_of(tokenizer: Any) -> int | None:
    """Return the id of the token that ends a text: SEP, or else EOS."""
    return tokenizer.eos_token_id if tokenizer.sep_token_id is None else tokenizer.sep_token_id


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's special tokens, and which of the others start a word.

    Attributes:
        opening, closing: What the tokenizer puts before and after one text.
        is_special: [tokens]. Whether each is not text. The unknown token stands for text.
        starts_word: [tokens]. Whether each starts a word, for whole-word masking.
    """

    opening: tuple[int, ...]
    closing: tuple[int, ...]
    separator: int
    mask: int | None
    sentinels: tuple[int, ...]
    is_special: NDArray[np.bool_]
    starts_word: NDArray[np.bool_]

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        ids, backend = tokenizer.get_vocab(), tokenizer.backend_tokenizer
        bare = backend.encode("a", add_special_tokens=False).ids
        framed = backend.encode("a")
        first = framed.special_tokens_mask.index(0) if bare else 1
        sentinels = tuple(ids[name] for name in SENTINELS if name in ids)
        special = {*tokenizer.all_special_ids, *sentinels} - {tokenizer.unk_token_id}

        is_special, starts_word = np.zeros((2, max(ids.values()) + 1), bool)
        is_special[list(special)] = True
        inner = json.loads(backend.to_str())["model"].get("continuing_subword_prefix")
        # Without a mark on inner pieces, a word starts at a marked space or line break, or at
        # punctuation.
        start = re.compile(f"(?!{re.escape(inner)}.)" if inner else r"[▁ĠĊ\s!-/:-@\[-`{-~]")
        starts_word[[id for token, id in ids.items() if start.match(token)]] = True
        separator = separator_of(tokenizer)
        assert separator is not None
        return cls(
            opening=tuple(framed.ids[:first]),
            closing=tuple(framed.ids[first + len(bare) :]),
            separator=separator,
            mask=tokenizer.mask_token_id,
            sentinels=sentinels,
            is_special=is_special,
            starts_word=starts_word,
        )

    def __len__(self) -> int:
        return len(self.is_special)

    @property
    def frame_tokens(self) -> int:
        return len(self.opening) + len(self.closing)

    def frame(self, texts: Ragged) -> Ragged:
        return side_by_side(self.opening, texts, self.closing)
