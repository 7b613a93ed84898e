"""Train BERT- and T5-class models from your own files. Only the names exported here are public."""

from importlib import import_module
from typing import Any

# Imported on first use, so that `import snugfit` and `snugfit --help` do not wait for torch.
# Type checkers read __init__.pyi instead.
_HOMES = {
    "CheckResult": "jobs.results",
    "EvaluateResult": "jobs.results",
    "ExportResult": "jobs.results",
    "FinetuneResult": "jobs.results",
    "GlueResult": "jobs.results",
    "PrepareResult": "jobs.results",
    "ReviewResult": "jobs.results",
    "ShardsResult": "jobs.results",
    "SuggestResult": "jobs.results",
    "TrainResult": "jobs.results",
    "Predictor": "jobs.api.predict",
    "UserError": "core.errors",
    "check": "jobs.api.check",
    "evaluate": "jobs.api.evaluate",
    "export": "jobs.api.export",
    "fewshot": "jobs.api.fewshot",
    "glue": "jobs.api.glue",
    "load": "jobs.api.predict",
    "predict": "jobs.api.predict",
    "prepare": "jobs.api.prepare",
    "pretrain": "jobs.api.pretrain",
    "read_table": "data.readers.tables",
    "review": "jobs.api.review",
    "serve": "jobs.api.serve",
    "shards": "jobs.api.shards",
    "suggest": "jobs.api.suggest",
    "train": "jobs.api.train",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("snugfit")
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(import_module(f"snugfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
