"""The store that a student trains on, in `train --teacher` and in `fewshot`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Ragged, offsets_of
from snugfit.core.places import scratch
from snugfit.data.tokens.store import Store, write_store
from snugfit.tasks.supervised.distil import Student

_SHARD_VALUES = 1 << 24  # a shard is built in memory, and a row may have more logits than tokens


@contextmanager
def with_soft_labels(texts: Store, task: Student, parts: Iterable[NDArray[Any]]) -> Iterator[Store]:
    """Yield a temporary copy of a store, with the task's column of soft labels.

    `parts`, each [targets, width], have those of all its examples in order, cut anywhere.
    """
    parts = iter(parts)
    rest = next(parts)
    width = rest.shape[1]

    def joined(chunk: Examples) -> Examples:
        nonlocal rest
        offsets = offsets_of(task.target_counts(chunk))
        while len(rest) < offsets[-1]:
            rest = np.concatenate([rest, next(parts)])
        own, rest = np.split(rest, offsets[-1:])
        column = Ragged(own.astype(np.float32).ravel(), offsets * width)
        return Examples(chunk.columns | {task.column: column})

    with scratch("soft-labels") as folder:
        chunks = (joined(chunk) for chunk in texts.chunks())
        write_store(folder, chunks, texts.fingerprint, _SHARD_VALUES // (width + 16))
        assert not len(rest) + sum(map(len, parts)), "there are more soft labels than targets"
        yield Store.at(folder)
