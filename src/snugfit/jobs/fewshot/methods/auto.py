"""The automatic method: frozen models read the pool once, and regressions do the rest."""

from itertools import islice
from typing import Any

import numpy as np

from snugfit.core.console import log
from snugfit.core.examples import Examples
from snugfit.data.dataset.source import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.fewshot.context import Kit
from snugfit.jobs.fewshot.methods import student
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.stages import Scoring
from snugfit.tasks.fewshot import experts
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.fewshot.experts import Matrix, centred, unit
from snugfit.tasks.fewshot.patterns import Pattern
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.fewshot.verbalizer import spoken

_LIKELY_WORDS, _SAMPLE_ROWS = 300, 256
_CLOZE_SHARE = 0.25  # of how alike two rows are, in self-training
_DOUBT = 0.01  # spread over all labels, so that no logit is infinite
_BY_LUCK = 1.25  # times the accuracy of guessing
_MASKS = {1: ("answer",), 2: ("topic", "opinion")}

Seen = tuple[dict[str, Matrix], dict[str, Matrix]]  # views, and hints


def run(kit: Kit) -> TrainResult:
    def start() -> Scoring:
        return _teach(kit).__getitem__

    return student.distil(kit, kit.stages.scored("teacher", "Labelling", kit.count("pool"), start))


def _teach(kit: Kit) -> Matrix:
    shots = islice(kit.rows("pool"), kit.brief.shots)
    classes = np.array([kit.labels.index(row.label) for row in shots], np.int64)
    # A name says what a text is about, but not what two texts are to each other.
    names = [spoken(meaning) for meaning in kit.brief.meanings.values()]
    names = names if all(names) and (len(kit.columns) == 1 or not len(classes)) else []
    views, hints = _by_embedding(kit, names)
    alike = views["embedding"]
    if kit.plan.patterns:
        cloze_views, cloze_hints = _by_cloze(kit, names)
        views, hints = views | cloze_views, hints | cloze_hints
        asked = np.hstack(list(cloze_views.values())) * (_CLOZE_SHARE / len(cloze_views)) ** 0.5
        alike = np.hstack([alike * (1 - _CLOZE_SHARE) ** 0.5, asked])

    scores, weights, accuracy = experts.weighed(views, hints, classes, len(kit.labels))
    tested = "" if accuracy is None else f"; right on {accuracy:.0%} of the rows when left out"
    log.info(f"Weights: {', '.join(f'{k} {share:.0%}' for k, share in weights.items())}{tested}")
    if accuracy is not None and accuracy < _BY_LUCK / len(kit.labels):
        log.warning(
            "That is hardly better than guessing. Check the labels, and try more rows or another "
            "--model."
        )
    if kit.brief.has_pool:
        chances = experts.chances_of(experts.self_trained(alike, scores, classes), classes)
        chances = experts.propagated(alike, chances, len(classes))
    else:
        chances = experts.chances_of(scores, classes)
    return np.log(chances + _DOUBT / len(kit.labels))


def _by_embedding(kit: Kit, names: list[tuple[str, ...]]) -> Seen:
    vectors = unit(student.embedded(kit)[1])
    views = {"embedding": unit(centred(vectors))}
    if not names:
        return views, {}
    model = kit.new_student()
    phrases = [" or ".join(own) for own in names]
    texts = [(text,) for phrase in phrases for text in (phrase, f"This is about {phrase}.")]
    run = kit.runner(model, Probe(compute=model.features))
    named = unit(run(kit.student.tokenizer.encode(texts)).values).reshape(len(names), 2, -1)
    return views, {"name embedding": vectors @ unit(named.mean(1)).T}


def _by_cloze(kit: Kit, names: list[tuple[str, ...]]) -> Seen:
    """At each mask, the logits of the words that are likely there, and of the labels' names."""
    pattern, model = Pattern(kit.brief.prompts[0][0], kit.columns), kit.masked_lm()

    def encode(rows: list[Row], tokenizer: Tokenizer) -> Examples:
        return pattern.encode([row.texts for row in rows], tokenizer, [1] * len(rows))

    def start() -> Scoring:
        store = kit.store("pool", kit.cloze.tokenizer, encode, "probe", pattern.template)
        kit.report_cut(store, kit.cloze, "rows in the pattern")
        run = kit.runner(model, Probe(compute=lambda batch: model.features(model(batch))))
        return lambda rows: run(store.take(rows)).values

    states = kit.stages.scored("cloze", "Asking the masked LM", kit.count("pool"), start).whole()
    table, bias = (_array(part) for part in (model.decoder.weight, model.decoder.bias))
    masks = np.split(states, states.shape[1] // table.shape[1], 1)
    phrases = [kit.cloze.tokenizer.encode_words(own) for own in names]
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
