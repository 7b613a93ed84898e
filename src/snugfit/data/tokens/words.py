"""Splitting text into words, and checking that a tokenizer may be run on each word alone.

A word here is a run of whitespace and the run of other characters after it, so the words of a text
make up the whole of it.
"""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices

# Not to cut is always safe, so this also holds some that only older Unicode calls whitespace.
_WIDE_SPACES = "\x85\xa0\u1680\u180e\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200C))
)
_WIDE_SPACE_ENDS = np.array([int.from_bytes(space.encode()[-2:]) for space in _WIDE_SPACES])

_UNICODE_FORMS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}
# These change a character, or a character and its accents, whatever stands around it.
_LOCAL = _UNICODE_FORMS | {"BertNormalizer", "StripAccents", "Precompiled", "Nmt", "Strip"}
_DROP_WHITESPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_WORD_BY_WORD = _DROP_WHITESPACE | {"Punctuation", "Digits", "Metaspace"}
_PROBES = ("One two", "One\ntwo", "One\ttwo", "One\r\ntwo", " it's  3.5%\n\n café 你好 ")


def word_starts(text: NDArray[np.uint8], documents: Indices) -> Indices:
    """Return the byte offsets at which words start in UTF-8 `text`, given its documents'."""
    starts = np.zeros(len(text), bool)
    low = text <= 0x20
    np.greater(low[1:], low[:-1], out=starts[1:])
    places = np.flatnonzero(starts)
    first = text[places]
    starts[places[(first != 0x20) & (first != 0x0A) & (first != 0x0D) & (first != 0x09)]] = False
    wide = places[text[places - 1] >= 0x80]
    ends = text[wide - 2].astype(np.int64) << 8 | text[wide - 1]
    starts[wide[np.isin(ends, _WIDE_SPACE_ENDS, kind="table")]] = False
    starts[documents] = True
    return np.flatnonzero(starts)


def is_word_by_word(tokenizer: Any) -> bool:
    """Whether a text's tokens are always those of its words, one after another.

    That holds when no stage looks across the start of a run of whitespace. Any stage that is not
    known to be such makes the answer no.
    """
    rules = json.loads(tokenizer.to_str())
    normalizers = _stages(rules["normalizer"], "normalizers")
    splitters = _stages(rules["pre_tokenizer"], "pretokenizers")
    added = rules["added_tokens"]
    if not splitters or rules["model"].get("dropout"):
        return False
    if any(re.search(r"\S\s", token["content"]) for token in added):
        return False
    if any(token["single_word"] and token["content"][0].isspace() for token in added):
        return False

    if splitters[0]["type"] in _DROP_WHITESPACE:
        local = all(stage["type"] in _LOCAL or _replaces_locally(stage) for stage in normalizers)
        proven = local and all(
            stage["type"] in _WORD_BY_WORD and stage.get("prepend_scheme") != "first"
            for stage in splitters
        )
    else:
        # GPT-2's pattern keeps whitespace, but never joins it to what stands before it.
        proven = (
            [(s["type"], s.get("use_regex"), s.get("add_prefix_space")) for s in splitters]
            == [("ByteLevel", True, False)]
            and all(stage["type"] in _UNICODE_FORMS for stage in normalizers)
            and not any(token["rstrip"] for token in added)
        )
    # A table of replacements could still delete a kind of whitespace, and so join two words.
    return proven and all(_agrees(tokenizer, probe) for probe in _PROBES)


def _stages(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [part for inner in stage[key] for part in _stages(inner, key)]


def _replaces_locally(stage: dict[str, Any]) -> bool:
    if stage["type"] != "Replace":
        return False
    if (plain := stage["pattern"].get("String")) is not None:
        return not re.search(r"\s", plain)
    return (stage["pattern"]["Regex"], stage["content"]) == (" {2,}", " ")


def _agrees(tokenizer: Any, text: str) -> bool:
    whole, *words = tokenizer.encode_batch_fast(
        [text, *re.findall(r"\s*\S+|\s+", text)], add_special_tokens=False
    )
    return whole.ids == [token for word in words for token in word.ids]
