"""Judging every row's label by the other rows: a fit on a sample, and then one pass over all."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snugfit.core.console import Advance, log, progress
from snugfit.core.errors import UserError
from snugfit.data.dataset.judgements import text_key
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.labelling.features import vectors_of
from snugfit.jobs.labelling.targets import Targets
from snugfit.tasks.out_of_fold import FOLDS, Items, OutOfFold, doubts, flags

_SAMPLE_ITEMS = 50_000  # rows or words, drawn at random
_LEAST_ROWS = 20  # of each label are added to those, as far as a second such sample goes
_CHUNK_SHARE = 1 / 16
_SURE = 0.6  # a doubt at which another label is about three times as likely


class Doubted(NamedTuple):
    score: float
    row: Row  # its id is its place in the data
    suggested: list[list[int]]  # label ids for each item


@dataclass
class Findings:
    """What the pass adds up.

    Attributes:
        worst: The most doubtful rows, the worst first.
        doubtful: The number of rows for which another label is likelier.
        confusion: How often an item with the first label was taken for the second.
    """

    worst: list[Doubted] = field(default_factory=list)
    doubtful: int = 0
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)

    def keep(self, count: int) -> None:
        self.worst.sort(key=lambda each: (-each.score, int(each.row.id)))
        del self.worst[count:]


def find_doubts(rows: Labelled, targets: Targets, encoder: ModelRunner, count: int) -> Findings:
    """Score every row, and keep the `count` most doubtful. The encoder reads each row once."""
    folds, findings = _Folds(), Findings()

    def items_of(chunk: list[Row], vectors: Tensor, is_fitted: bool) -> tuple[Items, list[int]]:
        labels = [targets.of(row) for row in chunk]
        keys = [text_key(" ".join(" \0 ".join(row.texts).casefold().split())) for row in chunk]
        for key, own in zip(keys, labels, strict=True) if is_fitted else ():
            folds.add(key, own)
        placed, sizes = list(map(folds.of, keys)), list(map(len, labels))
        spread = (torch.tensor(x).repeat_interleave(torch.tensor(sizes)) for x in (placed, keys))
        return Items(vectors, _padded(list(chain.from_iterable(labels))), *spread), sizes

    with progress("Encoding", len(rows), "rows") as advance:
        encoded = _encoded(encoder, _side(rows, True), advance)
        sample = Items.join([items_of(chunk, vectors, True)[0] for chunk, vectors in encoded])
    if not len(sample.keys):
        raise UserError(f"{rows.source.name} has no words to review. Check --text.")
    sample = sample._replace(folds=torch.tensor(list(map(folds.of, sample.keys.tolist()))))
    log.info(f"Cross-validating on {len(sample.keys):,} {'words' if targets.is_tags else 'rows'}")
    judge = OutOfFold.fit(sample, len(targets.names), targets.task)

    def stored() -> Iterator[tuple[list[Row], Tensor]]:
        done = 0
        for chunk in in_chunks(_side(rows, True), _CHUNK_SHARE):
            start, done = done, done + sum(len(targets.of(row)) for row in chunk)
            advance(len(chunk))
            yield chunk, sample.vectors[start:done]

    with progress("Reviewing", len(rows), "rows") as advance:
        for chunk, vectors in chain(stored(), _encoded(encoder, _side(rows, False), advance)):
            _judge(judge, chunk, *items_of(chunk, vectors, False), findings)
            if len(findings.worst) > 2 * count:
                findings.keep(count)
    findings.keep(count)
    return findings


def _side(rows: Labelled, is_sampled: bool) -> Iterator[Row]:
    """Yield the rows of the sample, or all the others."""
    counts, is_tags = rows.label_counts, rows.source.schema.is_per_word
    share = _SAMPLE_ITEMS / (sum(counts.values()) if is_tags else len(rows))
    least = min(_LEAST_ROWS, _SAMPLE_ITEMS // len(counts))
    rng, seen, room = random.Random(0), Counter[str](), _SAMPLE_ITEMS
    for place, row in rows.numbered():
        labels = {row.label} if isinstance(row.label, str) else set(row.label)
        is_needed = room > 0 and any(seen[label] < least for label in labels)
        if is_needed:
            seen.update(labels)
            room -= len(row.texts[0].encode()) // 4 if is_tags else 1
        if (rng.random() < share or is_needed) == is_sampled:
            yield row._replace(id=str(place))


def _encoded(
    encoder: ModelRunner, rows: Iterable[Row], advance: Advance
) -> Iterator[tuple[list[Row], Tensor]]:
    for chunk, vectors in vectors_of(encoder, rows):
        advance(len(chunk))
        yield chunk, torch.from_numpy(vectors)


class _Folds:
    """Cuts the sample's rows of each label into runs of neighbours. Copies of a text stay together.

    Mistakes come in runs too, and within one fold they cannot vouch for each other.
    """

    def __init__(self) -> None:
        self._places, self._counts = dict[int, tuple[int, int]](), Counter[int]()

    def add(self, key: int, labels: list[list[int]]) -> None:
        if key not in self._places:
            label = max(chain.from_iterable(labels), default=-1)
            self._places[key] = label, self._counts[label]
            self._counts[label] += 1

    def of(self, key: int) -> int:
        if key not in self._places:  # so no head has seen it
            return key % FOLDS
        label, place = self._places[key]
        return (label + place * FOLDS // self._counts[label]) % FOLDS


def _padded(labels: list[list[int]]) -> Tensor:
    most = max([1, *map(len, labels)])
    padded = [each + [-1] * (most - len(each)) for each in labels]
    return torch.tensor(padded, dtype=torch.int64).reshape(-1, most)


def _judge(
    judge: OutOfFold, chunk: list[Row], items: Items, sizes: list[int], findings: Findings
) -> None:
    """Add a chunk to the findings. A row is as doubtful as its worst word, or label."""
    scores, given, changed = list[float](), list[list[int]](), list[list[int]]()
    for block in judge.blocks(items):
        probabilities, own = judge.probabilities(block), flags(block.labels, judge.count)
        found, likeliest = doubts(probabilities, own, judge.is_multilabel), probabilities.argmax(1)
        is_right = own.gather(1, likeliest[:, None]) > 0
        taken, real = torch.where(is_right, block.labels, likeliest[:, None]), block.labels >= 0
        findings.confusion.update(zip(block.labels[real].tolist(), taken[real].tolist()))  # noqa: B905
        given += [[label for label in each if label >= 0] for each in block.labels.tolist()]
        if judge.is_multilabel:
            scores += found.amax(1).tolist()
            changed += _changed_sets(found, own > 0, probabilities)
        else:
            scores += found.tolist()
            changed += likeliest[:, None].tolist()
    for row, end, size in zip(chunk, np.cumsum(sizes).tolist(), sizes, strict=True):
        places = range(end - size, end)
        worst = max((scores[n] for n in places), default=0.0)
        suggested = [changed[n] if scores[n] >= min(worst, _SURE) else given[n] for n in places]
        findings.worst.append(Doubted(worst, row, suggested))
        findings.doubtful += worst > 0.5


def _changed_sets(found: Tensor, own: Tensor, probabilities: Tensor) -> list[Any]:
    """Flip the labels that are surely wrong, or else the worst. If none is left, take the best."""
    limits = found.amax(1, keepdim=True).clamp(0.5, _SURE)
    chosen = own ^ (found >= limits)
    best, label = probabilities.masked_fill(own, 0).max(1)
    is_replaced = ~chosen.any(1) & (best > (probabilities * own).amax(1)) & own.any(1)
    chosen[is_replaced, label[is_replaced]] = True
    return [np.flatnonzero(each).tolist() for each in chosen.numpy()]
