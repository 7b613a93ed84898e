"""One shard of a store: an Arrow file whose columns are all lists, read through a memory map.

Arrays cross as bare buffers, since pyarrow's own conversions import pandas if it is there.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Ragged
from snugfit.core.places import StoragePath, is_remote, storage_errors


def write_shard(path: Path, examples: Examples, note: Any = None) -> None:
    """Write examples as one shard. `note` is any JSON value, which `read_note` returns."""
    lists = {
        name: pa.LargeListArray.from_arrays(to_arrow(column.offsets), to_arrow(column.values))
        for name, column in examples.columns.items()
    }
    metadata = None if note is None else {"snugfit": json.dumps(note)}
    batch = pa.RecordBatch.from_arrays(list(lists.values()), list(lists), metadata=metadata)
    with path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def map_shard(path: Path) -> Examples:
    with pa.memory_map(str(path)) as file:  # the mapping outlives the file, while arrays use it
        batch = pa.ipc.open_file(file).get_batch(0)
    columns = [Ragged(to_numpy(each.values), to_numpy(each.offsets)) for each in batch.columns]
    return Examples(dict(zip(batch.schema.names, columns, strict=True)))


def read_note(path: StoragePath) -> Any:
    """Return a shard's note, or None if the file is not a whole shard that has one."""
    remote: Any = path if is_remote(path) else None
    try:
        with remote.open("rb", cache_type="none") if remote else pa.memory_map(str(path)) as file:
            return json.loads(pa.ipc.open_file(file).schema.metadata[b"snugfit"])
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        if remote and isinstance(error, OSError):  # the network's fault, not the shard's
            with storage_errors(path):
                raise
        return None


def to_arrow(values: NDArray[Any]) -> Any:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(array: Any) -> NDArray[Any]:
    """Return a zero-copy view of an Arrow array of numbers that has no nulls."""
    name, buffer = str(array.type), array.buffers()[1] or b""
    dtype = np.dtype({"float": "float32", "double": "float64"}.get(name, name))
    return np.frombuffer(buffer, dtype, len(array), array.offset * dtype.itemsize)
