"""Loading and saving through `transformers`, quietly and with its failures explained."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging

from snugfit.core.errors import UserError, first_line, listed
from snugfit.models.classifier import Classifier, wrap_classifier
from snugfit.models.config import has_sequence_head
from snugfit.models.hub import ModelFolder

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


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


def load_config(folder: ModelFolder) -> Any:
    with _loading(folder, "config"):
        return transformers.AutoConfig.from_pretrained(folder.path, **_LOCAL)


def load_tokenizer(folder: ModelFolder, config: Any) -> Any:
    """Load a tokenizer, and check that the model of `config` has a row for each of its tokens."""
    with _loading(folder, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path, **_LOCAL)
    # Without its files, transformers builds a tokenizer to which every word is unknown.
    if tokenizer.vocab_files_names and not folder.has_vocabulary():
        raise UserError(f"{folder.name} has no tokenizer files. Add them, or pass --tokenizer.")
    if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
        raise UserError(
            f"The tokenizer of {folder.name} has {len(tokenizer):,} tokens, but the model knows "
            f"only {config.vocab_size:,}. Pass the one it was trained with as --tokenizer."
        )
    return tokenizer


def load_classifier(
    folder: ModelFolder, config: Any, new_labels: Sequence[str] | None = None
) -> Classifier:
    """Load a classifier in float32: with a fresh head for `new_labels`, or with its trained one."""
    if new_labels is not None:
        config.id2label = dict(enumerate(new_labels))
        config.label2id = {label: index for index, label in enumerate(new_labels)}
        config.problem_type = "single_label_classification"
    with _loading(folder, "weights"):
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder.path,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_LOCAL,
        )
        classifier = wrap_classifier(model)

    fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if new_labels is not None:
        base = model.base_model_prefix + "."
        fresh = {key for key in fresh if key.startswith(base) and "pooler" not in key}
    if fresh:
        raise UserError(
            f"{folder.name} has no weights that fit {listed(sorted(fresh), 3)}, which would be "
            "left random. Check that its config.json belongs to its weights."
        )
    # A trained head with as many classes as the new one was loaded without complaint.
    if new_labels is not None and has_sequence_head(folder.config()) and classifier.output:
        classifier.output.reset_parameters()
    return classifier


def save_model(folder: Path, model: Any, tokenizer: Any, max_length: int) -> None:
    """Write a stock model folder, whose tokenizer cuts texts where training did."""
    for parameter in model.cpu().parameters():
        parameter.grad = None
        parameter.data = parameter.data.clone()  # out of the optimizer's shared buffer
    tokenizer.model_max_length = max_length
    with _quiet():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
