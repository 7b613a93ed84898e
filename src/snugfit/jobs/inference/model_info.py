"""Locating a trained model and reading its metadata, which is quick, and then loading it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.task_schemas import SCHEMAS, SEARCH_TASKS
from snugfit.data.tokens.bare_target_tokenizer import BareTargetTokenizer
from snugfit.data.tokens.bare_tokenizer import BareTokenizer
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs import defaults
from snugfit.jobs.inference.exported import load_export, read_export
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.options import LoadOptions
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.run_folder import read_run, trained_columns
from snugfit.models.config import fills_masks, fits_fp16, trained_labels, trained_task
from snugfit.models.generation.settings import stated_limit
from snugfit.models.hub import EXPORT_MANIFEST, MODULES, ModelFolder, locate, with_modules
from snugfit.models.sentence_modules import SentenceModules, activation_of, stated_activation
from snugfit.tasks.fewshot.cloze import Cloze
from snugfit.tasks.registry import TASKS, new_task, refuse_foreign_options
from snugfit.tasks.task import Supervised

if TYPE_CHECKING:
    from snugfit.jobs.inference.answering import Answering
    from snugfit.jobs.inference.pretrained import Pretrained
    from snugfit.jobs.inference.scoring import Model

_TOKENIZER_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class ModelInfo:
    """A model folder's metadata, read without loading the weights.

    Attributes:
        task: None if the model is only pre-trained.
        columns, decoding: Empty unless snugfit trained it. A search model's own files give the
            latter.
        spellings: Likewise. The training data's names for the labels, where those differed.
        export: The export's manifest, if the folder is an export.
    """

    folder: ModelFolder
    task: str | None
    labels: tuple[str, ...]
    columns: Columns
    decoding: dict[str, Any]
    spellings: dict[str, str]
    export: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: ModelFolder) -> ModelInfo:
        if EXPORT_MANIFEST in folder.files():
            return cls._read_export(folder)
        config, run = folder.config(), read_run(folder.path) or {}
        # Without this file, transformers would quietly use its defaults, such as lower-casing.
        if _TOKENIZER_CONFIG in set(run.get("files", ())) - set(folder.files()):
            raise UserError(
                f"{folder.name} has lost its {_TOKENIZER_CONFIG}. Put it back, or run its train "
                "command again."
            )
        task = _task_of(config, run)
        kept = run.get("decoding", {}), run.get("spellings", {})
        info = cls(folder, task, _labels(task, config), trained_columns(folder.path), *kept)
        return info.for_search(task) if task in SEARCH_TASKS else info

    def for_search(self, task: str) -> ModelInfo:
        """Take the model as sentence-transformers would: as an embedder, or a cross-encoder."""
        if task == "embed":
            decoding = SentenceModules.read(with_modules(self.folder)).settings
        else:
            decoding = {"activation": activation_of(self.folder)}
        columns = self.columns if self.task == task else Columns()
        return replace(self, task=task, labels=(), columns=columns, decoding=decoding)

    @classmethod
    def _read_export(cls, folder: ModelFolder) -> ModelInfo:
        if "result" not in (export := read_export(folder.path) or {}):
            raise UserError(f"The export in {folder.name} is not whole. Run export again.")
        labels = _labels(export["task"], folder.config())
        text, label, more = (export["columns"][key] for key in ("text", "label", "more"))
        kept = Columns(tuple(text), label, tuple(more)), export["decoding"], export["spellings"]
        return cls(folder, export["task"], labels, *kept, export)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of a row's texts, if the task fixes their number."""
        return SCHEMAS[self.task].inputs if self.task else ()

    @property
    def is_per_word(self) -> bool:
        return self.task is not None and SCHEMAS[self.task].is_per_word

    @property
    def texts(self) -> int:
        """The number of texts in a row; 0 if it may be one or two."""
        return len(self.inputs or self.columns.text)

    @property
    def is_cloze(self) -> bool:
        """Whether it is a masked LM that classifies through a pattern."""
        return "pattern" in self.decoding

    @property
    def has_ids(self) -> bool:
        """Whether numeric labels in a file may be class ids. snugfit's are only sorted names."""
        return not self.columns.text

    def load_pretrained(self, options: LoadOptions) -> Pretrained:
        from snugfit.jobs.inference.pretrained import Pretrained

        return Pretrained(self.folder, options)

    def load(
        self,
        options: LoadOptions,
        may_abstain: bool = False,
        comm: Any = None,
        answering: Answering | None = None,
        **fields: Any,
    ) -> Model:
        """Load the weights, or the export, to predict or score with.

        Args:
            may_abstain: Whether the data has questions without an answer.
            comm: The workers that share out a stock model's rows, if any.
            answering: What a classifier adds to its predictions, or holds back.
            fields: Fields to set on the task.
        """
        if self.task is None:
            return self.load_pretrained(options)
        stated = fields | {"no_answer_threshold": 0.0 if may_abstain else None}
        if self.export is None:
            return replace(self._load_stock(options, stated, comm), answering=answering)
        config = SimpleNamespace(**self.folder.config())
        kind = BareTargetTokenizer if TASKS[self.task].generates else BareTokenizer
        bare = kind.read(self.folder.path, self.export["tokenizer"])
        limit = {"max_new_tokens": stated_limit(self.export.get("generation", {}))}
        task = self._task(config, options, stated | limit)
        tokenizer = self.tokenizer(bare, config, options.max_length)
        has_states = bool(answering and answering.topic)
        runner = load_export(self.folder.path, task, tokenizer, options, self.export, has_states)
        return replace(runner, answering=answering)

    def tokenizer(self, hf_tokenizer: Any, config: Any, max_length: int | None = None) -> Tokenizer:
        own = self.decoding.get("max_length")
        length = defaults.max_length(max_length, config, hf_tokenizer, self.texts or 1, own=own)
        if self.task and not (max_length or self.decoding):
            length = min(length, TASKS[self.task].window or length)
        return Tokenizer(hf_tokenizer, length)

    def _task(self, config: Any, options: LoadOptions, stated: dict[str, Any]) -> Supervised:
        """Build the task. The user's options win over the run's, and those over `stated`."""
        task = new_task(str(self.task), self.labels, config)
        known = {k: v for k, v in stated.items() if v is not None and hasattr(task, k)}
        task = task.replace(**known).with_settings(self.decoding)
        if options.max_length:  # which truncates, unless --overlap is given too
            task = task.with_overlap(None)
        return task.with_settings(vars(options))

    def _load_stock(self, options: LoadOptions, stated: dict[str, Any], comm: Any) -> ModelRunner:
        from snugfit.engine.communicator import SINGLE_PROCESS
        from snugfit.engine.device import choose_device
        from snugfit.models import loading

        config = loading.load_config(self.folder)
        where = options.device, options.precision, options.micro_batch_tokens
        device = choose_device(*where, training=False, fits_fp16=fits_fp16(config))
        hf_tokenizer = loading.load_tokenizer(self.folder, config, self.is_per_word)
        tokenizer = self.tokenizer(hf_tokenizer, config, options.max_length)
        task: Supervised
        if self.is_cloze:
            task = Cloze.of(self.labels, self.columns.text, tokenizer=tokenizer, **self.decoding)
            model = loading.load_language_model(self.folder, config, pairs=False, trained=True)
        else:
            model = loading.load_for_task(self.folder, config, TASKS[str(self.task)].head)
            limit = {"max_new_tokens": getattr(model, "stated_limit", None)}
            task = self._task(config, options, stated | limit)
        device.place(model)
        return ModelRunner.of(model, task, tokenizer, device, comm or SINGLE_PROCESS)


def _task_of(config: dict[str, Any], run: dict[str, Any]) -> str | None:
    """Return the task that a model is trained for. If tasks share its head, the run decides."""
    if "objective" in run.get("settings", {}):
        return None
    head, stated = trained_task(config), TASKS.get(run.get("task", ""))
    is_cloze = "pattern" in run.get("decoding", {})
    return run["task"] if stated and (is_cloze or stated.head == (head or "embed")) else head


def _labels(task: str | None, config: dict[str, Any]) -> tuple[str, ...]:
    return () if task is None or SCHEMAS[task].label == "text" else trained_labels(config)


def _may_rerank(model: ModelInfo) -> bool:
    """Whether sentence-transformers saved this model as a cross-encoder, and snugfit did not."""
    return not model.columns.text and bool(stated_activation(model.folder))


def find_trained(name: PathLike, options: LoadOptions, allow_mlm: bool = False) -> ModelInfo:
    """Locate a fine-tuned model or a `pretrain` run; with `allow_mlm`, also any masked LM."""
    if not isinstance(name, str | os.PathLike):
        kind = type(name).__name__
        raise UserError(f"Give the model as a folder or a hub name, not as a {kind}.")
    folder = locate(os.fspath(name), allow_pickle=options.allow_pickle, allow_export=True)
    return trained_in(folder, options, allow_mlm)


def trained_in(folder: ModelFolder, options: LoadOptions, allow_mlm: bool = False) -> ModelInfo:
    """Do what `find_trained` does, for a model that is already located."""
    trained = ModelInfo.read(folder)
    wanted = "embed" if options.task == "auto" and MODULES in folder.files() else options.task
    if (trained.task, wanted) in ((None, "embed"), ("regress", "rank")):
        trained = trained.for_search(wanted)
    if options.task == "auto" and trained.task == "regress" and _may_rerank(trained):
        log.warning(f"Taking {folder.name} for regress. To use it as a reranker, pass --task rank.")
    is_pretrained = "objective" in (read_run(folder.path) or {}).get("settings", {})
    if trained.task is None and not (is_pretrained or (allow_mlm and fills_masks(folder.config()))):
        raise UserError(
            f"{folder.name} has no trained head. Train one first: snugfit train DATA --model "
            f"{folder.name} --out FOLDER\nFor its vectors, pass --task embed."
        )
    # Older checkpoints do not say that their logits are independent.
    if options.task == "multilabel" and trained.task in ("classify", "regress"):
        trained = replace(trained, task="multilabel")
    if options.task not in ("auto", trained.task):
        raise UserError(
            f"{folder.name} is trained for {trained.task or 'no task'}, not {options.task}. "
            "Leave --task out, or use another model."
        )
    refuse_foreign_options(trained.task or "filling masks", vars(options))
    if trained.is_cloze and options.overlap is not None:
        raise UserError(
            f"{folder.name} classifies through a pattern, which cannot read a text in windows. "
            "Leave --overlap out."
        )
    return trained
