"""The results that the commands return, and that `--json` prints."""

from typing import Any, NotRequired, TypedDict


class Candidate(TypedDict):
    """A start that `train --budget` tried, with the result of its last trial."""

    model: str
    score: float
    seconds: float  # of all its trials
    metric: str
    rows: int  # half of them trained on, and the other half scored
    epochs: float  # 0 if only a head was fitted, on frozen features


class TrainResult(TypedDict):
    task: str
    steps: int
    rows: int  # trained on
    eval_rows: int
    train_tokens: int  # real tokens, special ones included, over all steps
    train_seconds: float  # in the loop, over all resumes: without start-up and the warm start
    resumed_from_step: int
    workers: int
    metrics: dict[str, float]  # of the saved model on the validation rows; empty without any
    warnings: list[str]


class Side(TypedDict):
    """A teacher or its student."""

    model: str
    metrics: dict[str, float]  # on the validation rows
    megabytes: float  # of its weights
    rows_per_second: float  # predicted, by all the workers


class FinetuneResult(TrainResult):
    model: str  # the start
    candidates: list[Candidate]  # empty without a budget
    loss: NotRequired[str]  # of embed, rank and a student, in words
    baselines: NotRequired[dict[str, dict[str, float]]]  # the metrics of their "start" and "bm25"
    kept_start: NotRequired[bool]  # whether training did harm, so that the start was saved
    teacher: NotRequired[Side]
    student: NotRequired[Side]
    agreement: NotRequired[float]  # the student's score, with the teacher's answers as the labels
    unlabeled_rows: NotRequired[int]  # of `rows`


class ChangedLabel(TypedDict):
    """A label on which two models differ."""

    label: str
    count: int  # in the data
    f1: float
    other: float  # the other model's


class ChangedRow(TypedDict):
    """A row that two models get differently right."""

    row: int | None  # counted from 1; None for a query that is no row's first text
    text: str
    label: Any  # None for a query
    predicted: Any  # for a query, its score
    other: Any  # the other model's
    change: str  # "better" or "worse"


class Against(TypedDict):
    """The other model of `evaluate --against`."""

    model: str
    metrics: dict[str, float]
    difference: float  # in the main metric: the first model's less this one's
    interval: list[float]  # of the difference
    p_value: float  # how often so large a difference comes by chance
    verdict: str
    better: int  # the rows on which the first model does better
    worse: int
    labels: list[ChangedLabel]  # the largest change first
    rows: list[ChangedRow]  # up to 25 of each kind, likewise


class EvaluateResult(TypedDict):
    task: str
    rows: int
    queries: NotRequired[int]  # for embed and rank: those that the metrics are averaged over
    metrics: dict[str, float]
    metric: NotRequired[str]  # the main one
    interval: NotRequired[list[float]]  # its low and high end, at 95%
    against: NotRequired[Against]


class ExportResult(TypedDict):
    task: str
    int8: bool
    megabytes: float
    difference: float  # the largest, between its logits and the model's on random tokens
    largest_logit: float  # of the model's, to compare that with
    metrics: dict[str, float]  # on the `eval` data; empty without any
    source_metrics: dict[str, float]  # the model's
    trusted: bool | None  # to stand in for the model; None if it takes more `eval` rows to tell
    verdict: str  # why, and what to do


class Sizes(TypedDict):
    tokens: dict[str, int]  # the "median", "p95" and "longest" of a sample of the rows, uncut
    max_length: int
    cut_share: float
    steps: int
    minutes: float  # an estimate, for those steps on this machine


class CheckResult(Sizes):
    task: str
    model: str  # the start
    format: str
    text: list[str]  # the columns
    label: list[str]
    rows: int  # with a label, any that would be held out included
    eval_rows: int
    unlabeled_rows: int  # that a teacher would label; 0 without one
    labels: dict[str, int]  # how often each class, tag or type of span occurs
    entities: dict[str, int]  # how many there are of each type; empty unless tags mark entities
    warnings: list[str]


class Duplicate(TypedDict):
    """Two rows with nearly the same text and different labels."""

    rows: list[dict[str, Any]]  # each with "row", "text", "label" and "place"
    similarity: float


class Confusion(TypedDict):
    """Two labels that are hard to tell apart."""

    labels: list[str]
    mistakes: int  # rows or words of either that were taken for the other
    share: float  # the mean of each label's share of those


class ReviewResult(TypedDict):
    task: str
    model: str
    reviewed: int
    doubtful: int  # of those rows, for how many another label is likelier
    rows: list[dict[str, Any]]  # "row", "text", "label", "suggested" and "score"; the worst first
    duplicates: list[Duplicate]  # the 100 most alike
    duplicate_count: int
    confusions: list[Confusion]


class SuggestResult(TypedDict):
    task: str
    candidates: int  # the pool's rows that could have been picked
    rows: list[dict[str, Any]]  # as in a review, with "label" None; the most useful first


class GlueScores(TypedDict):
    """One task's dev-set scores, by metric."""

    mean: dict[str, float]
    deviation: dict[str, float]
    seeds: list[dict[str, float]]
    best: str  # the folder of the run whose predictions are submitted


class GlueResult(TypedDict):
    tasks: dict[str, GlueScores]
    score: float  # the mean over tasks, each task's metrics being averaged first
    missing: list[str]  # the files that the submission lacks


class Fill(TypedDict):
    """The prediction at one mask."""

    token: str  # for T5, the whole span
    score: float  # its probability
    others: list[dict[str, Any]]  # the next likeliest, each with "token" and "score"


class Filled(TypedDict):
    """A text with its masks filled."""

    text: str
    masks: list[Fill]


class SourceResult(TypedDict):
    source: str
    format: str
    documents: int
    tokens: int
    skipped: int  # records
    skipped_by_reason: dict[str, int]


class PrepareResult(TypedDict):
    """Totals for the whole store, including what earlier calls added."""

    documents: int
    tokens: int  # no special ones
    skipped: int
    sources: list[SourceResult]


class ShardSet(TypedDict):
    files: int  # to train on, in each bin
    bins: int
    rows: int  # to train on
    test_rows: int
    max_predictions: int


class ShardsResult(TypedDict):
    format: str
    sets: dict[str, ShardSet]  # by length, which is the folder's name
    usage: str  # the settings to give the reader
