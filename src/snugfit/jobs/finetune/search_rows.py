"""The rows that a search model trains on: grouped by query, and with any mined negatives."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted
from snugfit.core.files import fingerprint
from snugfit.data.dataset.cached_rows import CachedRows, cache_rows
from snugfit.data.dataset.judgements import Summary, grouped
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.schema.rows import Row
from snugfit.data.schema.search_rows import has_classes
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs.inference.mining import Retrieve, by_bm25, with_negatives
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.inference.retrieval import Hits, embedded
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.options import TrainOptions
from snugfit.tasks.task import Supervised

_FORMAT = 2
_RANK_NEGATIVES = 3  # for each relevant passage, if the data has none
_ROW_NEGATIVES = 16  # a query with more has its relevant passages repeated


@dataclass(frozen=True)
class SearchRows:
    """Rows as `Embed.encode` or `Rank.encode` takes them, in the cache."""

    rows: CachedRows
    summary: Summary
    loss: str

    @property
    def fingerprint(self) -> str:
        return self.rows.folder.name

    def suited(self, task: Supervised, options: TrainOptions) -> Supervised:
        """Set a task's loss and metric."""
        usual = "spearman" if self.summary.wants_correlation(task.name) else "ndcg_10"
        loss = {"is_scored": self.summary.is_scored} if task.name == "embed" else {}
        return task.replace(metric=options.metric or usual, **loss)

    @cached_property
    def _count(self) -> int:
        return self.rows.count()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)


def search_rows(
    rows: Labelled, options: TrainOptions, start: ModelInfo | None
) -> SearchRows | None:
    """Regroup a search task's rows. An embedding `start` mines the negatives, or else BM25."""
    if rows.source.task not in SEARCH_TASKS:
        return None
    source, is_rank = rows.source, rows.source.task == "rank"

    def summarise() -> dict[str, Summary]:
        with grouped(rows) as data:
            return {"summary": data.summary}

    entry = f"searches/{_FORMAT}-{rows.fingerprint}"
    summary = Summary(*source.cached_json(entry, "search.json", _FORMAT, summarise)["summary"])
    count = options.hard_negatives
    if count is None:
        count = _RANK_NEGATIVES * (is_rank and not summary.has_negatives)
    _check(rows, summary, count, options)
    miner = start if count and not is_rank else None

    def made() -> Iterator[Row]:
        with grouped(rows) as data:
            queries = data.queries()
            if count:
                log.info(f"Mining {counted(count, 'negative')} for each pair")
                retrieve = _by_model(miner, options) if miner else by_bm25
                queries = with_negatives(queries, lambda x: count * _positives(x), retrieve)
            for query in queries:
                yield from _as_pairs(query, summary) if is_rank else _as_tuples(query, summary)
        source.check_unchanged()

    mined_by = miner and (miner.folder.fingerprint(), miner.decoding, options.max_length)
    key = fingerprint(_FORMAT, rows.fingerprint, count, mined_by)
    loss = _describe_loss(summary, is_rank, count, bool(options.dimensions))
    return SearchRows(cache_rows(key, made()), summary, loss)


def _check(rows: Labelled, summary: Summary, negatives: int, options: TrainOptions) -> None:
    name, is_rank = rows.source.name, rows.source.task == "rank"
    if summary.is_scored and negatives:
        raise UserError(
            f"--hard-negatives needs relevant passages, and {name} has scores. Leave it out."
        )
    if summary.is_scored and summary.low == summary.high:
        raise UserError(f"{name}: every pair has the score {summary.low:g}. Check --label.")
    if is_rank and not (summary.has_negatives or negatives):
        raise UserError(
            f"{name} has only relevant passages, and a reranker needs others too. Leave "
            "--hard-negatives out, or add pairs labelled 0."
        )
    has_own = is_rank or negatives or (summary.has_negatives and not summary.is_scored)
    if options.batch_size == 1 and not has_own:
        raise UserError("The loss compares the rows of a batch. Raise --batch-size.")
    if options.metric == "spearman" and not summary.has_negatives:
        raise UserError(f"--metric spearman needs scores, and {name} has none. Leave it out.")
    if summary.is_scored:
        return
    lack = "only one text" if summary.has_classes else "no relevant passage"
    units = "classes" if summary.has_classes else "queries"
    answered = summary.queries - summary.unanswered
    if not answered:
        raise UserError(f"{name}: all the {units} have {lack}. Check --text and --label.")
    if answered < 2 and not summary.has_negatives:
        raise UserError(
            f"{name}: it takes two {units} or more to train on, besides any held out, since each "
            "gives the others their negatives. Add rows."
        )
    if summary.has_one_passage:
        raise UserError(f"{name}: every row has the same passage. Check --text.")
    if summary.unanswered:
        fate = "Their passages serve as negatives" if is_rank else "They are left out"
        count = f"{summary.unanswered:,} of the {summary.queries:,} {units}"
        log.warning(f"{count} to train on in {name} have {lack}. {fate}.")


def _describe_loss(summary: Summary, is_rank: bool, mined: int, is_nested: bool) -> str:
    added = f", with {counted(mined, 'mined negative')} each" * bool(mined)
    if is_rank:
        kind = "scored" if summary.is_scored else "judged" if summary.has_negatives else "relevant"
        return f"binary cross-entropy, on {kind} pairs{added}"
    if summary.is_scored:
        loss = "CoSENT, on scored pairs"
    else:
        kind = "pairs with negatives" if summary.has_negatives else "pairs"
        kind = "pairs of texts from one class" if summary.has_classes else kind
        loss = f"multiple-negatives ranking (in-batch negatives), on {kind}{added}"
    return loss + ", at each of --dimensions (Matryoshka)" * is_nested


def _by_model(start: ModelInfo, options: TrainOptions) -> Retrieve:
    here = replace(options, device="auto") if options.ray_address else options
    load = cache(partial(start.load, here))

    def retrieve(passages: list[Row], queries: list[Row], count: int) -> Iterable[Hits]:
        scorer = Scorer.local(load())
        task, outputs = scorer.info.task.replace(dimensions=()), partial(scorer.outputs, quiet=True)
        with embedded(task, outputs, passages) as corpus:
            yield from corpus.search(queries, count)

    return retrieve


def _positives(query: Row) -> int:
    return 1 if has_classes(query) else sum(grade > 0 for grade in query.label)


def _as_pairs(query: Row, summary: Summary) -> Iterator[Row]:
    for passage, grade in zip(query.texts[1:], query.label, strict=True):
        yield query._replace(texts=(query.texts[0], passage), label=(summary.share(grade),))


def _as_tuples(query: Row, summary: Summary) -> Iterator[Row]:
    """Give each relevant passage a row, and deal the query's negatives out among those."""
    if summary.has_classes:
        yield query
        return
    if summary.is_scored:
        yield from _as_pairs(query, summary)
        return
    graded = list(zip(query.texts[1:], query.label, strict=True))
    positives = [text for text, grade in graded if grade > 0]
    negatives = [text for text, grade in graded if grade <= 0]
    count = max(len(positives), math.ceil(len(negatives) / _ROW_NEGATIVES)) if positives else 0
    for index in range(count):
        own = negatives[index::count]
        texts = query.texts[0], positives[index % len(positives)], *own
        yield query._replace(texts=texts, label=(1.0, *[0.0] * len(own)))
