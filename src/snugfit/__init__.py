"""Train BERT- and T5-class models from your own files. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit.core.errors import UserError
    from snugfit.data.tables import read_table
    from snugfit.jobs.check import check
    from snugfit.jobs.evaluate import evaluate
    from snugfit.jobs.export import export
    from snugfit.jobs.fewshot.command import fewshot
    from snugfit.jobs.glue import glue
    from snugfit.jobs.predict import load
    from snugfit.jobs.prepare import prepare
    from snugfit.jobs.pretrain import pretrain
    from snugfit.jobs.shards import shards
    from snugfit.jobs.train import train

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
    "check": "jobs.check",
    "evaluate": "jobs.evaluate",
    "export": "jobs.export",
    "fewshot": "jobs.fewshot.command",
    "glue": "jobs.glue",
    "load": "jobs.predict",
    "prepare": "jobs.prepare",
    "pretrain": "jobs.pretrain",
    "read_table": "data.tables",
    "shards": "jobs.shards",
    "train": "jobs.train",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("snugfit")
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(import_module(f"snugfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
