"""A frozen encoder's vectors: one for each text or pair of texts, or for each word."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.core.packed import Array, pack
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.communicator import SINGLE_PROCESS
from snugfit.engine.device import choose_device
from snugfit.jobs import defaults
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.options import ModelOptions
from snugfit.models.config import fits_fp16
from snugfit.models.hub import ModelFolder, with_modules
from snugfit.models.loading import load_config, load_for_task, load_tokenizer
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.supervised.sequence import Batch
from snugfit.tasks.supervised.tag import Tag
from snugfit.tasks.task import Supervised, upcast

_TAGGED_CHUNK_SHARE = 1 / 16
_UNUSED_LABELS: Sequence[str] = "a", "b"  # of a head that is only there to be read through


@dataclass(frozen=True, kw_only=True)
class _TextVectors(Probe):
    """A long text's vector is the mean of its windows'."""

    reads_all: bool

    def collate(self, examples: Examples) -> Batch:
        if not self.reads_all:
            return super().collate(examples)
        return Batch(pack(examples["tokens"], examples.columns.get("segments")))

    def pool(self, outputs: Array) -> Array:
        return outputs.mean(0)


@dataclass(frozen=True)
class _WordVectors(Tag):
    def outputs(self, model: nn.Module, batch: Any) -> Tensor:
        return upcast(model(batch.inputs))


def load_encoder(
    folder: ModelFolder, texts: int, is_per_word: bool, options: ModelOptions
) -> ModelRunner:
    """Load a model for `vectors_of`, on rows of so many `texts`.

    A single text is pooled as sentence-transformers would. A pair is read as one sequence, through
    the state that a classifier's head gets.
    """
    config = load_config(folder)
    where = options.device, options.precision, options.micro_batch_tokens
    device = choose_device(*where, training=False, fits_fp16=fits_fp16(config))
    hf_tokenizer = load_tokenizer(folder, config, is_per_word)
    length = defaults.max_length(options.max_length, config, hf_tokenizer, texts)
    overlap = None if options.max_length else 0
    task: Supervised
    if is_per_word:
        model = load_for_task(folder, config, "tag", _UNUSED_LABELS)
        if is_readable := model.output is not None:
            task = _WordVectors(tuple(map(str, range(model.output.in_features))))
            model.output.register_forward_hook(lambda _, inputs, __: inputs[0])
    elif texts > 1:
        model = load_for_task(folder, config, "classify", _UNUSED_LABELS)
        task = _TextVectors(compute=model.features, reads_all=False, overlap=overlap)
        is_readable = model.can_warm_start
    else:
        model, is_readable = load_for_task(with_modules(folder), config, "embed"), True
        task = _TextVectors(compute=model, reads_all=True, overlap=overlap)
    if not is_readable:
        raise UserError(f"The head of {folder.name} is not a linear layer. Use another --model.")
    device.place(model)
    return ModelRunner.of(model, task, Tokenizer(hf_tokenizer, length), device, SINGLE_PROCESS)


def vectors_of(
    encoder: ModelRunner, rows: Iterable[Row], quiet: bool = False
) -> Iterator[tuple[list[Row], NDArray[np.float32]]]:
    """Yield each chunk of rows with its vectors, [rows or words, width]."""
    if isinstance(encoder.task, Tag):
        chunks = in_chunks(rows, _TAGGED_CHUNK_SHARE)
        outputs: Any = ((chunk, _word_vectors(encoder, encoder.task, chunk)) for chunk in chunks)
    else:
        outputs = Scorer.local(encoder).outputs(rows, quiet=quiet)
    for chunk, vectors in outputs:
        if not np.isfinite(vectors).all():
            raise UserError("The model's outputs are not finite. Try --precision fp32.")
        yield chunk, vectors.astype(np.float32)


def _word_vectors(encoder: ModelRunner, task: Tag, chunk: list[Row]) -> NDArray[Any]:
    return np.concatenate([x for *_, x in task.read(chunk, encoder.tokenizer, encoder.run)])
