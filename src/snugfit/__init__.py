"""Train BERT- and T5-class models from your own files. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit.core.errors import UserError
    from snugfit.data.readers.tables import read_table
    from snugfit.jobs.api.check import check
    from snugfit.jobs.api.evaluate import evaluate
    from snugfit.jobs.api.export import export
    from snugfit.jobs.api.fewshot import fewshot
    from snugfit.jobs.api.glue import glue
    from snugfit.jobs.api.predict import load
    from snugfit.jobs.api.prepare import prepare
    from snugfit.jobs.api.pretrain import pretrain
    from snugfit.jobs.api.shards import shards
    from snugfit.jobs.api.train import train

__all__ = [
    "UserError",
    "check",
    "evaluate",
    "export",
    "fewshot",
    "glue",
    "load",
    "prepare",
    "pretrain",
    "read_table",
    "shards",
    "train",
]

# Imported on first use, so that `import snugfit` and `snugfit --help` do not wait for torch.
_HOMES = {
    "UserError": "core.errors",
    "check": "jobs.api.check",
    "evaluate": "jobs.api.evaluate",
    "export": "jobs.api.export",
    "fewshot": "jobs.api.fewshot",
    "glue": "jobs.api.glue",
    "load": "jobs.api.predict",
    "prepare": "jobs.api.prepare",
    "pretrain": "jobs.api.pretrain",
    "read_table": "data.readers.tables",
    "shards": "jobs.api.shards",
    "train": "jobs.api.train",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("snugfit")
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(import_module(f"snugfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
