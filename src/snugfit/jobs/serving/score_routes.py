"""The routes of models that score a whole text or pair: classes, numbers and relevance."""

from dataclasses import replace
from typing import Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from snugfit.data.schema.rows import Row
from snugfit.jobs.serving.bodies import Classification, ClassificationParameters, Reranking
from snugfit.jobs.serving.inputs import one_or_each, rows_of
from snugfit.jobs.serving.model import Call, outputs, predictions
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.supervised.classify import Classify

_FUNCTIONS = {
    "softmax": softmax,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": lambda logits: logits,
}


class LabelScore(TypedDict):
    label: str | None  # None under the server's --min-score or --min-accuracy
    score: float
    off_topic: NotRequired[bool]  # of the input, with the server's --off-topic


class Ranked(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


async def classify(call: Call, body: Classification) -> list[LabelScore] | list[list[LabelScore]]:
    """Score every label, the best first. Without `parameters`, a flat list is one text or pair."""
    trained, given = call.model.trained, body.parameters or ClassificationParameters()
    inputs: Any = body.inputs
    is_flat = isinstance(inputs, list) and {type(each) for each in inputs} == {str}
    if is_flat and (body.parameters is None or len(inputs) == trained.texts > 1):
        inputs = tuple(inputs)
    takes_any = trained.texts == 1 and not trained.is_cloze  # as in TEI
    rows = rows_of(call.model, inputs, (1, 2) if takes_any else ())
    function = "none" if body.raw_scores else given.function_to_apply
    if (answering := call.model.answering) and function in (None, "softmax"):
        most = given.top_k or answering.top_k
        found = [each[:most] for each in await call.run(_answers, rows, body)]
    else:
        scores = await call.run(_logits if function else _scores, rows, body)
        scores = _FUNCTIONS[function or "none"](scores)
        found = [_best_first(call.model.labels, row, given.top_k) for row in scores]
    # Hugging Face's client always sends `parameters`, and expects a list for each input.
    return one_or_each(inputs, found) if body.parameters is None else found


async def classify_each(
    call: Call, body: Classification
) -> list[LabelScore] | list[list[LabelScore]]:
    """As /predict, except that a model trained on single texts takes a flat list as a batch."""
    if call.model.trained.texts == 1 and isinstance(body.inputs, list):
        body.inputs = [[each] if isinstance(each, str) else each for each in body.inputs]
    return await classify(call, body)


async def rerank(call: Call, body: Reranking) -> list[Ranked]:
    """Score each text against the query, the best first."""
    rows = rows_of(call.model, [(body.query, text) for text in body.texts])
    scores = await call.run(_logits if body.raw_scores else _scores, rows, body)
    ranked = [Ranked(index=n, score=float(score)) for n, (score,) in enumerate(scores)]
    for each in ranked if body.return_text else ():
        each["text"] = body.texts[each["index"]]
    return sorted(ranked, key=lambda each: -each["score"])


def _best_first(
    labels: tuple[str, ...], scores: NDArray[Any], most: int | None
) -> list[LabelScore]:
    values = (scores.round(7) if len(labels) > 1 else scores).tolist()  # one may be in any unit
    order = np.argsort(-scores, kind="stable").tolist()[:most]
    return [{"label": labels[n], "score": values[n]} for n in order]


def _answers(runner: Any, rows: list[Row]) -> list[list[Any]]:
    """Rank every label of each row, or give one null label if the model holds back."""
    ranking = replace(runner.answering, top_k=len(runner.task.labels))
    found = []
    for each in predictions(replace(runner, answering=ranking), rows):
        top = each.pop("top")
        found.append([each] if each["label"] is None else [each | entry for entry in top])
    return found


def _scores(runner: Any, rows: list[Row]) -> NDArray[Any]:
    """Compute the scores that `predict` gives, for every label: [rows, labels]."""
    if isinstance(runner.task, Classify):
        return np.exp(runner.task.log_probabilities(rows, runner.tokenizer, runner.run))
    found = predictions(runner, rows)
    return np.array([[*x["scores"].values()] if "scores" in x else [x["score"]] for x in found])


class _Logits(Classify):
    def outputs(self, model: Any, batch: Any) -> Any:
        return self.logits(model, batch)


def _logits(runner: Any, rows: list[Row]) -> NDArray[Any]:
    """Compute [rows, labels]. A cloze, or a text in several windows, has log-probabilities."""
    if type(task := runner.task) is Classify:
        runner = replace(runner, task=_Logits(task.labels, overlap=task.overlap))
    if isinstance(task, Classify):
        return runner.task.log_probabilities(rows, runner.tokenizer, runner.run)
    return outputs(runner, rows).reshape(len(rows), -1)
