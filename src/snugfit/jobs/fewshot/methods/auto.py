"""The `auto` method: frozen models encode the pool once, and regressions label it."""

from itertools import islice
from typing import Any

import numpy as np

from snugfit.core.console import log
from snugfit.core.examples import Examples
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.fewshot.context import FewshotContext
from snugfit.jobs.fewshot.methods import student
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.stages import Scoring
from snugfit.tasks.fewshot import experts
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.fewshot.experts import Matrix, centred, unit
from snugfit.tasks.fewshot.patterns import Pattern
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.fewshot.verbalizer import label_phrases

_LIKELY_WORDS, _SAMPLE_ROWS = 300, 256
_CLOZE_SHARE = 0.25  # the masked LM's weight in the similarity of rows, for self-training
_SMOOTHING = 0.01  # label smoothing, so that no logit is infinite
_NEAR_CHANCE = 1.25  # times the accuracy of guessing
_MASKS = {1: ("answer",), 2: ("topic", "opinion")}

# Views (a vector for each row) and hints (a score for each row and label, from the labels' names).
Features = tuple[dict[str, Matrix], dict[str, Matrix]]


def run(job: FewshotContext) -> TrainResult:
    def start() -> Scoring:
        return _teacher_logits(job).__getitem__

    return student.distil(job, job.stages.scored("teacher", "Labelling", job.count("pool"), start))


def _teacher_logits(job: FewshotContext) -> Matrix:
    shots = islice(job.rows("pool"), job.payload.shots)
    classes = np.array([job.labels.index(row.label) for row in shots], np.int64)
    # A name says what a text is about, but not what two texts are to each other.
    names = [label_phrases(meaning) for meaning in job.payload.meanings.values()]
    names = names if all(names) and (len(job.columns) == 1 or not len(classes)) else []
    views, hints = _by_embedding(job, names)
    combined = views["embedding"]
    if job.plan.patterns:
        cloze_views, cloze_hints = _by_cloze(job, names)
        views, hints = views | cloze_views, hints | cloze_hints
        cloze = np.hstack(list(cloze_views.values())) * (_CLOZE_SHARE / len(cloze_views)) ** 0.5
        combined = np.hstack([combined * (1 - _CLOZE_SHARE) ** 0.5, cloze])

    scores, weights, accuracy = experts.stack_experts(views, hints, classes, len(job.labels))
    tested = "" if accuracy is None else f"; right on {accuracy:.0%} of the rows when left out"
    log.info(f"Weights: {', '.join(f'{k} {share:.0%}' for k, share in weights.items())}{tested}")
    if accuracy is not None and accuracy < _NEAR_CHANCE / len(job.labels):
        log.warning(
            "That is hardly better than guessing. Check the labels, and try more rows or another "
            "--model."
        )
    if job.payload.has_pool:
        probabilities = experts.label_probs(
            experts.self_trained(combined, scores, classes), classes
        )
        probabilities = experts.propagated(combined, probabilities, len(classes))
    else:
        probabilities = experts.label_probs(scores, classes)
    return np.log(probabilities + _SMOOTHING / len(job.labels))


def _by_embedding(job: FewshotContext, names: list[tuple[str, ...]]) -> Features:
    vectors = unit(student.embedded(job)[1])
    views = {"embedding": unit(centred(vectors))}
    if not names:
        return views, {}
    model = job.new_student()
    phrases = [" or ".join(own) for own in names]
    texts = [(text,) for phrase in phrases for text in (phrase, f"This is about {phrase}.")]
    run = job.runner(model, Probe(compute=model.features))
    named = unit(run(job.student.tokenizer.encode(texts)).values).reshape(len(names), 2, -1)
    return views, {"name embedding": vectors @ unit(named.mean(1)).T}


def _by_cloze(job: FewshotContext, names: list[tuple[str, ...]]) -> Features:
    """Compute features at each mask: the logits of its likely words, and of the label names."""
    pattern, model = Pattern(job.payload.prompts[0][0], job.columns), job.masked_lm()

    def encode(rows: list[Row], tokenizer: Tokenizer) -> Examples:
        return pattern.encode([row.texts for row in rows], tokenizer, [1] * len(rows))

    def start() -> Scoring:
        store = job.store("pool", job.cloze.tokenizer, encode, "probe", pattern.template)
        job.report_cut(store, job.cloze, "rows in the pattern")
        run = job.runner(model, Probe(compute=lambda batch: model.features(model(batch))))
        return lambda rows: run(store.take(rows)).values

    states = job.stages.scored("cloze", "Asking the masked LM", job.count("pool"), start).whole()
    table, bias = (_array(part) for part in (model.decoder.weight, model.decoder.bias))
    masks = np.split(states, states.shape[1] // table.shape[1], 1)
    phrases = [job.cloze.tokenizer.encode_words(own) for own in names]
    named = np.array([np.mean([table[ids].mean(0) for ids in own], 0) for own in phrases])
    views, hints = {}, {}
    for mask, at_mask in zip(_MASKS[len(masks)], masks, strict=True):
        sample = at_mask[:: -(-len(at_mask) // _SAMPLE_ROWS)]
        likely = np.argsort(-softmax(sample @ table.T + bias).mean(0))[:_LIKELY_WORDS]
        views[f"{mask} words"] = unit(centred(at_mask) @ centred(table[likely]).T)
        if names:
            hints[f"name as {mask}"] = at_mask @ named.T
    return views, hints


def _array(parameter: Any) -> Any:
    return 0.0 if parameter is None else parameter.detach().cpu().numpy()
