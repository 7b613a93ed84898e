"""Token classification: a tag for each word, predicted at its first token, or for each token.

Long texts go through overlapping windows, and lose no word.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.schema.rows import BY_TOKEN, Row, spans_of
from snugfit.data.schema.spans import Span
from snugfit.data.schema.tags import (
    Entity,
    are_entity_tags,
    entities,
    nearest,
    parts,
    tags_of,
)
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics.label_scores import counts_by_name, f1_scores, macro_f1
from snugfit.tasks.metrics.row_scores import Answer, RowScores
from snugfit.tasks.supervised.tag_units import (
    Misfits,
    Offsets,
    Units,
    covering,
    units_of,
    words_around,
)
from snugfit.tasks.supervised.windows import borders, windows
from snugfit.tasks.task import MetricState, Prediction, Run, Supervised, log_softmax, rounded

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Batch:
    inputs: Packed
    tags: Array | None  # [units]; a student's are logits, [units, labels]


@dataclass(frozen=True)
class Tag(Supervised):
    """The task of tagging the units of a text: its words, or its tokens.

    Attributes:
        by_token: Whether the model has learnt a tag for every token, so that in raw text an entity
            may start or end inside a word.
    """

    labels: tuple[str, ...]
    overlap: int | None = None
    metric: str = "f1"
    by_token: bool = False

    name = "tag"
    choices = ("f1", "macro_f1", "accuracy", "loss")
    saved = ("overlap", "by_token")

    @classmethod
    def create(cls, labels: tuple[str, ...], config: Any) -> Self:
        return cls(labels) if are_entity_tags(labels) else cls(labels, metric="accuracy")

    def initial_bias(self, counts: NDArray[Any], rows: int) -> list[float]:
        """Return the tags' log priors, so that no steps go on learning that most words are O."""
        logits = np.log(counts + 1)
        return (logits - logits.mean()).tolist()

    @cached_property
    def _marks_entities(self) -> bool:
        return are_entity_tags(self.labels)

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        return self.replace(by_token=found.is_tagged_by_token and self._marks_entities)

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        every, tags = units_of(rows, tokenizer, by_token=True), list[str]()
        for index, (row, units) in enumerate(zip(rows, every, strict=True)):
            if self._marks_entities and BY_TOKEN in row.notes:
                # Raw text will not show where these words end, so every token needs a tag.
                edges = [*units.firsts, len(units.tokens)]
                found = [Entity(kind, edges[a], edges[b]) for kind, a, b in entities(row.label)]
                every[index] = units._replace(firsts=range(edges[-1]))
                tags += tags_of(found, edges[-1])
            else:
                tags += true_tags(row, units.offsets)
        examples = self._windows(every, tokenizer)
        ids = Ragged(self._ids(tags).astype(np.int32), examples["positions"].offsets)
        return Examples(examples.columns | {"tags": ids})

    def _ids(self, tags: Sequence[str]) -> Indices:
        ids = {tag: index for index, tag in enumerate(self.labels)}
        ids |= {tag: nearest(tag, self.labels) for tag in set(tags) - ids.keys()}
        return np.array([ids[tag] for tag in tags], np.int64)

    def _windows(self, rows: Sequence[Units], tokenizer: Tokenizer) -> Examples:
        """Return the windows, whose "positions" hold every unit once, in order."""
        cuts = [cut for units in rows for cut in self._cut(units, tokenizer)]
        columns = {
            "tokens": Ragged.from_rows([tokens for tokens, _ in cuts], np.int32),
            "positions": Ragged.from_rows([positions for _, positions in cuts], np.int32),
        }
        return Examples(columns)

    def _cut(self, units: Units, tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
        """Yield each window's tokens, and the positions of the units that it owns.

        A unit belongs to the window in which it has the most text on both sides.
        """
        (before, after), (tokens, firsts, _) = tokenizer.frame, units
        cuts = windows(len(tokens), tokenizer.max_length - len(before) - len(after), self.overlap)
        for cut, (start, stop) in zip(cuts, pairwise(borders(cuts)), strict=True):
            if own := firsts[bisect_left(firsts, start) : bisect_left(firsts, stop)]:
                positions = [first - cut.start + len(before) for first in own]
                yield [*before, *tokens[cut.start : cut.stop], *after], positions

    def collate(self, examples: Examples) -> Batch:
        tags = examples["tags"].values.astype(np.int64) if "tags" in examples.columns else None
        return Batch(pack(examples["tokens"], reads=examples["positions"]), tags)

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"tag": len(examples["tags"].values)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"tag": -self.outputs(model, batch).gather(1, batch.tags[:, None]).sum()}

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute log-probabilities, [units, labels]."""
        return log_softmax(model(batch.inputs))

    def sizes(self, examples: Examples) -> Indices:
        return examples["positions"].lengths

    def read(
        self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run
    ) -> Iterator[tuple[Row, Offsets, NDArray[Any]]]:
        """Run the model, and return each row with its units' offsets and their outputs."""
        units = units_of(rows, tokenizer, self.by_token)
        examples, offsets = self._windows(units, tokenizer), [each.offsets for each in units]
        outputs = run(examples).values if len(examples) else np.zeros((0, len(self.labels)))
        ends = np.cumsum(list(map(len, offsets)))
        return zip(rows, offsets, np.split(outputs, ends[:-1]), strict=True)

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        return [self._decode(*each) for each in self.read(rows, tokenizer, run)]

    def _decode(self, row: Row, offsets: Offsets, outputs: NDArray[Any]) -> Prediction:
        (text,), ids = row.texts, self._best(outputs)
        tags, scores = [self.labels[id] for id in ids], np.exp(outputs[np.arange(len(ids)), ids])
        found, spans = [], []
        for kind, first, stop in self._entities(tags):
            start, end = offsets[first][0], offsets[stop - 1][1]
            place = {"start": start, "end": end, "score": rounded(scores[first:stop].mean())}
            found.append({"text": text[start:end], "label": kind, **place})
            spans.append(Span(start, end, kind))
        if self.by_token and row.words is None:
            offsets = words_around(row, spans)
            tags = tags_of(covering(spans, offsets), len(offsets), last="I", only="B")
        return {"entities": found, "words": [text[a:b] for a, b in offsets], "tags": tags}

    def _best(self, outputs: NDArray[Any]) -> Indices:
        """Return each unit's tag id. Tokens get the likeliest tags that make whole entities."""
        ids = outputs.argmax(1)
        if not self.by_token or np.isfinite(self._moves[np.append(-1, ids)[:-1], ids]).all():
            return ids
        return viterbi(outputs, self._moves[-1], self._moves[:-1])

    @cached_property
    def _moves(self) -> NDArray[Any]:
        """[from, to]: 0 if a tag may follow another, else -inf. A last row is for the first tag."""
        roles, kinds = map(np.array, zip(*map(parts, self.labels), ("", ""), strict=True))
        goes_on = np.isin(roles, ["I", "E"]) & np.isin(kinds, kinds[roles == "B"])
        is_open = np.isin(roles, ["B", "I"])[:, None] & (kinds[:, None] == kinds)
        return np.where(goes_on & ~is_open, -np.inf, 0)[:, :-1]

    def _entities(self, tags: Sequence[str]) -> Sequence[tuple[str, int, int]]:
        """Return the tagged entities. For tags such as parts of speech, each word is one."""
        if self._marks_entities:
            return entities(tags)
        return [(tag, place, place + 1) for place, tag in enumerate(tags) if tag != "O"]

    @property
    def _kinds(self) -> list[str]:
        names = (parts(label)[1] if self._marks_entities else label for label in self.labels)
        return list(dict.fromkeys(names))

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        kinds = {name: index for index, name in enumerate(self._kinds)}
        counts = {key: np.zeros(len(kinds)) for key in ("true", "predicted", "right")}
        everything, tags, misfits = [], list[str](), Misfits()
        sums, answers = [], []
        for row, offsets, outputs in self.read(rows, tokenizer, run):
            predicted = set(self._entities([self.labels[id] for id in self._best(outputs)]))
            if row.offsets is None:
                true = set(self._entities(row.label))
            else:  # by characters, so that a span which the units cannot express is missed
                true = {(span.type, span.start, span.end) for span in spans_of(row)}
                predicted = {(kind, offsets[a][0], offsets[b - 1][1]) for kind, a, b in predicted}
                misfits += Misfits.of(row, offsets)
            for key, found in zip(counts, (true, predicted, true & predicted), strict=True):
                for kind, _, _ in found:
                    counts[key][kinds[kind]] += 1
            everything.append(outputs)
            tags += (own := true_tags(row, offsets))
            if self._marks_entities:
                sums.append((2 * len(true & predicted), len(true) + len(predicted)))
            else:
                sums.append((int((outputs.argmax(1) == self._ids(own)).sum()), len(own)))
            answers.append(Answer(row, *(_named(row, offsets, x) for x in (true, predicted))))
        metric = "f1" if self._marks_entities else "accuracy"
        outputs, ids = np.concatenate(everything), self._ids(tags)
        return counts | {
            "words": len(ids),
            "right_words": np.count_nonzero(outputs.argmax(1) == ids),
            "loss": 0 - outputs[np.arange(len(ids)), ids].sum(dtype=np.float64),
            "misfits": misfits,
            "by_row": RowScores.of(metric, [x for x, _ in sums], [x for _, x in sums], answers),
        }

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Compute the metrics of seqeval's default mode. "loss" and "accuracy" are over units."""
        right, true, predicted = state["right"], state["true"], state["predicted"]
        metrics = {
            "loss": state["loss"] / max(state["words"], 1),
            "accuracy": state["right_words"] / max(state["words"], 1),
            "f1": f1_scores(right.sum(), true.sum(), predicted.sum()),
            "precision": right.sum() / max(predicted.sum(), 1),
            "recall": right.sum() / max(true.sum(), 1),
            "macro_f1": macro_f1(right, true, predicted),
        }
        return {name: float(value) for name, value in metrics.items()}

    def by_label(self, state: MetricState) -> dict[str, Sequence[float]]:
        return counts_by_name(self._kinds, state["true"], state["predicted"], state["right"])

    def baseline(self, state: MetricState) -> tuple[str, float] | None:
        if self._marks_entities:
            return None
        commonest = max(state["true"].max(), state["words"] - state["true"].sum())  # or else O
        return "giving every word the commonest tag", commonest / max(state["words"], 1)

    def collapse(self, state: MetricState) -> str | None:
        if state["true"].any() and not state["predicted"].any():
            return "The model has collapsed: it finds no entity at all."
        return None


def _named(row: Row, offsets: Offsets, found: Iterable[tuple[str, int, int]]) -> list[str]:
    """Show entities as "Paris (LOC)". Their ends count characters in spans, and else units."""
    if row.offsets is None:
        found = [(kind, offsets[first][0], offsets[stop - 1][1]) for kind, first, stop in found]
    return [f"{row.texts[0][a:b]} ({kind})" for kind, a, b in sorted(found, key=lambda x: x[1:])]


def true_tags(row: Row, offsets: Offsets) -> Sequence[str]:
    if row.offsets is None:
        return row.label
    return tags_of(covering(spans_of(row), offsets), len(offsets))


def viterbi(outputs: NDArray[Any], first: NDArray[Any], moves: NDArray[Any]) -> Indices:
    """Return the path with the highest sum of `outputs` [steps, labels] and `moves` [from, to]."""
    best, back = outputs[0] + first, []
    for step in outputs[1:]:
        paths = best[:, None] + moves
        back.append(paths.argmax(0))
        best = paths.max(0) + step
    path = [best.argmax()]
    for sources in reversed(back):
        path.append(sources[path[-1]])
    return np.array(path[::-1])
