"""A trained model: first found, which is quick, and then loaded, which is not."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from snugfit.core.errors import UserError
from snugfit.data.columns import Columns
from snugfit.data.source import Row, in_chunks
from snugfit.data.tokenizer import Tokenizer
from snugfit.jobs import defaults
from snugfit.jobs.options import ModelOptions
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.run_folder import read_run, trained_columns
from snugfit.jobs.stores import report_cut
from snugfit.models.config import fills_masks, trained_labels
from snugfit.models.hub import ModelFolder, locate
from snugfit.tasks.classify import Classify, Prediction

if TYPE_CHECKING:
    from snugfit.engine.device import Device
    from snugfit.jobs.pretrained import Pretrained
    from snugfit.models.classifier import Classifier


@dataclass(frozen=True)
class Trained:
    folder: ModelFolder
    labels: tuple[str, ...]  # none if it is only pre-trained
    columns: Columns  # empty unless snugfit trained it

    def load_pretrained(self, options: ModelOptions) -> Pretrained:
        from snugfit.jobs.pretrained import Pretrained

        return Pretrained(self.folder, options)

    def load(self, options: ModelOptions) -> Loaded:
        from snugfit.engine.device import choose_device
        from snugfit.models.loading import load_classifier, load_config, load_tokenizer

        where = options.device, options.precision, options.micro_batch_tokens
        device = choose_device(*where, training=False)
        config = load_config(self.folder)
        stock = load_tokenizer(self.folder, config)
        length = defaults.max_length(options.max_length, config, stock, len(self.columns.text) or 1)
        model = load_classifier(self.folder, config).to(device.where)
        return Loaded(model, Classify(self.labels), Tokenizer(stock, length), device)


def find_trained(name: PathLike, options: ModelOptions, to_fill: bool = False) -> Trained:
    """A classifier or a `pretrain` run; or, `to_fill` masks, any masked language model."""
    if not isinstance(name, str | os.PathLike):
        raise UserError(
            f"Give the model as a folder or a hub name, not as a {type(name).__name__}."
        )
    folder = locate(os.fspath(name), allow_pickle=options.allow_pickle)
    labels = trained_labels(folder.config())
    is_pretrained = "objective" in (read_run(folder.path) or {}).get("settings", {})
    if labels is None and (is_pretrained or (to_fill and fills_masks(folder.config()))):
        return Trained(folder, (), Columns())
    if labels is None:
        raise UserError(
            f"{folder.name} has no trained head that picks one class for a text. Train one first: "
            f"snugfit train DATA --model {name} --out FOLDER"
        )
    return Trained(folder, labels, trained_columns(folder.path))


@dataclass(frozen=True)
class Loaded:
    model: Classifier
    task: Classify
    tokenizer: Tokenizer
    device: Device

    def predict(self, rows: Iterable[Row]) -> Iterator[list[Prediction]]:
        """One prediction for each row, in order, a chunk at a time."""
        from snugfit.engine.evaluation import infer

        compute = partial(self.task.outputs, self.model)
        total = cut = 0
        for chunk in in_chunks(rows):
            examples = self.tokenizer.encode([row.texts for row in chunk])
            found: dict[int, Prediction] = {}
            for part, outputs in infer(compute, self.task, examples, self.device):
                found.update(zip(part.tolist(), self.task.decode(outputs), strict=True))
            yield [found[index] for index in range(len(chunk))]
            total, cut = total + len(chunk), cut + int(examples["cut"].values.sum())
        report_cut(cut, total, self.tokenizer.max_length)
