"""What each job returns, and `--json` prints."""

from typing import TypedDict


class TrainResult(TypedDict):
    task: str
    steps: int
    rows: int  # trained on
    eval_rows: int
    train_tokens: int  # real tokens, special ones included, over all steps
    train_seconds: float  # in the loop, over all legs: without start-up and the warm start
    resumed_from_step: int
    workers: int
    metrics: dict[str, float]  # of the saved model on the validation rows; empty without any
    warnings: list[str]


class EvaluateResult(TypedDict):
    task: str
    rows: int
    metrics: dict[str, float]
