"""Texts to token ids, exactly as the model's own tokenizer gives them."""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Ragged
from snugfit.core.files import fingerprint
from snugfit.data.schema.rows import as_pair

# `tokenizers` pairs each overflowing piece of one text with each of the other's: 1.7 GB for two
# texts of 20,000 tokens. Pairs whose lengths, in limits, multiply to more than this are cut here.
_LONG_PAIR = 100


def raw_tokenizer(serialized: str, split_special_tokens: bool) -> Any:
    """Load a `tokenizers` tokenizer from its JSON, with padding and truncation turned off."""
    tokenizer = tokenizers.Tokenizer.from_str(serialized)
    tokenizer.encode_special_tokens = split_special_tokens
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class Template(NamedTuple):
    """The special tokens around a text or a pair. None stands for each text in turn."""

    tokens: list[int | None]
    segments: list[int]

    @property
    def size(self) -> int:
        return len(self.tokens) - self.tokens.count(None)

    def fill(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """Return the tokens and segments of a model's input, given each text's bare tokens."""
        tokens, segments, remaining = list[int](), list[int](), iter(texts)
        for token, segment in zip(self.tokens, self.segments, strict=True):
            part = next(remaining) if token is None else [token]
            tokens += part
            segments += [segment] * len(part)
        return tokens, segments


class Tokenizer:
    """A `transformers` tokenizer with a length limit. Safe to share between threads."""

    def __init__(self, hf_tokenizer: Any, max_length: int, side: str | None = None) -> None:
        self.side = side or hf_tokenizer.truncation_side  # where a long text is cut
        self.hf_tokenizer = hf_tokenizer
        self.max_length = max_length
        self.has_segments = "token_type_ids" in hf_tokenizer.model_input_names
        self._rust = None
        if hf_tokenizer.is_fast:
            # Our own copy, since the wrapper changes its settings on every call.
            serialized = hf_tokenizer.backend_tokenizer.to_str()
            self._rust = raw_tokenizer(serialized, hf_tokenizer.split_special_tokens)
            self._rust.enable_truncation(max_length, direction=self.side)

    @cached_property
    def fingerprint(self) -> str:
        hf = self.hf_tokenizer
        if self._rust is not None:
            rules = self._rust.to_str()
        else:
            options = {k: v for k, v in hf.init_kwargs.items() if isinstance(v, bool)}
            rules = fingerprint(type(hf).__name__, hf.get_vocab(), options)
        sides = self.side, hf.split_special_tokens
        return fingerprint(rules, self.max_length, self.has_segments, sides)

    def encode(self, rows: Sequence[tuple[str, ...]]) -> Examples:
        """Encode single texts or pairs as "tokens", "cut" (1 if too long) and maybe "segments"."""
        rows = list(map(as_pair, rows))
        if self._rust is not None:
            most = _LONG_PAIR * self.max_length**2
            long = {n for n, row in enumerate(rows) if row[1:] and len(row[0]) * len(row[1]) > most}
            texts = ["" if n in long else row if row[1:] else row[0] for n, row in enumerate(rows)]
            encoded = self._rust.encode_batch_fast(texts)
            for n in long:
                encoded[n] = self._encode_long_pair(rows[n])
            tokens = [encoding.ids for encoding in encoded]
            segments = [encoding.type_ids for encoding in encoded] if self.has_segments else []
            cut = [bool(encoding.overflowing) for encoding in encoded]
        else:
            hf, limit = self.hf_tokenizer, self.max_length
            outputs = [hf(*row, truncation=True, max_length=limit) for row in rows]
            tokens = [output["input_ids"] for output in outputs]
            segments = [output["token_type_ids"] for output in outputs] if self.has_segments else []
            cut = [
                len(ids) == limit < len(hf.encode(*row, verbose=False))
                for ids, row in zip(tokens, rows, strict=True)
            ]
        columns = {
            "tokens": Ragged.from_rows(tokens, np.int32),
            "cut": Ragged.from_scalars(np.array(cut, np.uint8)),
        }
        if self.has_segments:
            columns["segments"] = Ragged.from_rows(segments, np.uint8)
        return Examples(columns)

    def _encode_long_pair(self, pair: tuple[str, ...]) -> SimpleNamespace:
        """Truncate the longer text first, as `tokenizers` does, and return a like encoding."""
        ids, room = self._bare(list(pair)), self.max_length - self.pair_template.size
        short = min(*map(len, ids), room // 2)
        sizes = (room - short, short) if len(ids[0]) > len(ids[1]) else (short, room - short)
        kept = [
            x[:size] if self.side == "right" else x[max(len(x) - size, 0) :]
            for x, size in zip(ids, sizes, strict=True)
        ]
        tokens, segments = self.pair_template.fill(kept)
        return SimpleNamespace(ids=tokens, type_ids=segments, overflowing=kept != ids)

    def encode_targets(self, texts: Sequence[str]) -> tuple[Ragged, list[bool]]:
        """Encode decoder targets, each with the end token, and say which were truncated."""
        end = self.hf_tokenizer.eos_token_id
        end = self.hf_tokenizer.sep_token_id if end is None else end
        rows = self.hf_tokenizer(text_target=list(texts), verbose=False)["input_ids"]
        rows = [row if end in row[-2:] else [*row, end] for row in rows]
        cut = [len(row) > self.max_length for row in rows]
        limit = self.max_length
        rows = [row[: limit - 1] + row[-1:] if len(row) > limit else row for row in rows]
        return Ragged.from_rows(rows, np.int32), cut

    def encode_whole(self, rows: Sequence[tuple[str, ...]]) -> list[Any]:
        """Return the untruncated `tokenizers` encodings of texts or pairs, with offsets."""
        if self._uncut is None:
            raise UserError(
                f"{type(self.hf_tokenizer).__name__} cannot say where in a text its tokens are, "
                "which answers and patterns need. Use a model that has a tokenizer.json."
            )
        return self._uncut.encode_batch([row if row[1:] else row[0] for row in rows])

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Encode each word as if after a space. One without tokens gets the unknown token."""
        unknown = [self.hf_tokenizer.unk_token_id or 0]
        return [ids or unknown for ids in self.encode_phrases(words)]

    def encode_phrases(self, phrases: Sequence[str], after_space: bool = True) -> list[list[int]]:
        return self._bare([self._space * after_space + phrase for phrase in phrases])

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a single text, and after it."""
        whole, (bare,) = self.encode([("a",)])["tokens"].values.tolist(), self._bare(["a"])
        start = next(n for n in range(len(whole)) if whole[n : n + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    @cached_property
    def template(self) -> Template:
        return self._template(("a",))

    @cached_property
    def pair_template(self) -> Template:
        return self._template(("a", "a"))

    def _template(self, texts: tuple[str, ...]) -> Template:
        if self._uncut is None:
            encoded = self.hf_tokenizer(*texts, return_token_type_ids=True)
            tokens, segments = encoded["input_ids"], encoded["token_type_ids"]
        else:
            encoding = self._uncut.encode(*texts)
            tokens, segments = encoding.ids, encoding.type_ids
        for bare in self._bare(list(texts)):
            start = next(n for n in range(len(tokens)) if tokens[n : n + len(bare)] == bare)
            tokens[start : start + len(bare)] = [None]
            del segments[start + 1 : start + len(bare)]
        return Template(tokens, segments)

    @cached_property
    def _space(self) -> str:
        """The prefix that puts a phrase after a space: " " for byte-level BPE, else ""."""
        both, first, second = self._bare(["a the", "a", "the"])
        return "" if both == first + second else " "

    @cached_property
    def _uncut(self) -> Any:
        if self._rust is None:
            return None
        return raw_tokenizer(self._rust.to_str(), self.hf_tokenizer.split_special_tokens)

    def _bare(self, texts: list[str]) -> list[list[int]]:
        if self._uncut is None:
            hf = self.hf_tokenizer
            return [hf.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [e.ids for e in self._uncut.encode_batch_fast(texts, add_special_tokens=False)]
