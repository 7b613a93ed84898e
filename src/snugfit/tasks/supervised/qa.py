"""Extractive question answering: the answer is a slice of the context, or there is none."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.schema.cells import answer_start
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics.answer_scores import score_answer
from snugfit.tasks.metrics.row_scores import Answer, RowScores
from snugfit.tasks.supervised.windows import windows
from snugfit.tasks.task import MetricState, Prediction, Run, Supervised, rounded, upcast

if TYPE_CHECKING:
    from torch import Tensor, nn

_CANDIDATES = 20
_USUAL_ANSWER_TOKENS = 30
# The no-answer thresholds that can be chosen. The metric state has the scores for each of them.
_GRID = np.arange(-400, 401) / 20


@dataclass(frozen=True)
class Batch:
    inputs: Packed
    # The tokens as a rectangle, [sequences, longest], for a softmax over each sequence.
    places: Array | None = None
    padding: Array | None = None
    spans: Array | None = None  # [sequences, 2]: the positions of the first token and the last


class Window(NamedTuple):
    tokens: list[int]
    segments: list[int]
    first: int  # the position of its first token of the context
    characters: NDArray[Any]  # [those tokens, 2]: where each starts and ends in the context
    null: int  # the position that stands for "not here"
    span: tuple[int, int]  # of the first answer, or twice `null`
    cut: bool  # whether the question was truncated


class Candidate(NamedTuple):
    start: int  # in characters
    end: int
    start_logit: float
    end_logit: float

    @property
    def logit(self) -> float:
        return self.start_logit + self.end_logit


class NBest(NamedTuple):
    candidates: list[Candidate]  # the best first
    null: Candidate  # from the window that is surest that it has an answer
    loss: float  # summed over the windows
    windows: int

    @property
    def null_odds(self) -> float:
        return self.null.logit - self.candidates[0].logit if self.candidates else 1e4


@dataclass(frozen=True)
class QuestionAnswering(Supervised):
    """The task of predicting an answer's first and last token, in windows over the context.

    Attributes:
        no_answer_threshold: The answer is empty if the null odds exceed it. None always answers.
        with_candidates: Whether predictions also hold what SQuAD's other two files need.
    """

    overlap: int | None = None
    no_answer_threshold: float | None = None
    max_answer_tokens: int | None = None
    with_candidates: bool = False
    metric: str = "f1"

    name = "qa"
    choices = ("f1", "exact_match", "loss")
    saved = ("overlap", "no_answer_threshold", "max_answer_tokens")
    cut_warning = "Cut the question of {rows} to half of {length:,} tokens."
    check_rows = 4  # it has no collapse to notice

    @classmethod
    def create(cls, labels: tuple[str, ...], config: Any) -> Self:
        return cls()

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        lengths = np.concatenate([np.diff(x["span"].values.reshape(-1, 2))[:, 0] for x in examples])
        longest = max(_USUAL_ANSWER_TOKENS, int(np.quantile(lengths, 0.995, method="higher")) + 1)
        threshold = 0.0 if "unanswerable" in found.notes else None
        return replace(self, max_answer_tokens=longest, no_answer_threshold=threshold)

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        cuts = [window for row in self._windows(rows, tokenizer) for window in row]
        spans = Ragged.from_rows([window.span for window in cuts], np.int32)
        return Examples(_examples(cuts, tokenizer).columns | {"span": spans})

    def _windows(self, rows: Sequence[Row], tokenizer: Tokenizer) -> list[list[Window]]:
        encodings = tokenizer.encode_whole([row.texts for row in rows])
        return [list(self._cut(*each, tokenizer)) for each in zip(rows, encodings, strict=True)]

    def _cut(self, row: Row, encoding: Any, tokenizer: Tokenizer) -> Iterator[Window]:
        ids, types, owners = encoding.ids, encoding.type_ids, encoding.sequence_ids
        asked, size = owners.count(0), owners.count(1)
        first = owners.index(1) if size else len(ids)
        room = tokenizer.max_length - (len(ids) - asked - size)
        kept = min(asked, room // 2) if asked + size > room else asked
        dropped = range(owners.index(0) + kept, owners.index(0) + asked) if asked else range(0)
        before = [place for place in range(first) if place not in dropped]
        after = range(first + size, len(ids))
        characters = np.array(encoding.offsets[first : first + size], np.int64).reshape(-1, 2)
        answer = _answer_tokens(row, characters)
        for cut in windows(size, room - kept, self.overlap):
            body = slice(first + cut.start, first + cut.stop)
            tokens, segments = (
                [*(x[n] for n in before), *x[body], *(x[n] for n in after)] for x in (ids, types)
            )
            ends_with_cls = tokens[-1] == tokenizer.hf_tokenizer.cls_token_id  # XLNet
            null = len(tokens) - 1 if ends_with_cls else 0
            span = null, null
            if answer and answer[0] in cut and answer[1] in cut:
                span = answer[0] - cut.start + len(before), answer[1] - cut.start + len(before)
            place = len(before), characters[cut.start : cut.stop]
            yield Window(tokens, segments, *place, null, span, bool(dropped) and not cut.start)

    def collate(self, examples: Examples) -> Batch:
        tokens = examples["tokens"]
        inputs = pack(tokens, examples.columns.get("segments"))
        if "span" not in examples.columns:
            return Batch(inputs)
        columns = np.arange(tokens.lengths.max())
        padding = columns >= tokens.lengths[:, None]
        places = (tokens.offsets[:-1, None] + columns) * ~padding
        spans = examples["span"].values.astype(np.int64).reshape(-1, 2)
        return Batch(inputs, places, padding, spans)

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"span": 2 * len(examples)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits = self.outputs(model, batch).index_select(0, batch.places.flatten())
        logits = logits.unflatten(0, batch.places.shape).masked_fill(batch.padding[..., None], -1e9)
        return {"span": -logits.log_softmax(1).gather(1, batch.spans[:, None]).sum()}

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute the logits of the answer's start and end, [tokens, 2]."""
        return upcast(model(batch.inputs))

    def sizes(self, examples: Examples) -> Indices:
        return examples["tokens"].lengths

    def _read(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> Iterator[NBest]:
        by_row = self._windows(rows, tokenizer)
        outputs = iter(run(_examples([w for row in by_row for w in row], tokenizer)).rows())
        for row, cuts in zip(rows, by_row, strict=True):
            found, nulls, loss = [], [], 0.0
            for window, logits in zip(cuts, outputs, strict=False):
                found += self._candidates(row.texts[1], window, logits)
                nulls.append(Candidate(0, 0, *logits[window.null].tolist()))
                chosen = logits[window.span, (0, 1)]
                loss += float((np.logaddexp.reduce(logits.astype(np.float64)) - chosen).mean())
            different: dict[tuple[int, int], Candidate] = {}
            for candidate in sorted(found, key=lambda candidate: -candidate.logit):
                different.setdefault((candidate.start, candidate.end), candidate)
            null = min(nulls, key=lambda candidate: candidate.logit)
            yield NBest(list(different.values())[:_CANDIDATES], null, loss, len(cuts))

    def _candidates(self, context: str, window: Window, logits: NDArray[Any]) -> list[Candidate]:
        logits = logits[window.first : window.first + len(window.characters)]
        starts, ends = np.argsort(-logits, 0, kind="stable")[:_CANDIDATES].T
        lengths = ends - starts[:, None]
        limit = self.max_answer_tokens or _USUAL_ANSWER_TOKENS
        rows, columns = np.nonzero((lengths >= 0) & (lengths < limit))
        starts, ends = starts[rows], ends[columns]
        best = np.argsort(-logits[starts, 0] - logits[ends, 1], kind="stable")[:_CANDIDATES]
        starts, ends = starts[best], ends[best]
        firsts, lasts = window.characters[starts, 0], window.characters[ends, 1]
        cells = (x.tolist() for x in (firsts, lasts, logits[starts, 0], logits[ends, 1]))
        found = (
            Candidate(*_trimmed(context, start, end), start_logit, end_logit)
            for start, end, start_logit, end_logit in zip(*cells, strict=True)
        )
        return [candidate for candidate in found if candidate.start < candidate.end]

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        nbests = self._read(rows, tokenizer, run)
        return [self._decode(*each) for each in zip(rows, nbests, strict=True)]

    def _decode(self, row: Row, nbest: NBest) -> Prediction:
        context, threshold = row.texts[1], self.no_answer_threshold
        kept = nbest.candidates + [nbest.null] * (threshold is not None)
        kept = kept or [nbest.null]
        logits = np.array([candidate.logit for candidate in kept])
        scores = np.exp(logits - np.logaddexp.reduce(logits))
        chosen = -1 if threshold is not None and nbest.null_odds > threshold else 0
        start, end, _, _ = kept[chosen]
        place = {"start": start, "end": end, "score": rounded(scores[chosen])}
        prediction = {"id": row.id, "answer": context[start:end], **place}
        if not self.with_candidates:
            return prediction
        candidates = [
            {
                "text": context[kept[n].start : kept[n].end],
                "probability": rounded(scores[n]),
                "start_logit": kept[n].start_logit,
                "end_logit": kept[n].end_logit,
                "start": kept[n].start,
                "end": kept[n].end,
            }
            for n in np.argsort(-logits, kind="stable")
        ]
        return prediction | {"candidates": candidates, "null_odds": nbest.null_odds}

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        own = self.no_answer_threshold
        may_abstain, thresholds = own is not None, np.append(_GRID, np.inf if own is None else own)
        scores, loss, cuts = np.zeros((len(thresholds), 2)), 0.0, 0
        f1, answers = [], []
        for row, nbest in zip(rows, self._read(rows, tokenizer, run), strict=True):
            start, end, _, _ = [*nbest.candidates, nbest.null][0]
            references = [text for text, _ in row.label]
            answered = score_answer(row.texts[1][start:end], references, may_abstain)
            empty = score_answer("", references, may_abstain)
            abstains = nbest.null_odds > thresholds
            scores += np.where(abstains[:, None], empty, answered)
            f1.append((empty if abstains[-1] else answered)[1])
            given = "" if abstains[-1] else row.texts[1][start:end]
            answers.append(Answer(row, [*references, ""][0], given))
            loss, cuts = loss + nbest.loss, cuts + nbest.windows
        state = {"rows": len(rows), "loss": loss, "windows": cuts, "scores": scores}
        return state | {"by_row": RowScores.of("f1", f1, answers=answers)}

    def tuned(self, state: MetricState) -> Self:
        if self.no_answer_threshold is None:
            return self
        f1 = state["scores"][:-1, 1]
        tied = _GRID[f1 >= f1.max() - 1e-9]
        return replace(self, no_answer_threshold=float(tied[np.abs(tied).argmin()]))

    def metrics(self, state: MetricState) -> dict[str, float]:
        # After the grid comes the threshold that the state was made with.
        row = np.append(np.flatnonzero(self.no_answer_threshold == _GRID), -1)[0]
        exact, f1 = (state["scores"][row] / state["rows"]).tolist()
        return {"loss": state["loss"] / state["windows"], "exact_match": exact, "f1": f1}


def _examples(cuts: list[Window], tokenizer: Tokenizer) -> Examples:
    columns = {
        "tokens": Ragged.from_rows([window.tokens for window in cuts], np.int32),
        "cut": Ragged.from_scalars(np.array([window.cut for window in cuts], np.uint8)),
    }
    if tokenizer.has_segments:
        columns["segments"] = Ragged.from_rows([window.segments for window in cuts], np.uint8)
    return Examples(columns)


def _answer_tokens(row: Row, characters: NDArray[Any]) -> tuple[int, int] | None:
    """Return the first and last context tokens that overlap the row's first answer."""
    if not row.label:
        return None
    start = answer_start(row.texts[1], *row.label[0])
    start, end = _trimmed(row.texts[1], start, start + len(row.label[0][0]))
    touched = np.flatnonzero((characters[:, 1] > start) & (characters[:, 0] < end))
    return (int(touched[0]), int(touched[-1])) if len(touched) else None


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Strip the spaces that some tokens include from a span, and add the accents others omit."""
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    while start < end < len(text) and unicodedata.category(text[end]) == "Mn":
        end += 1
    return start, end
