"""PET, iPET and ADAPET: generations of masked LMs, one pattern each, that label the pool."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.console import log
from snugfit.core.errors import quoted
from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.seeds import row_keys
from snugfit.data.tokens.plan import sample_rows
from snugfit.data.tokens.store import Store
from snugfit.jobs.fewshot.context import FewshotContext, rows_at
from snugfit.jobs.fewshot.methods import student
from snugfit.jobs.fewshot.methods.petal import with_words
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.stages import PART_ROWS, Scores, Scoring
from snugfit.models.hub import ModelFolder
from snugfit.tasks.fewshot import cloze_rows, ensemble
from snugfit.tasks.fewshot.cloze import Cloze
from snugfit.tasks.fewshot.verbalizer import Words
from snugfit.tasks.pretraining.vocabulary import Vocabulary

_UNLABELLED_EACH = 3  # rows for the auxiliary loss, beside each labelled one
# A model favours some words whatever the text. But a label may also be truly common, which a
# trained model is better able to tell.
_UNTRAINED_BIAS, _TRAINED_BIAS = 1.0, 0.5


@dataclass(frozen=True)
class _PVP:
    """A pattern-verbalizer pair, in the PET paper's term."""

    job: FewshotContext
    words: Words
    task: Cloze

    @property
    def pattern(self) -> str:
        return self.task.verbalizer.pattern.template

    def store(self, name: str) -> Store:
        key = "cloze", self.pattern, self.job.columns, self.words
        return self.job.store(name, self.job.cloze.tokenizer, self.task.encode, *key)

    def scoring(self, name: str, folder: ModelFolder) -> Scoring:
        store, run = self.store(name), self.job.runner(self.job.masked_lm(folder), self.task)
        return lambda rows: self.task.scores(store.take(rows), run)


@dataclass(frozen=True)
class _Teacher:
    """A model's logits for the pool, its ensemble weight, and a bias to subtract from them."""

    scores: Scores
    weight: float
    shift: Any


def run(job: FewshotContext) -> TrainResult:
    plan, pvps = job.plan, [_pvp(job, *prompt) for prompt in with_words(job)]
    job.report_cut(pvps[0].store("rows" if job.count("rows") else "pool"), job.cloze, "rows")
    weights, teachers = _weights(job, pvps), list[_Teacher]()
    models = list(product(range(len(pvps)), range(plan.repetitions)))
    for generation, steps in enumerate(plan.steps):
        earlier, teachers = teachers, []
        for model, (index, repetition) in enumerate(models):
            pvp, name = pvps[index], f"g{generation}-p{index}-r{repetition}"
            draw = partial(_pseudo_labelled, job, earlier, generation, model)
            fit = partial(_fit, pvp, name, steps, draw)
            if not job.options.distill and generation == len(plan.steps) - 1:
                return _finish_undistilled(pvp, name, fit)
            if not steps:
                name, start = f"untrained-p{index}", lambda: job.cloze.folder
                teachers.append(_teacher(pvp, name, start, weights[index], _UNTRAINED_BIAS))
                continue
            folder = job.stages.trained(name, job.masked_lm, fit, job.cloze.tokenizer.hf_tokenizer)
            teachers.append(_teacher(pvp, name, folder, weights[index], _TRAINED_BIAS))
            job.stages.discard(name)
    return student.distil(job, _merged(teachers))


def _pvp(job: FewshotContext, pattern: str, words: Words) -> _PVP:
    task = Cloze.of(job.labels, job.columns, pattern, words, job.cloze.tokenizer)
    task = replace(task, is_decoupled=job.method == "adapet", mlm_weight=job.plan.mlm_weight)
    return _PVP(job, words, task)


def _weights(job: FewshotContext, pvps: list[_PVP]) -> list[float]:
    """Weight each pattern by its accuracy on the labelled rows before training."""
    if job.options.merge == "mean" or not job.count("rows") or len(pvps) == 1:
        return [1.0] * len(pvps)

    def accuracies() -> list[float]:
        rows, model = sample_rows(job.count("rows"), PART_ROWS, job.options.seed), job.masked_lm()
        found = []
        for pvp in pvps:
            examples = pvp.store("rows").take(rows)
            scores = pvp.task.scores(examples, job.runner(model, pvp.task))
            found.append(float((scores.argmax(1) == examples["class"].values).mean()))
            pattern = quoted(pvp.pattern, 100)
            log.info(f"Untrained, {pattern} gets {found[-1]:.0%} of the rows right")
        return found

    return job.stages.once("weights", accuracies)


def _teacher(
    pvp: _PVP, name: str, folder: Callable[[], ModelFolder], weight: float, bias: float
) -> _Teacher:
    """Score the pool with a model. `bias` is the fraction of each label's mean logit to remove."""
    job, start = pvp.job, lambda: pvp.scoring("pool", folder())
    scores = job.stages.scored(name, "Labelling the pool", job.count("pool"), start)
    means = sum(part.sum(0, np.float64) for part in scores) / scores.rows
    return _Teacher(scores, weight, 0.0 if job.plan.is_published else bias * means)


def _merged(teachers: Sequence[_Teacher]) -> Iterator[NDArray[Any]]:
    weights = [teacher.weight for teacher in teachers]
    for parts in zip(*(teacher.scores for teacher in teachers), strict=True):
        shifted = [part - teacher.shift for part, teacher in zip(parts, teachers, strict=True)]
        yield ensemble.merged(shifted, weights)


def _pseudo_labelled(
    job: FewshotContext, earlier: list[_Teacher], generation: int, model: int
) -> list[Indices]:
    """Draw a model's extra pool rows for each label, as part of the last generation labels them."""
    if not generation:
        return [np.zeros(0, np.int64) for _ in job.labels]
    rng = np.random.default_rng(job.seed("draw", generation, model))
    others = [earlier[other] for other in ensemble.annotators(model, len(earlier), rng)]
    wanted = ensemble.quotas(job.payload.counts, generation, job.options.growth)
    return ensemble.draw_rows(_merged(others), wanted, rng, not job.plan.steps[generation - 1])


def _fit(
    pvp: _PVP, name: str, steps: int, draw: Callable[[], list[Indices]], context: TrainContext
) -> None:
    job, task, drawn = pvp.job, pvp.task, draw()
    shots, added, seed = job.count("rows"), np.concatenate(drawn), job.seed(name)
    classes = np.repeat(np.arange(len(drawn), dtype=np.int32), list(map(len, drawn)))
    has_pool_mlm = task.mlm_weight > 0 and not task.is_decoupled
    labelled = pvp.store("rows") if shots else None
    pool = pvp.store("pool") if len(added) or has_pool_mlm else None
    vocabulary = Vocabulary.of(job.cloze.tokenizer.hf_tokenizer) if task.mlm_weight else None

    def batch(step: int) -> Examples:
        rows, parts = rows_at(step, shots + len(added), job.plan.batch_size, seed), []
        if labelled and (rows < shots).any():
            parts.append(labelled.take(rows[rows < shots]))
        if pool and len(guessed := rows[rows >= shots] - shots):
            column = {"class": Ragged.from_scalars(classes[guessed])}
            parts.append(Examples(pool.take(added[guessed]).columns | column))
        examples = Examples.join(parts)
        if vocabulary is None:
            return task.questions(examples)
        keys = partial(row_keys, job.seed(name, step))
        if pool and has_pool_mlm:
            texts = pool.take(rows_at(step, len(pool), _UNLABELLED_EACH * len(rows), seed))
            masked = cloze_rows.masked(texts, vocabulary, keys(np.arange(len(texts))))
        else:
            masked = cloze_rows.conditioned(examples, task, vocabulary, keys(np.arange(len(rows))))
        return Examples.join([task.questions(examples), masked])

    log.info(f"Model {name}: {quoted(pvp.pattern, 100)} on {shots + len(added):,} rows")
    job.fit(context, task, batch, steps, job.plan.lr, seed)


def _finish_undistilled(pvp: _PVP, name: str, fit: Callable[[TrainContext], None]) -> TrainResult:
    """Train and save the masked LM itself, which `predict` and `evaluate` run with its pattern."""
    job, model = pvp.job, pvp.job.masked_lm()
    model.hf_model.config.id2label = dict(enumerate(job.labels))
    model.hf_model.config.label2id = {label: index for index, label in enumerate(job.labels)}
    with job.stages.context(name, model) as context:
        fit(context)
        decoding = {"pattern": pvp.pattern, "words": pvp.words}
        return job.finish(context, pvp.task, job.cloze, [], decoding=decoding)
