"""What users rely on: the public interface, and runs that were stored by an earlier version.

`python tests/promises.py interface` adds new names to released/interface.txt, and
`python tests/promises.py FOLDER` stores the runs of a new format in released/FOLDER.
"""

import inspect
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_origin, get_type_hints, is_typeddict

import pytest
import tiny
import typer
from upath import UPath

import snugfit
from snugfit.cli.main import app
from snugfit.engine.learner import Learner
from snugfit.jobs.parsing import value_type

RELEASED = Path(__file__).parent / "released"
INTERFACE = RELEASED / "interface.txt"

# Without dropout, whose masks depend on the processor.
_SAME = {"model": "base", "dropout": 0, "lr": 5e-3, "max_steps": 4, "checkpoint_every": 2}
_SAME |= {"device": "cpu", "precision": "fp32", "batch_size": 8}
_PET = {"pattern": "{mask} of {text}", "repetitions": 1, "student_steps": 4}
_PET |= {"verbalizer": {label: words[0] for label, words in tiny.TOPICS.items()}}
JOBS = {  # each takes its folder, and stops in the step of this number
    "train": (lambda out: snugfit.train("rows.csv", out, **_SAME), 3),
    "pretrain": (lambda out: snugfit.pretrain("store", out, max_length=16, **_SAME), 3),
    "fewshot": (lambda out: snugfit.fewshot("rows.csv", out, unlabeled="text", **_PET | _SAME), 7),
}


def interface():
    """Pairs of a fact, and a command or function of which it holds."""
    facts = set()
    for command, parser in typer.main.get_command(app).commands.items():
        for place, parameter in enumerate(parser.params):
            if parameter.param_type_name == "argument":
                facts.add((f"argument {place + 1} is {parameter.name}", command))
            else:
                facts |= {(name, command) for name in parameter.opts + parameter.secondary_opts}
    for name, function in _functions():
        facts |= {(fact, name) for fact in _facts_of(name, function)}
    return facts


def _functions():
    yield from ((name, getattr(snugfit, name)) for name in snugfit.__all__ if name.islower())
    for name in ("predict", "embed", "score", "count_tokens"):
        yield f"Predictor.{name}", getattr(get_type_hints(snugfit.load)["return"], name)


def _facts_of(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values(), 1):
        if each.kind is not each.VAR_KEYWORD:
            where = f"parameter {place} is " * (each.kind is not each.KEYWORD_ONLY)
            yield where + each.name + ("" if each.default is each.empty else f"={each.default!r}")
    kind = getattr(function, "options", None)
    for option in (option for option in fields(kind) if option.init) if kind else ():
        values = value_type(option)
        if get_origin(values) in (None, tuple):
            shown = values if get_args(values) else values.__name__
            yield f"{option.name}={option.default!r} as {shown}"
        else:
            yield f"{option.name}={option.default!r} as a choice"
            yield from (f"{option.name} may be {choice}" for choice in get_args(values))
    result = inspect.signature(function).return_annotation
    yield from (
        f"returns {key}" for key in (get_type_hints(result) if is_typeddict(result) else ())
    )


def released_interface():
    lines = INTERFACE.read_text(encoding="utf-8").splitlines()
    parts = (line.rsplit(": ", 1) for line in lines)
    return {(fact, owner) for fact, owners in parts for owner in owners.split()}


def _write_interface():
    owners = defaultdict(list)
    for fact, owner in sorted(interface() | released_interface()):
        owners[fact].append(owner)
    lines = (f"{fact}: {' '.join(names)}\n" for fact, names in owners.items())
    INTERFACE.write_text("".join(lines), encoding="utf-8")


def _store_runs(folder):
    folder.mkdir()
    os.chdir(folder)  # so that no manifest names this machine's paths
    small = {"hidden_size": 6, "intermediate_size": 8, "max_position_embeddings": 32}
    tiny.save_pretrained("base", kind="AutoModelForMaskedLM", num_hidden_layers=1, **small)
    tiny.write_csv(Path("rows.csv"), tiny.rows(30))
    for place in (Path("text"), UPath("memory://text")):  # a store notes where its text was
        place.write_text("".join(f"{row['text']}\n" for row in tiny.rows(60, seed=1)))
    snugfit.prepare("memory://text", "store", tokenizer="base")
    for name, (job, stop) in JOBS.items():
        job(f"{name}-finished")
        step, calls = Learner.step, iter(range(stop - 1))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration):  # noqa: PT012
            patch.setattr(Learner, "step", lambda *a, s=step, c=calls: (next(c), s(*a))[1])
            job(f"{name}-stopped")
    snugfit.export("train-finished", "export")
    for pattern in ("*-finished/checkpoints", "*/report.html", "*/README.md", "*/.lock"):
        for path in Path().glob(pattern):  # a run does without them
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["SNUGFIT_CACHE"]:
        _write_interface() if sys.argv[1] == "interface" else _store_runs(RELEASED / sys.argv[1])
