"""The stand-in tokenizer of an export that writes text: it also encodes and decodes targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snugfit.data.tokens.bare_tokenizer import BareTokenizer
from snugfit.data.tokens.tokenizer import raw_tokenizer

# What `clean_up_tokenization_spaces` takes the spaces out of, in order.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"


@dataclass(frozen=True)
class BareTargetTokenizer(BareTokenizer):
    eos_token_id: int | None
    sep_token_id: int | None
    clean_up_tokenization_spaces: bool

    def __call__(self, text_target: list[str], verbose: bool) -> dict[str, list[list[int]]]:
        return {"input_ids": [each.ids for each in self._uncut.encode_batch_fast(text_target)]}

    def batch_decode(self, rows: list[list[int]], skip_special_tokens: bool) -> list[str]:
        backend = self.backend_tokenizer
        texts = backend.decode_batch(rows, skip_special_tokens=skip_special_tokens)
        if self.clean_up_tokenization_spaces and type(backend.model).__name__ != "BPE":
            for spaced in _SPACED:
                texts = [text.replace(spaced, spaced.strip()) for text in texts]
        return texts

    @cached_property
    def _uncut(self) -> Any:
        return raw_tokenizer(self.backend_tokenizer.to_str(), self.split_special_tokens)
