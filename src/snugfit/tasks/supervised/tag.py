"""Token classification: a tag for each word, predicted at its first token.

Long texts go through overlapping windows, and lose no word.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import regex
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.schema.rows import Row
from snugfit.data.schema.tags import are_entity_tags, entities, nearest, parts
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics.label_scores import counts_by_name, f1_scores, macro_f1
from snugfit.tasks.supervised.windows import borders, windows
from snugfit.tasks.task import MetricState, Prediction, Run, Supervised, log_softmax, rounded

if TYPE_CHECKING:
    from torch import Tensor, nn

# Raw text is cut much as tagged corpora are: links, handles and numbers whole, 's and punctuation
# apart, and a character at a time in scripts that have no spaces.
_WORD = regex.compile(
    r"https?://\S*[\w/]|[@#]\w+|\d+(?:[.,:]\d+)+|(?<=\w)['\u2019]s\b"
    r"|[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|(?=\S)\X",
    regex.VERSION1,
)


@dataclass(frozen=True)
class Batch:
    inputs: Packed
    tags: Array | None  # [words]


def word_spans(row: Row) -> list[tuple[int, int]]:
    """Return each word's character offsets in the row's text."""
    if row.words is None:
        return [match.span() for match in _WORD.finditer(row.texts[0])]
    starts = accumulate((len(word) + 1 for word in row.words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, row.words, strict=False)]


@dataclass(frozen=True)
class Tag(Supervised):
    labels: tuple[str, ...]
    overlap: int | None = None
    metric: str = "f1"

    name = "tag"
    choices = ("f1", "macro_f1", "accuracy", "loss")
    saved = ("overlap",)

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

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        examples, _ = self._windows(rows, tokenizer)
        tags = Ragged(self._ids(rows).astype(np.int32), examples["positions"].offsets)
        return Examples(examples.columns | {"tags": tags})

    def _ids(self, rows: Sequence[Row]) -> Indices:
        tags = [tag for row in rows for tag in row.label]
        ids = {tag: index for index, tag in enumerate(self.labels)}
        ids |= {tag: nearest(tag, self.labels) for tag in set(tags) - ids.keys()}
        return np.array([ids[tag] for tag in tags], np.int64)

    def _windows(
        self, rows: Sequence[Row], tokenizer: Tokenizer
    ) -> tuple[Examples, list[list[tuple[int, int]]]]:
        """Return the windows, whose "positions" hold every word once in order, and word spans."""
        spans = [word_spans(row) for row in rows]
        words = [[row.texts[0][a:b] for a, b in at] for row, at in zip(rows, spans, strict=True)]
        different = list(set(chain.from_iterable(words)))
        pieces = dict(zip(different, tokenizer.encode_words(different), strict=True))
        cuts = [cut for row in words for cut in self._cut([pieces[w] for w in row], tokenizer)]
        columns = {
            "tokens": Ragged.from_rows([tokens for tokens, _ in cuts], np.int32),
            "positions": Ragged.from_rows([positions for _, positions in cuts], np.int32),
        }
        return Examples(columns), spans

    def _cut(
        self, words: list[list[int]], tokenizer: Tokenizer
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yield each window's tokens, and the positions of the words that it owns.

        A word belongs to the window in which it has the most text on both sides.
        """
        before, after = tokenizer.frame
        tokens = list(chain.from_iterable(words))
        firsts = list(accumulate(map(len, words), initial=0))[:-1]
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
        """Compute log-probabilities, [words, labels]."""
        return log_softmax(model(batch.inputs))

    def sizes(self, examples: Examples) -> Indices:
        return examples["positions"].lengths

    def _read(
        self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run
    ) -> Iterator[tuple[Row, list[tuple[int, int]], NDArray[Any]]]:
        """Run the model, and return each row with its word spans and their outputs."""
        examples, spans = self._windows(rows, tokenizer)
        outputs = run(examples).values if len(examples) else np.zeros((0, len(self.labels)))
        ends = np.cumsum([len(words) for words in spans])
        return zip(rows, spans, np.split(outputs, ends[:-1]), strict=True)

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        return [self._decode(*each) for each in self._read(rows, tokenizer, run)]

    def _decode(self, row: Row, spans: list[tuple[int, int]], outputs: NDArray[Any]) -> Prediction:
        (text,), tags = row.texts, [self.labels[index] for index in outputs.argmax(1)]
        scores, found = np.exp(outputs.max(1)), []
        for kind, first, stop in self._entities(tags):
            start, end = spans[first][0], spans[stop - 1][1]
            place = {"start": start, "end": end, "score": rounded(scores[first:stop].mean())}
            found.append({"text": text[start:end], "label": kind, **place})
        return {"entities": found, "words": [text[a:b] for a, b in spans], "tags": tags}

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
        everything = []
        for row, _, outputs in self._read(rows, tokenizer, run):
            true = set(self._entities(row.label))
            predicted = set(self._entities([self.labels[index] for index in outputs.argmax(1)]))
            for key, found in zip(counts, (true, predicted, true & predicted), strict=True):
                for kind, _, _ in found:
                    counts[key][kinds[kind]] += 1
            everything.append(outputs)
        outputs, ids = np.concatenate(everything), self._ids(rows)
        return counts | {
            "words": len(ids),
            "right_words": np.count_nonzero(outputs.argmax(1) == ids),
            "loss": 0 - outputs[np.arange(len(ids)), ids].sum(dtype=np.float64),
        }

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Compute the metrics of seqeval's default mode. "loss" and "accuracy" are over words."""
        right, true, predicted = state["right"], state["true"], state["predicted"]
        metrics = {
            "loss": state["loss"] / state["words"],
            "accuracy": state["right_words"] / state["words"],
            "f1": f1_scores(right.sum(), true.sum(), predicted.sum()),
            "precision": right.sum() / max(predicted.sum(), 1),
            "recall": right.sum() / max(true.sum(), 1),
            "macro_f1": macro_f1(right, true, predicted),
        }
        return {name: float(value) for name, value in metrics.items()}

    def by_label(self, state: MetricState) -> dict[str, Sequence[float]]:
        return counts_by_name(self._kinds, state["true"], state["predicted"], state["right"])

    def collapse(self, state: MetricState) -> str | None:
        if state["true"].any() and not state["predicted"].any():
            return "The model has collapsed: it finds no entity at all."
        return None
