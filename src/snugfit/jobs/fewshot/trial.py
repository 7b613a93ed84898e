"""A trial of an inference model on the labelled rows, before it is paid for on the pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snugfit.core.console import log
from snugfit.core.examples import Indices
from snugfit.data.dataset.pool import fragments, spread_sample
from snugfit.data.schema.rows import Row, as_pair
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.device import choose_device
from snugfit.engine.evaluation import outputs_in_order
from snugfit.jobs.fewshot.inputs import Inputs
from snugfit.jobs.fewshot.models import Models
from snugfit.jobs.fewshot.names import phrases_of
from snugfit.jobs.options import FewshotOptions
from snugfit.models.config import trained_labels
from snugfit.models.heads.pooling import mean_pooled
from snugfit.models.loading import load_config, load_for_task
from snugfit.tasks.fewshot import embeddings, inference
from snugfit.tasks.fewshot.experts import Features, Matrix, skill
from snugfit.tasks.fewshot.probe import Probe

_MOST_ROWS, _LEAST_ROWS = 48, 8
_FRAGMENTS = 100


def can_try(counts: Sequence[int]) -> bool:
    """Return whether enough labelled rows can be left out, each with another of its label."""
    return sum(count for count in counts if count > 1) >= _LEAST_ROWS


@dataclass(frozen=True)
class Trial:
    """The `skill` of the sentence encoder and of the inference model, on a few labelled rows."""

    inputs: Inputs
    options: FewshotOptions
    models: Models
    tokenizer_of: Callable[[Models, str], Tokenizer]

    def of_similarity(self) -> float:
        pairs = [as_pair(row.texts) for row in self._rows]
        first, second = (self._embed([(pair[side],) for pair in pairs]) for side in (0, 1))
        return self._skill(embeddings.similarity_experts(first, second, self._classes))

    def of_embeddings(self) -> float:
        # Centred on the labelled rows alone, a row that is left out would give its label away.
        pool = self.inputs.pool
        others = pool.preview if pool else fragments(self._rows, _FRAGMENTS, self.options.seed)
        vectors = self._embed([row.texts for row in (*self._rows, *others)])
        names = phrases_of(self.inputs.meanings) if len(self.inputs.columns.text) == 1 else []
        return self._skill(embeddings.embedding_experts(vectors, names, self._embed))

    def of_inference(self, hypotheses: Sequence[str]) -> float:
        """Score these hypotheses about single texts or, given none, the pairs as they are."""
        assert self.models.nli
        model, texts, classes = self._nli, [row.texts for row in self._rows], self._classes
        relations = trained_labels(self.models.found[self.models.nli].config())
        pairs = [(*own, hypothesis) for own in texts for hypothesis in hypotheses] or texts
        logits = self._run(self.models.nli, model, model, pairs)
        if not hypotheses:
            return self._skill(inference.pair_experts(logits, relations, self._labels, classes))
        logits = logits.reshape(len(texts), len(hypotheses), -1)
        return self._skill(inference.text_experts(logits, relations, hypotheses, classes))

    def _embed(self, texts: list[tuple[str, ...]]) -> Matrix:
        return self._run("model", self._encoder, self._encoder.features, texts)

    @cached_property
    def _encoder(self) -> Any:
        folder = self.models.found["model"]
        return mean_pooled(load_for_task(folder, load_config(folder), "classify", self._labels))

    @cached_property
    def _nli(self) -> Any:
        folder = self.models.found[str(self.models.nli)]
        log.info(f"Trying {folder.name} on {len(self._rows)} labelled rows")
        return load_for_task(folder, load_config(folder), "classify")

    @cached_property
    def _rows(self) -> list[Row]:
        rows = self.inputs.rows or ()
        return list(spread_sample(rows, len(rows), _MOST_ROWS, self.options.seed))

    @property
    def _labels(self) -> tuple[str, ...]:
        return tuple(self.inputs.meanings)

    @property
    def _classes(self) -> Indices:
        return np.array([self._labels.index(str(row.label)) for row in self._rows])

    def _skill(self, features: Features) -> float:
        return skill(*features, self._classes, len(self._labels))

    def _run(self, option: str, model: Any, compute: Any, texts: list[tuple[str, ...]]) -> Matrix:
        where = "cpu" if self.options.ray_address else self.options.device
        device = choose_device(where, "fp32", self.options.micro_batch_tokens, training=False)
        device.place(model)
        examples = self.tokenizer_of(self.models, option).encode(texts)
        return outputs_in_order(model, Probe(compute=compute), device, examples).values
