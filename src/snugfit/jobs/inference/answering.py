"""A classifier's answers under --top-k, --min-score, --min-accuracy and --off-topic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, flag
from snugfit.jobs.inference.trust_file import Trust
from snugfit.jobs.options import AnswerOptions
from snugfit.models.hub import TRUST
from snugfit.tasks.metrics.coverage import Coverage, rows_needed
from snugfit.tasks.metrics.off_topic import FEWEST_ROWS, Topic
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.states import WithStates
from snugfit.tasks.task import Prediction, rounded

if TYPE_CHECKING:
    from snugfit.jobs.inference.model_info import ModelInfo


@dataclass(frozen=True)
class Answering:
    top_k: int | None = None
    min_score: float = 0.0
    topic: Topic | None = None

    def reader(self, task: Classify) -> Classify:
        """Return the task whose `log_probabilities` are what `predictions` takes."""
        if self.topic is None:
            return task
        return WithStates(task.labels, overlap=task.overlap, layer=self.topic.layer)

    def predictions(self, labels: Sequence[str], outputs: NDArray[Any]) -> list[Prediction]:
        logs, states = np.split(outputs, [len(labels)], 1)
        best = np.argsort(-logs, 1, kind="stable")[:, : self.top_k or 1]
        scores, found = np.exp(np.take_along_axis(logs, best, 1)), []
        for row in zip(best.tolist(), scores.tolist(), strict=True):
            top = [{"label": labels[n], "score": rounded(x)} for n, x in zip(*row, strict=True)]
            is_sure = not rounded(row[1][0]) < self.min_score
            found.append(top[0] | ({} if is_sure else {"label": None}))
            found[-1] |= {"top": top} if self.top_k else {}
        if self.topic:
            for prediction, is_off in zip(found, self.topic.excludes(logs, states), strict=True):
                prediction["off_topic"] = bool(is_off)
        return found


def answering_for(trained: ModelInfo, options: AnswerOptions) -> Answering | None:
    """Check the options against what the model has stored. None asks for its usual predictions."""
    limits = options.min_score, options.min_accuracy
    is_usual = limits == (None, None) and not (options.top_k or options.off_topic)
    if options.top_k and trained.task == "embed" and not getattr(options, "corpus", None):
        raise UserError("--top-k is for searching. Name the passages with predict --corpus FILE.")
    if is_usual or trained.task != "classify":
        return None
    if None not in limits:
        raise UserError("--min-score and --min-accuracy both set the threshold. Pass only one.")
    score = options.min_score or 0.0
    topic = _topic(trained) if options.off_topic else None
    if options.min_accuracy is not None:
        score = _threshold(_coverage(trained), options.min_accuracy)
    return Answering(options.top_k, score, topic)


def _stored(trained: ModelInfo, option: str) -> Trust:
    if trust := Trust.read(trained.folder):
        return trust
    name = trained.folder.name
    again = f"train it again with --overwrite{', and export that' if trained.export else ''}"
    why, how = "an earlier version made it, or the file was not copied", again
    if not trained.columns.text:
        why, how = (
            "snugfit did not train it",
            f"run: snugfit train DATA --model {name} --out FOLDER",
        )
    raise UserError(
        f"{flag(option)} needs {TRUST}, which {name} lacks: {why}.\nUse --min-score, or {how}."
    )


def _coverage(trained: ModelInfo) -> Coverage:
    if coverage := _stored(trained, "min_accuracy").coverage:
        return coverage
    raise UserError(
        f"{trained.folder.name} had no validation rows, so there are too few rows to tell which "
        "score gives --min-accuracy.\nTrain it with --eval FILE, or use --min-score: `snugfit "
        "evaluate --report FILE.html` shows what each score gives on labelled rows."
    )


def _topic(trained: ModelInfo) -> Topic:
    if topic := _stored(trained, "off_topic").topic:
        return topic
    raise UserError(
        f"{trained.folder.name} cannot mark off-topic texts. That takes {FEWEST_ROWS} training "
        "texts or more, and a classifier of the BERT family, DeBERTa or ModernBERT that uses no "
        "pattern.\nLeave --off-topic out, or use --min-score."
    )


def _threshold(coverage: Coverage, accuracy: float) -> float:
    wanted, rows = f"--min-accuracy {accuracy:g}", counted(coverage.rows, "validation row")
    if found := coverage.reaching(accuracy):
        log.info(
            f"{wanted} answers at a score of {found.score:g} or more. That is "
            f"{found.answered / coverage.rows:.0%} of the {rows}, and "
            f"{found.right / found.answered:.1%} of those are right."
        )
        return found.score
    most = math.floor(100 * coverage.highest_accuracy()) / 100
    lower = f"ask for {most:g} or less" if most else "use --min-score"
    needed = rows_needed(accuracy)
    surest = next((x for x in reversed(coverage.thresholds) if x.answered >= needed), None)
    if surest and surest.right < accuracy * surest.answered:
        raise UserError(
            f"No score gives {wanted} on the {rows}: even of the {surest.answered:,} with the "
            f"highest scores, {surest.right / surest.answered:.1%} are right.\nImprove the model "
            f"or its labels, or {lower}."
        )
    raise UserError(
        f"With {rows}, there are too few rows to tell which score gives {wanted}. That takes "
        f"{needed:,} answers without an error, and more with any.\nTrain with more of them (--eval "
        f"FILE or --eval-share), or {lower}."
    )
