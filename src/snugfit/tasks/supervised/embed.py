"""Text embeddings, trained so that a query's vector lies nearest to those of its passages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.errors import UserError, listed, quoted
from snugfit.core.examples import Examples, Ragged, offsets_of, positions_in
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.dataset.judgements import text_key
from snugfit.data.schema.rows import Row
from snugfit.data.schema.search_rows import has_classes
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.supervised.search import Search
from snugfit.tasks.supervised.sequence import pack_for_first_token
from snugfit.tasks.task import Arrays, Contrastive, Prediction, Run, upcast

if TYPE_CHECKING:
    from torch import Tensor, nn

_COSINE_SCALE = 20.0  # an inverse temperature, as in sentence-transformers
_PER_TOKEN = {"tokens", "segments"}
_PASSAGE_PROMPTS = "document", "passage", "corpus"


@dataclass(frozen=True)
class Targets:
    """What the loss needs of a global batch. Indices are into its texts.

    Attributes:
        queries: [rows].
        passages: [passages]. Each row's own first, in the order of the rows; then the negatives.
        excluded: [rows, passages]. Those that are no negatives for a row; or for scored pairs,
            [rows, rows], whether a row is not to be less similar than another.
    """

    queries: Array
    passages: Array
    excluded: Array


@dataclass(frozen=True)
class Embed(Search, Contrastive):
    """An example is a row's texts end to end: a query, its passage, and any negatives.

    Attributes:
        is_scored: Whether pairs are to be ordered by their grades, rather than matched.
        dimensions: The widths that vectors are cut to. Each has its own loss and scores.
        prompt: The name of the prompt that `predict` uses, if not the model's default.
        width ... prompts: The model's own settings; see `SentenceModules`.
    """

    is_scored: bool = False
    dimensions: tuple[int, ...] = ()
    prompt: str | None = None
    width: int = 0
    reads_first: bool = False
    normalize: bool = False
    is_dot: bool = False
    lowercase: bool = False
    default_prompt: str | None = None
    prompts: dict[str, str] = field(default_factory=dict)

    name = "embed"
    saved = ("dimensions", "prompt", "width", "reads_first", "normalize", "is_dot")
    saved += ("lowercase", "default_prompt", "prompts")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.width and not all(0 < size <= self.width for size in self.dimensions):
            raise UserError(
                f"--dimensions must lie from 1 to {self.width:,}, the width of this model's "
                f"vectors, not {', '.join(map(str, self.dimensions))}."
            )
        if self.width and self.prompt not in (None, *self.prompts):
            has = f"only {listed(self.prompts)}" if self.prompts else "nor any other"
            raise UserError(f"This model has no prompt {quoted(self.prompt)}, {has}. See --prompt.")

    @property
    def prefix(self) -> str:
        """The text of the chosen prompt, or else of the default one."""
        return self.prompts.get(self.prompt or self.default_prompt or "", "")

    @property
    def query_prefix(self) -> str:
        return self.prefix if self.prompt else self.prompts.get("query", self.prefix)

    @property
    def passage_prefix(self) -> str:
        found = [self.prompts[name] for name in _PASSAGE_PROMPTS if name in self.prompts]
        return max(found, key=bool, default=self.prompts.get(self.default_prompt or "", ""))

    @property
    def widths(self) -> list[int]:
        """The widths to use, the largest first."""
        return sorted(set(self.dimensions or [self.width]), reverse=True)

    @property
    def scale(self) -> float:
        """The factor from a similarity to a logit."""
        return 1.0 if self.is_dot else _COSINE_SCALE

    def prompted(self, text: str, prefix: str) -> tuple[str]:
        """Return a text as the tokenizer is to get it."""
        return ((prefix + text).lower() if self.lowercase else prefix + text,)

    def prompted_rows(self, rows: Sequence[Row]) -> list[tuple[str]]:
        """Return all the rows' texts: each one's first as a query, and the others as passages."""
        prefixes = self.query_prefix, self.passage_prefix
        return [self.prompted(x, prefixes[n > 0]) for row in rows for n, x in enumerate(row.texts)]

    def comparable(self, vectors: Array, width: int) -> Array:
        """Cut vectors, tensors or arrays, so that their dot product is the model's similarity."""
        return vectors[:, :width] if self.is_dot else _unit(vectors[:, :width])

    def before_training(self, model: Any, is_trained: bool) -> Self:
        return self.replace(dimensions=(*self.dimensions, self.width))

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        encoded = tokenizer.encode(self.prompted_rows(rows))
        firsts = offsets_of(np.array([len(row.texts) for row in rows]))
        keys = [text_key(x) for row in rows for x in (row.label if has_classes(row) else row.texts)]
        grades = [1 if has_classes(row) else row.label[0] for row in rows]
        columns = {
            name: Ragged(encoded[name].values, encoded[name].offsets[firsts])
            for name in encoded.columns.keys() & _PER_TOKEN
        }
        columns["lengths"] = Ragged(encoded["tokens"].lengths.astype(np.int32), firsts)
        columns["keys"] = Ragged(np.array(keys, np.int64), firsts)
        columns["grade"] = Ragged.from_scalars(np.array(grades, np.float64))
        cut = np.maximum.reduceat(encoded["cut"].values, firsts[:-1])
        return Examples(dict(sorted(columns.items())) | {"cut": Ragged.from_scalars(cut)})

    def split(self, examples: Examples) -> tuple[Examples, Arrays]:
        offsets, keys = offsets_of(examples["lengths"].values), examples["keys"]
        names = examples.columns.keys() & _PER_TOKEN
        texts = Examples({name: Ragged(examples[name].values, offsets) for name in names})
        places = positions_in(keys.offsets)
        return texts, {"keys": keys.values, "places": places, "grades": examples["grade"].values}

    def targets(self, labels: Arrays) -> Targets:
        queries, negatives = np.flatnonzero(labels["places"] == 0), labels["places"] > 1
        passages = np.concatenate([queries + 1, np.flatnonzero(negatives)])
        if self.is_scored:
            return Targets(queries, passages, labels["grades"][:, None] >= labels["grades"])
        # A passage is no negative for a query if some row pairs the two, or if they are one text.
        _, asked = np.unique(labels["keys"][queries], return_inverse=True)
        keys, ids = np.unique(labels["keys"], return_inverse=True)
        is_paired = np.zeros((asked.max() + 1, len(keys)), bool)
        is_paired[asked, ids[queries + 1]] = is_paired[asked, ids[queries]] = True
        excluded = is_paired[asked].take(ids[passages], 1)
        np.fill_diagonal(excluded, False)
        return Targets(queries, passages, excluded)

    def loss(self, vectors: Tensor, targets: Targets) -> Tensor:
        """Average the loss over the widths (Matryoshka, Kusupati et al. 2022)."""
        one, total = _cosent if self.is_scored else _in_batch, vectors.new_zeros(())
        for width in self.widths:
            cut = self.comparable(vectors, width)
            queries = self.scale * cut[targets.queries]
            total = total + one(queries, cut[targets.passages], targets.excluded)
        return total / len(self.widths)

    def collate(self, examples: Examples) -> Packed:
        if self.reads_first:
            return pack_for_first_token(examples)
        return pack(examples["tokens"], examples.columns.get("segments"))

    def outputs(self, model: nn.Module, batch: Packed) -> Tensor:
        return upcast(model(batch))

    def finished(self, vectors: NDArray[Any], normalize: bool | None = None) -> NDArray[Any]:
        """Cut the model's vectors short, and normalise them as it does unless told otherwise."""
        if self.widths[0] == self.width and normalize in (None, self.normalize):
            return vectors
        vectors = vectors[:, : self.widths[0]]
        return _unit(vectors) if (self.normalize if normalize is None else normalize) else vectors

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        rows = [row._replace(texts=self.prompted(row.texts[0], self.prefix)) for row in rows]
        vectors = self.finished(self.read(rows, tokenizer, run))
        return [{"embedding": vector} for vector in vectors.astype(np.float64).round(9).tolist()]


def _unit(vectors: Array) -> Array:
    return vectors * (vectors * vectors).sum(1)[:, None].clip(1e-24) ** -0.5


def _in_batch(queries: Tensor, passages: Tensor, excluded: Tensor) -> Tensor:
    """Compute the cross-entropy of each query's own passage among all (Henderson et al. 2017)."""
    logits = (queries @ passages.T).masked_fill(excluded, float("-inf"))
    return -logits.log_softmax(1).diagonal().mean()


def _cosent(firsts: Tensor, seconds: Tensor, excluded: Tensor) -> Tensor:
    """Penalise each pair for being more similar than one with a higher grade (CoSENT, Su 2022)."""
    logits = (firsts * seconds).sum(1)
    excess = (logits[:, None] - logits).masked_fill(excluded, -1e12).flatten()
    return excess.logsumexp(0).logaddexp(logits.new_zeros(()))
