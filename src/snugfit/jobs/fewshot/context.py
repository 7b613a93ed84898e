"""The models, data and training helpers that every few-shot method uses on a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from snugfit.core.examples import Examples, Indices
from snugfit.core.files import fingerprint
from snugfit.core.seeds import derive_seed
from snugfit.data.dataset.cached_rows import CachedRows
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.plan import BatchPlan
from snugfit.data.tokens.store import Store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.evaluation import outputs_in_order
from snugfit.jobs import defaults
from snugfit.jobs.fewshot.plan import Plan
from snugfit.jobs.inference.scoring import check_scores
from snugfit.jobs.inference.trust_file import Trust
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.preparation.stores import encoded, report_cut
from snugfit.jobs.report.findings import findings_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training import setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec, from_json, model_at
from snugfit.jobs.training.stages import Stages
from snugfit.jobs.training.trust import trust_of
from snugfit.launch.launcher import WorkerContext
from snugfit.models.config import set_dropout, trained_labels
from snugfit.models.heads.classifier import Classifier
from snugfit.models.heads.language import LanguageModel
from snugfit.models.heads.pooling import mean_pooled
from snugfit.models.hub import ModelFolder
from snugfit.models.loading import load_config, load_for_task, load_language_model, load_tokenizer
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.task import MetricState, Run, Supervised, Task

_CHECK_ROWS = 128
_READS_IN_A_STEP = 3  # training on a row takes as long as reading it so often


@dataclass(frozen=True)
class FewshotPayload:
    """The staged inputs of a few-shot run, and the choices that were made from the data.

    Attributes:
        student, cloze, encoder, nli: The model's (name, address), its tokenizer's, and its token
            limit.
        cached: The (address, count) of the labelled "rows", and of "eval", "pool" and "adapt".
        shots: The number of labelled rows at the start of the pool.
        prompts: Each pattern with its words, or with None if PETAL is to find them.
    """

    student: Sequence[Any]
    cloze: Sequence[Any] | None
    cached: dict[str, Sequence[Any]]
    meanings: dict[str, str]
    counts: Sequence[int]
    shots: int
    has_pool: bool
    prompts: Sequence[Any]
    encoder: Sequence[Any]
    nli: Sequence[Any] | None


class StartingModel(NamedTuple):
    """A model that training starts from, with its tokenizer."""

    folder: ModelFolder
    tokenizer: Tokenizer

    @classmethod
    def of(cls, model: Sequence[str], tokenizer: Sequence[str], length: int) -> Self:
        folder = model_at(*model)
        hf_tokenizer = load_tokenizer(model_at(*tokenizer), load_config(folder))
        return cls(folder, Tokenizer(hf_tokenizer, length))


@dataclass(frozen=True)
class FewshotContext:
    """A worker's view of a few-shot run.

    Attributes:
        cloze, encoder, nli: The masked LM, the model that embeds the pool, and the inference
            model. Each is the student itself where the run has no other.
    """

    method: str
    columns: tuple[str, ...]
    options: FewshotOptions
    payload: FewshotPayload
    plan: Plan
    worker: WorkerContext
    stages: Stages
    student: StartingModel
    cloze: StartingModel
    encoder: StartingModel
    nli: StartingModel

    @classmethod
    def of(cls, spec: JobSpec, worker: WorkerContext) -> Self:
        payload = from_json(FewshotPayload, spec.payload)
        options = from_json(FewshotOptions, spec.options)
        student = StartingModel.of(*payload.student)
        others = (
            StartingModel.of(*other) if other and other != payload.student else student
            for other in (payload.cloze, payload.encoder, payload.nli)
        )
        settings, plan = spec.manifest["settings"], Plan.stored(spec.manifest["plan"])
        known = settings["method"], tuple(settings["text"]), options, payload, plan
        return cls(*known, worker, Stages(spec, options, worker), student, *others)

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.payload.meanings)

    @property
    def relations(self) -> tuple[str, ...]:
        """The names of the inference model's classes."""
        return trained_labels(self.nli.folder.config())

    def seed(self, *purpose: int | str) -> int:
        return derive_seed(self.options.seed, *purpose)

    def count(self, name: str) -> int:
        return self.payload.cached[name][1] if name in self.payload.cached else 0

    def rows(self, name: str) -> CachedRows:
        return CachedRows.at(self.payload.cached[name][0])

    def store(
        self, name: str, tokenizer: Tokenizer, encode: Callable[..., Examples], *key: Any
    ) -> Store:
        """Tokenize cached rows with `encode(rows, tokenizer)`. `key` must identify `encode`."""
        rows = self.rows(name)
        digest = fingerprint(rows.folder.name, tokenizer.fingerprint, self.labels, key)
        return encoded(digest, rows, self.count(name), lambda chunk: encode(chunk, tokenizer))

    def texts(self, name: str, base: StartingModel) -> Store:
        """Tokenize cached rows as plain texts, without a pattern or a label."""
        return self.store(name, base.tokenizer, _encode_texts, "texts")

    def report_cut(self, store: Store, base: StartingModel, what: str) -> None:
        report_cut(store.cut_rows, len(store), base.tokenizer.max_length, what)

    def new_student(self) -> Classifier:
        is_plain = self.plan.keeps_head or (self.plan.is_published and self.method != "setfit")
        return self.new_classifier(self.student, pooled=not is_plain)

    def new_classifier(self, base: StartingModel, pooled: bool = True) -> Classifier:
        torch.manual_seed(self.seed("head"))
        model = load_for_task(base.folder, self._config(base.folder), "classify", self.labels)
        return mean_pooled(model) if pooled else model

    def inference_model(self) -> Classifier:
        return load_for_task(self.nli.folder, self._config(self.nli.folder), "classify")

    def masked_lm(self, folder: ModelFolder | None = None) -> LanguageModel:
        folder = folder or self.cloze.folder
        return load_language_model(folder, self._config(folder), pairs=False, trained=True)

    def _config(self, folder: ModelFolder) -> Any:
        config = load_config(folder)
        set_dropout(config, self.options.dropout, self.options.attention_dropout)
        return config

    def runner(self, model: Any, task: Supervised) -> Run:
        """Return a function that runs a model on all the workers, in its training precision."""
        device = setup.move_to_device(model, self.options, self.worker)
        return partial(outputs_in_order, model, task, device, comm=self.worker.comm)

    def fit(
        self,
        context: TrainContext,
        task: Task,
        batches: Callable[[int], Examples],
        steps: int,
        lr: float,
        seed: int,
    ) -> None:
        """Train for `steps` steps. `batches(step)` gives the global batch."""
        warmup = defaults.warmup_steps(self.plan.warmup, steps)
        schedule = setup.schedule(self.options, lr, steps, warmup)
        context.fit(task, lambda step: context.local_rows(batches(step)), [schedule], seed)

    def finish(
        self,
        context: TrainContext,
        task: Classify,
        base: StartingModel,
        warnings: list[str],
        **entries: Any,
    ) -> TrainResult:
        """Score the final model on --eval, or else check it on a few rows, and save it."""
        scorer, metrics, findings = context.scorer(task, base.tokenizer), {}, {}
        validated: MetricState = {}
        advice = "Try more labelled rows, clearer --labels or a larger --budget."
        if count := self.count("eval"):
            scored = scorer.score(self.rows("eval"), count)
            findings, validated = findings_of(scorer, scored.total, ()), scored.total
            metrics, warnings = scored.metrics(task), warnings + check_scores(task, scored, advice)
        elif rows := self.count("rows"):
            sample = list(islice(self.rows("rows"), 0, None, -(-rows // _CHECK_ROWS)))
            scored = scorer.score(sample, len(sample), quiet=True)
            warnings = warnings + check_scores(task, scored, advice)
        return self.stages.finish(
            context,
            base.tokenizer,
            task="classify",
            rows=self.count("rows"),
            eval_rows=count,
            metrics=metrics,
            warnings=warnings,
            findings=findings,
            trust=self._trust(context, task, base, validated),
            **entries,
        )

    def _trust(
        self, context: TrainContext, task: Classify, base: StartingModel, validated: MetricState
    ) -> Trust:
        name = "pool" if self.count("pool") else "rows"
        if not (self.count(name) and isinstance(context.model, Classifier)):
            return trust_of(context, task, validated, None, 0)
        texts = self.texts(name, base)
        passes = 1 + _READS_IN_A_STEP * context.state.tokens / texts.tokens
        return trust_of(context, task, validated, texts, passes * len(texts))


def rows_at(step: int, rows: int, size: int, seed: int) -> Indices:
    """Return a step's rows: a full batch, which may cross epochs but is no larger than one."""
    size = min(size, rows)
    parts = BatchPlan(rows, size, seed).stretch(step * size, (step + 1) * size)
    return np.concatenate([part for _, part in parts])


def _encode_texts(rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
    return tokenizer.encode([row.texts for row in rows])
