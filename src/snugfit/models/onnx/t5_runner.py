"""Generating and scoring text with an exported T5, and without torch."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices, Ragged
from snugfit.core.packed import Packed, PackedPair
from snugfit.models.generation.cache import Cache, Shape, cpu_batches
from snugfit.models.generation.processors import Mask, Scores
from snugfit.models.generation.search import Step, search
from snugfit.models.generation.settings import Settings
from snugfit.models.onnx.runner import open_session

ENCODER, DECODER = "encoder.onnx", "decoder.onnx"
_ENCODED_TOKENS = 1024  # at once
_USUAL_TARGET = 128  # tokens, for which a batch that is scored leaves room


class ExportedT5:
    """Two ONNX sessions that do for numpy batches what `Seq2SeqModel` does. Threads may share it.

    Args:
        generation: The model's generation config.
    """

    def __init__(self, folder: Path, generation: dict[str, Any]) -> None:
        self._sessions = open_session(folder / ENCODER), open_session(folder / DECODER)
        keys = [x.shape for x in self._sessions[1].get_inputs() if "source_keys" in x.name]
        self._shape, self._generation = Shape(len(keys), keys[0][1], keys[0][3]), generation

    def decoder(self, batch: Packed) -> "ExportedDecoder":
        return ExportedDecoder(*self._sessions, self._shape, Ragged(batch.tokens, batch.offsets))

    def batches(self, lengths: Indices, tokens: int) -> list[Indices]:
        return self.batches_to_write(lengths, tokens, _USUAL_TARGET, 1)

    def batches_to_write(
        self, lengths: Indices, tokens: int, most: int, beams: int | None
    ) -> list[Indices]:
        return cpu_batches(lengths, tokens, self._shape, Settings.of(self._generation, most, beams))

    def write(self, batch: Packed, most: int, beams: int | None) -> Indices:
        return search(self.decoder(batch), Settings.of(self._generation, most, beams))

    def losses(self, batch: PackedPair, targets: Indices) -> Scores:
        return -self.forced_scores(batch, targets[:, None], normalise=True)[:, 0]

    def forced_scores(self, batch: PackedPair, named: Indices, normalise: bool) -> Scores:
        """Score the `named` tokens, [target tokens, any], with teacher forcing."""
        decoder, scores = self.decoder(batch.source), np.empty(named.shape, np.float32)
        places, ends = batch.target.offsets[:-1, None], batch.target.offsets[1:, None]
        while len(places):
            mask = np.ones((len(places), 1, decoder.cache.used + 1), bool)
            step = decoder.step(batch.target.tokens[places], mask, named[places], 1, normalise)
            scores[places] = step.named_scores
            kept = decoder.cache.keep((places + 1 < ends)[:, 0])
            places, ends = places[kept] + 1, ends[kept]
        return scores


class ExportedDecoder:
    """The `Decoder` of an exported T5, for a batch of sources."""

    def __init__(self, encoder: Any, decoder: Any, shape: Shape, sources: Ragged) -> None:
        self._session, lengths = decoder, sources.lengths
        self.cache = Cache(lengths, shape, partial(np.zeros, dtype=np.float32))
        # Only rows of one length are encoded together, so that none depends on another.
        for length in np.unique(lengths).tolist():
            alike = np.flatnonzero(lengths == length)
            for rows in np.array_split(alike, -(-len(alike) // (_ENCODED_TOKENS // length or 1))):
                tokens = sources.take(rows).values.reshape(len(rows), length)
                (encoded,) = encoder.run(None, {"input_ids": tokens})
                self.cache.source[:, :, rows, :, :length] = self._as_cached(encoded)

    def step(self, tokens: Indices, mask: Mask, named: Indices, k: int, normalise: bool) -> Step:
        logits = self._logits(tokens, mask)
        total = np.apply_along_axis(_log_sum_exp, 2, logits)[..., None] if normalise else 0
        of_named = np.take_along_axis(logits, named, 2)
        np.put_along_axis(logits, named, -np.inf, 2)
        top = np.apply_along_axis(_top, 2, logits, k) if k > 1 else logits.argmax(2, keepdims=True)
        return Step(top, np.take_along_axis(logits, top, 2) - total, of_named - total)

    def _logits(self, tokens: Indices, mask: Mask) -> Scores:
        cache, (rows, beams) = self.cache, tokens.shape
        new, slots = cache.extend(beams), cache.target.shape[4]
        unused = np.zeros((rows, beams, slots - new.start), bool)
        mask = np.concatenate([mask[..., : new.start], unused, mask[..., new]], 2)
        places = np.r_[:slots, new]
        inputs = {
            "input_ids": tokens,
            "target_mask": mask[:, None],
            "distances": (places // beams - new.start // beams)[None],
            "source_mask": cache.source_mask,
        }
        for side, layers in ("target", cache.target), ("source", cache.source):
            for depth, (keys, values) in enumerate(layers):
                inputs |= {f"{side}_keys.{depth}": keys, f"{side}_values.{depth}": values}
        logits, key_values = self._session.run(None, inputs)
        cache.target[..., new, :] = self._as_cached(key_values)
        return logits

    def _as_cached(self, key_values: NDArray[Any]) -> NDArray[Any]:
        """Give a graph's keys and values, [rows, tokens, all of them], the axes of the cache."""
        layers, heads, width = self.cache.shape
        apart = key_values.reshape(*key_values.shape[:2], layers, 2, heads, width)
        return apart.transpose(2, 3, 0, 4, 1, 5)


def _log_sum_exp(logits: Scores) -> Any:
    """For one beam, whose logits stay in the processor's cache between the passes."""
    highest = logits.max()
    return highest + np.log(np.exp(logits - highest).sum())


def _top(logits: Scores, k: int) -> Indices:
    """Return the tokens of one beam's `k` highest logits, in any order."""
    k = min(k, len(logits))
    return logits.argpartition(-k)[-k:]
