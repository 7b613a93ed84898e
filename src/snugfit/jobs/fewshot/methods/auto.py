"""The `auto` method: frozen models encode the pool once, and regressions label it."""

from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from snugfit.core.console import log
from snugfit.core.examples import Examples, Indices
from snugfit.data.schema.rows import Row, as_pair
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.fewshot.context import FewshotContext, StartingModel
from snugfit.jobs.fewshot.methods import student
from snugfit.jobs.fewshot.names import phrases_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.stages import Scoring
from snugfit.tasks.fewshot import embeddings, experts, inference
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.fewshot.experts import Features, Matrix, centred, unit
from snugfit.tasks.fewshot.patterns import Pattern
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.task import Run

_LIKELY_WORDS, _SAMPLE_ROWS = 300, 256
_CLOZE_SHARE = 0.25  # the masked LM's weight in the similarity of rows, for self-training
_SMOOTHING = 0.01  # label smoothing, so that no logit is infinite
_NEAR_CHANCE = 1.25  # times the accuracy of guessing
_MASKS = {1: ("answer",), 2: ("topic", "opinion")}


def run(job: FewshotContext) -> TrainResult:
    def start() -> Scoring:
        return _teacher_logits(job).__getitem__

    return student.distil(job, job.stages.scored("teacher", "Labelling", job.count("pool"), start))


def _teacher_logits(job: FewshotContext) -> Matrix:
    shots = islice(job.rows("pool"), job.payload.shots)
    classes = np.array([job.labels.index(row.label) for row in shots], np.int64)
    # A name says what a text is about, but not what two texts are to each other.
    names = phrases_of(job.payload.meanings) if len(job.columns) == 1 or not len(classes) else []
    views, hints = _by_encoder(job, names, classes)
    combined = views["embedding"]
    if job.plan.patterns:
        cloze_views, cloze_hints = _by_cloze(job, names)
        views, hints = views | cloze_views, hints | cloze_hints
        cloze = np.hstack(list(cloze_views.values())) * (_CLOZE_SHARE / len(cloze_views)) ** 0.5
        combined = np.hstack([combined * (1 - _CLOZE_SHARE) ** 0.5, cloze])
    if job.payload.nli:
        nli_views, nli_hints = _by_inference(job, classes)
        views, hints = views | nli_views, hints | nli_hints

    labels, favoured = len(job.labels), (inference.EXPERT, embeddings.SIMILARITY)
    scores, weights, accuracy = experts.stack_experts(views, hints, classes, labels, favoured)
    tested = "" if accuracy is None else f"; right on {accuracy:.0%} of the rows when left out"
    log.info(f"Weights: {', '.join(f'{k} {share:.0%}' for k, share in weights.items())}{tested}")
    if accuracy is not None and accuracy < _NEAR_CHANCE / len(job.labels):
        log.warning(
            "That is hardly better than guessing. Check the labels, and try more rows or another "
            "--model."
        )
    # Neighbours in the embedding share a topic, and would drown what the favoured experts know.
    if job.payload.has_pool and not weights.keys() & favoured:
        probabilities = experts.label_probs(
            experts.self_trained(combined, scores, classes), classes
        )
        probabilities = experts.propagated(combined, probabilities, len(classes))
    else:
        probabilities = experts.label_probs(scores, classes)
    return np.log(probabilities + _SMOOTHING / len(job.labels))


def _by_encoder(job: FewshotContext, names: list[tuple[str, ...]], classes: Indices) -> Features:
    @cache
    def runner() -> Run:
        model = job.new_classifier(job.encoder)
        return job.runner(model, Probe(compute=model.features))

    def embed(texts: list[tuple[str, ...]]) -> Matrix:
        return runner()(job.encoder.tokenizer.encode(texts)).values

    def side(place: int) -> Matrix:
        return _read(job, f"side-{place}", job.encoder, runner, lambda x: (as_pair(x)[place],))

    vectors = _read(job, "embedding", job.encoder, runner, lambda texts: texts)
    views, hints = embeddings.embedding_experts(vectors, names, embed)
    if job.plan.compares and len(classes):
        views |= embeddings.similarity_experts(side(0), side(1), classes)[0]
    return views, hints


def _by_inference(job: FewshotContext, classes: Indices) -> Features:
    @cache
    def runner() -> Run:
        model = job.inference_model()
        return job.runner(model, Probe(compute=model))

    def logits(number: int, *added: str) -> Matrix:
        return _read(job, f"inference-{number}", job.nli, runner, lambda x: (*x, *added), *added)

    if hypotheses := job.plan.hypotheses:
        asked = np.stack([logits(*each) for each in enumerate(hypotheses)], 1)
        return inference.text_experts(asked, job.relations, hypotheses, classes)
    meanings = list(job.payload.meanings.values())
    return inference.pair_experts(logits(0), job.relations, meanings, classes)


def _read(
    job: FewshotContext,
    stage: str,
    base: StartingModel,
    runner: Callable[[], Run],
    texts_of: Callable[[tuple[str, ...]], tuple[str, ...]],
    *key: str,
) -> Matrix:
    """Run a model on what `texts_of` makes of each row, which `stage` and `key` must identify."""

    def encode(rows: list[Row], tokenizer: Tokenizer) -> Examples:
        return tokenizer.encode([texts_of(row.texts) for row in rows])

    def start() -> Scoring:
        store = job.store("pool", base.tokenizer, encode, stage, *key)
        return lambda rows: runner()(store.take(rows)).values

    title = f"Reading with {base.folder.name}"
    return job.stages.scored(stage, title, job.count("pool"), start).whole()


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
