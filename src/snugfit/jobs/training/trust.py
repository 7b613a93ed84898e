"""Measuring a trained classifier, so that it can later tell when not to answer."""

import numpy as np

from snugfit.data.tokens.plan import sample_rows
from snugfit.data.tokens.store import Store
from snugfit.engine.evaluation import outputs_in_order
from snugfit.jobs.defaults import topic_rows
from snugfit.jobs.inference.trust_file import Trust
from snugfit.jobs.training.setup import TrainContext
from snugfit.tasks.metrics import calibration
from snugfit.tasks.metrics.off_topic import FEWEST_ROWS, Topic, least_logit
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.states import WithStates
from snugfit.tasks.task import MetricState

_CHUNK_ROWS = 256


def trust_of(
    context: TrainContext, task: Classify, validated: MetricState, texts: Store | None, reads: float
) -> Trust:
    """Measure the model as it stands. Every worker must make this call.

    Args:
        validated: The metric state of the validation rows; empty without any.
        texts: The training texts; None for a model that reads them through a pattern.
        reads: The rows that the model could have read in the time that it took to train.
    """
    coverage = calibration.coverage_of(validated) if validated else None
    if texts is None or len(texts) < FEWEST_ROWS or (layer := context.model.topic_layer) is None:
        return Trust(coverage, None)
    sample, parts = sample_rows(len(texts), topic_rows(reads), 0), []
    reader = WithStates(task.labels, layer=layer)
    for start in range(0, len(sample), _CHUNK_ROWS):
        inputs = texts.take(sample[start : start + _CHUNK_ROWS])
        outputs = outputs_in_order(context.model, reader, context.scoring, inputs, context.comm)
        parts.append(outputs.values[:, len(task.labels) :].copy())
    states = np.concatenate(parts)
    if not np.isfinite(states).all():
        return Trust(coverage, None)
    # Of two classes, a low logit says only that the text lies between them.
    least = least_logit(validated["logits"]) if validated and len(task.labels) > 2 else 0.0
    return Trust(coverage, Topic.fit(layer, states, least / validated.get("temperature", 1)))
