"""Loading and saving through `transformers`, quietly and with its failures explained."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.utils import logging

from snugfit.core.console import log
from snugfit.core.errors import UserError, first_line, listed
from snugfit.core.imports import import_meta_kernels
from snugfit.models.config import trained_task
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.heads.embedder import Embedder
from snugfit.models.heads.language import LanguageModel
from snugfit.models.heads.seq2seq import Seq2SeqModel
from snugfit.models.heads.tagger import Tagger
from snugfit.models.hub import ModelFolder
from snugfit.models.sentence_modules import SentenceModules

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_PER_LAYER = {"layer_types", "attention_window"}  # in the configs of ModernBERT and Longformer
_SEQUENCE = "AutoModelForSequenceClassification", wrap_classifier
# The stock class, what wraps it, and the config's problem_type. A head is named after the task that
# a stock model with it is taken for; other tasks may have it too.
HEADS: dict[str, tuple[str, Callable[[Any], Any], str | None]] = {
    "classify": (*_SEQUENCE, "single_label_classification"),
    "multilabel": (*_SEQUENCE, "multi_label_classification"),
    "regress": (*_SEQUENCE, "regression"),
    "tag": ("AutoModelForTokenClassification", Tagger, None),
    "qa": ("AutoModelForQuestionAnswering", Tagger, None),
    "seq2seq": ("AutoModelForSeq2SeqLM", Seq2SeqModel, None),
}


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(folder: ModelFolder, what: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:  # a bad folder can fail in any of three libraries, in any way
        raise UserError(
            f"Cannot load the {what} of {folder.name}: {first_line(error)}.\nCheck that its files "
            "are whole and that transformers knows it without custom code, or use another model."
        ) from error


def load_config(folder: ModelFolder, layers: int | None = None) -> Any:
    """Load a config. With `layers`, a model that is loaded by it has only its first so many."""
    with _loading(folder, "config"):
        config = transformers.AutoConfig.from_pretrained(folder.path, **_LOCAL)
        if layers:
            config.num_hidden_layers = layers
            for name in _PER_LAYER & vars(config).keys():
                if isinstance(values := getattr(config, name), list):
                    setattr(config, name, values[:layers])
        return config


def new_config(arguments: dict[str, Any]) -> Any:
    return transformers.AutoConfig.for_model(**arguments)


def has_masked_lm(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    decoders = ("bart", "mbart", "mvp")  # which that table lists too
    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and model_type not in decoders


def load_tokenizer(folder: ModelFolder, config: Any, for_words: bool = False) -> Any:
    """Load a tokenizer, and check that the model of `config` has a row for each of its tokens.

    Args:
        for_words: Have byte-level BPE put a space before a first word too, as a tagger's must.
    """
    with _loading(folder, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path, **_LOCAL)
    splitter = tokenizer.backend_tokenizer.pre_tokenizer if tokenizer.is_fast else None
    if for_words and isinstance(splitter, ByteLevel):
        splitter.add_prefix_space = tokenizer.add_prefix_space = True
        tokenizer.init_kwargs["add_prefix_space"] = True
    # Without its files, transformers builds a tokenizer to which every word is unknown.
    if tokenizer.vocab_files_names and not folder.has_vocabulary():
        raise UserError(f"{folder.name} has no tokenizer files. Add them, or pass --tokenizer.")
    if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
        raise UserError(
            f"The tokenizer of {folder.name} has {len(tokenizer):,} tokens, but the model knows "
            f"only {config.vocab_size:,}. Pass the one it was trained with as --tokenizer."
        )
    return tokenizer


def load_for_task(
    folder: ModelFolder, config: Any, head: str, new_labels: Sequence[str] | None = None
) -> Any:
    """Load a model in float32: with a fresh head for `new_labels`, or with its trained one."""
    if head == "embed":
        return _load_embedder(folder, config)
    kind, wrap, problem = HEADS[head]
    if new_labels is not None and wrap is not Seq2SeqModel:
        unnamed = ("LABEL_0",) if problem == "regression" else ("LABEL_0", "LABEL_1")
        config.id2label = dict(enumerate(new_labels or unnamed))
        config.label2id = {label: index for index, label in config.id2label.items()}
        config.problem_type = problem
    with _loading(folder, "weights"):
        model, fresh = _load(getattr(transformers, kind), folder, config)
        wrapped = wrap(model).eval()
    is_whole = new_labels is None or wrap is Seq2SeqModel
    _refuse_random(folder, fresh if is_whole else _in_base_model(model, fresh))
    # A trained head with as many labels as the new one was loaded without complaint.
    if not is_whole and trained_task(folder.config()) and wrapped.output:
        wrapped.output.reset_parameters()
    return wrapped


def _load_embedder(folder: ModelFolder, config: Any) -> Embedder:
    """Load an encoder, which of T5 is only a half, and the modules that pool its states."""
    modules, is_t5 = SentenceModules.read(folder), "t5" in config.model_type
    kind = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    with _loading(folder, "weights"):
        model, fresh = _load(kind, folder, config)
        embedder = Embedder(model, modules).eval()
    _refuse_random(folder, {name for name in fresh if "pooler" not in name})
    return embedder


def new_language_model(config: Any, pairs: bool) -> LanguageModel:
    """Build an untrained language model. `pairs` adds a next-sentence or sentence-order head."""
    with _quiet():
        return LanguageModel(_language_class(config, pairs).from_config(config)).eval()


def load_language_model(
    folder: ModelFolder, config: Any, pairs: bool, trained: bool = False
) -> LanguageModel:
    """Load a language model. A missing head starts out random, or is refused if `trained`."""
    with _loading(folder, "weights"):
        model, fresh = _load(_language_class(config, pairs), folder, config)
        wrapped = LanguageModel(model).eval()
    is_whole = trained or config.is_encoder_decoder
    _refuse_random(folder, fresh if is_whole else _in_base_model(model, fresh))
    if fresh:
        log.warning(
            f"{folder.name} has no trained {listed(sorted(fresh), 2)}. That head starts from "
            "random weights, so the first steps may cost the model some of what it knows."
        )
    return wrapped


def _language_class(config: Any, pairs: bool) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForPreTraining if pairs else transformers.AutoModelForMaskedLM


def _load(kind: Any, folder: ModelFolder, config: Any) -> tuple[Any, set[str]]:
    """Load a model in float32, and name the weights that the folder did not fill."""
    load = partial(
        kind.from_pretrained,
        folder.path,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **_LOCAL,
    )
    try:
        model, report = load()
    except RuntimeError:  # as from an operator with no C++ kernel for the meta device
        if not import_meta_kernels():
            raise
        model, report = load()
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _in_base_model(model: Any, names: set[str]) -> set[str]:
    base = model.base_model_prefix + "."
    return {name for name in names if name.startswith(base) and "pooler" not in name}


def _refuse_random(folder: ModelFolder, names: set[str]) -> None:
    if names:
        raise UserError(
            f"{folder.name} has no weights that fit {listed(sorted(names), 3)}, which would be "
            "left random. Check that its config.json belongs to its weights."
        )


def save_model(folder: Path, model: Any, tokenizer: Any, max_length: int) -> None:
    """Write a stock model folder, whose tokenizer cuts texts where training did."""
    for parameter in model.cpu().parameters():
        parameter.grad = None
        parameter.data = parameter.data.clone()  # out of the optimizer's shared buffer
    tokenizer.model_max_length = max_length
    with _quiet():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # which only their owner could read
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(folder / "config.json", weights)
