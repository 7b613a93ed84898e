"""SetFit's contrastive loss (Tunstall et al. 2022): texts of one class get similar embeddings."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.core.examples import Examples, Indices, Ragged, offsets_of
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.sequence import Batch, pack_for_first_token
from snugfit.tasks.task import upcast

if TYPE_CHECKING:
    from torch import Tensor

_PER_TOKEN = {"tokens", "segments"}


@dataclass(frozen=True)
class Pairs:
    """A sampler of pairs of rows. `classes` has each row's class, and two or more distinct ones."""

    classes: Indices

    @cached_property
    def _order(self) -> Indices:
        return np.argsort(self.classes, kind="stable")

    def partners(self, rows: Indices, alike: Any, rng: np.random.Generator) -> Indices:
        """Draw each row a partner: of its class where `alike`, and else of another class.

        A class's only row is its own positive partner.
        """
        counts, classes = np.bincount(self.classes), self.classes[rows]
        starts, sizes = offsets_of(counts)[classes], counts[classes]
        own = np.argsort(self._order)[rows] - starts
        inside = starts + (own + rng.integers(1, np.maximum(sizes, 2))) % sizes
        outside = (starts + rng.integers(sizes, len(self.classes))) % len(self.classes)
        return self._order[np.where(alike, inside, outside)]


def paired(examples: Examples) -> Examples:
    """Merge every two neighbours into one example, so that no micro-batch can separate them."""
    classes, firsts = examples["class"].values, examples["tokens"].lengths[::2]
    columns = {
        name: Ragged(examples[name].values, examples[name].offsets[::2])
        for name in examples.columns.keys() & _PER_TOKEN
    }
    alike = (classes[::2] == classes[1::2]).astype(np.float32)
    own = {"first": Ragged.from_scalars(firsts), "alike": Ragged.from_scalars(alike)}
    return Examples(columns | own)


@dataclass(frozen=True)
class Contrast(Classify):
    """The task of regressing a pair's cosine similarity to 0 or 1, on examples from `paired`."""

    def collate(self, examples: Examples) -> Batch:
        firsts = examples["first"].values
        lengths = np.stack([firsts, examples["tokens"].lengths - firsts], 1).ravel()
        texts = {
            name: Ragged(examples[name].values, offsets_of(lengths))
            for name in examples.columns.keys() & _PER_TOKEN
        }
        # Attention is cheapest by length, so the targets say where each pair's texts went.
        order = np.argsort(-lengths, kind="stable")
        inputs = pack_for_first_token(Examples(texts).take(order))
        return Batch(inputs, np.argsort(order).reshape(-1, 2), examples["alike"].values)

    def losses(self, model: Any, batch: Any) -> dict[str, Tensor]:
        vectors = upcast(model.features(batch.inputs))
        vectors = vectors / vectors.norm(dim=1, keepdim=True).clamp_min(1e-8)
        cosines = (vectors[batch.targets[:, 0]] * vectors[batch.targets[:, 1]]).sum(1)
        return {"class": (cosines - batch.weights).square().sum()}
