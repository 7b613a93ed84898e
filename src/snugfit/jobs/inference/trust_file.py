"""What a classifier's run stores beside the model, so that it can tell when not to answer."""

from pathlib import Path
from typing import Any, NamedTuple, Self
from zipfile import BadZipFile

import numpy as np

from snugfit.core.errors import UserError, first_line
from snugfit.models.hub import TRUST, ModelFolder
from snugfit.tasks.metrics.coverage import Coverage, Threshold
from snugfit.tasks.metrics.off_topic import Topic

FORMAT = 1


class Trust(NamedTuple):
    coverage: Coverage | None  # of the validation rows, if there were any
    topic: Topic | None

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"format": FORMAT}
        if self.coverage:
            columns = zip(*self.coverage.thresholds, strict=True)
            arrays |= zip(Threshold._fields, columns, strict=True)
        np.savez(folder / TRUST, **arrays, **(self.topic._asdict() if self.topic else {}))

    @classmethod
    def read(cls, folder: ModelFolder) -> Self | None:
        if TRUST not in folder.files():
            return None
        try:
            with (folder.path / TRUST).open("rb") as file:
                return cls._of(dict(np.load(file, allow_pickle=False)))
        except (OSError, ValueError, LookupError, EOFError, TypeError, BadZipFile) as error:
            raise UserError(
                f"{folder.name}: cannot read {TRUST} ({first_line(error)}). Copy the folder again."
            ) from error

    @classmethod
    def _of(cls, arrays: dict[str, Any]) -> Self:
        if arrays["format"] > FORMAT:
            raise UserError(f"A newer snugfit wrote this model's {TRUST}. Upgrade to read it.")
        coverage = topic = None
        if "score" in arrays:
            columns = (arrays[name].tolist() for name in Threshold._fields)
            coverage = Coverage(list(map(Threshold, *columns)))
        if "limit" in arrays:
            layer, mean, whitening, *limits = (arrays[name] for name in Topic._fields)
            topic = Topic(int(layer), mean, whitening, *map(float, limits))
        return cls(coverage, topic)
