"""PETAL: the search for label words, for patterns that have no verbalizer."""

from typing import Any

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import UserError, quoted
from snugfit.core.examples import Indices
from snugfit.data.dataset.pool import spread_sample
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.jobs.fewshot.context import FewshotContext
from snugfit.tasks.fewshot.label_words import best_words, candidates, word_sums
from snugfit.tasks.fewshot.patterns import Pattern
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.fewshot.verbalizer import Words

_WORDS, _ROWS_EACH = 10, 50  # for a label


def with_words(job: FewshotContext) -> list[tuple[str, Words]]:
    """Return each pattern with its words. One found verbalizer serves all that lack one."""
    bare = [Pattern(pattern, job.columns) for pattern, words in job.payload.prompts if not words]
    found: Any = job.stages.once("words", lambda: _find(job, bare)) if bare else None
    return [(pattern, tuple(map(tuple, words or found))) for pattern, words in job.payload.prompts]


def _find(job: FewshotContext, patterns: list[Pattern]) -> list[list[str]]:
    tokenizer, labels, model = job.cloze.tokenizer, job.labels, job.masked_lm()
    spacings = [pattern.has_space_before_mask for pattern in patterns]
    words, ids = candidates(tokenizer, spacings, _token_counts(job))
    if len(words) < len(labels):
        words, ids = candidates(tokenizer, spacings, None)
    if len(words) < len(labels):
        raise UserError("The model knows too few whole words to choose from. Pass --verbalizer.")

    rows: list[Row] = []
    for label, count in zip(labels, job.payload.counts, strict=True):
        of_label = (row for row in job.rows("rows") if row.label == label)
        rows += spread_sample(of_label, count, _ROWS_EACH, 0)
    run = job.runner(model, Probe(compute=lambda batch: model.log_probabilities(model(batch))))
    sums: Any = 0.0
    for chunk in in_chunks(rows, 1 / 16):
        classes = np.array([labels.index(row.label) for row in chunk])
        for pattern, spacing in zip(patterns, spacings, strict=True):
            logs = run(pattern.encode([row.texts for row in chunk], tokenizer, [1] * len(chunk)))
            sums = sums + word_sums(logs.values[:, ids[spacing]], classes, len(labels))
    counts = np.minimum(job.payload.counts, _ROWS_EACH)
    best = best_words(sums, counts, job.options.find_words or _WORDS)
    found = [[words[index] for index in own] for own in best]
    for label, own in zip(labels, found, strict=True):
        log.info(f"PETAL's words for {quoted(label)}: {', '.join(own)}")
    return found


def _token_counts(job: FewshotContext) -> Indices | None:
    """Count each token's occurrences in the pool, if there is one."""
    if not job.payload.has_pool:
        return None
    counts = np.zeros(len(job.cloze.tokenizer.hf_tokenizer), np.int64)
    for chunk in job.texts("pool", job.cloze).chunks():
        counts += np.bincount(chunk["tokens"].values, minlength=len(counts))
    return counts
