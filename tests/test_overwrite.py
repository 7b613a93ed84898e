"""Every command that writes, against every way to fail. The old result must outlive them."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import glue_files
import pytest
import texts
import tiny

import snugfit
from snugfit import UserError
from snugfit.engine.learner import Learner
from snugfit.jobs import out_folder

QUICK = "--max-steps=2", "--batch-size=4", "--device=cpu", "--precision=fp32"
RUNS = "train", "pretrain", "fewshot", "glue"
COMMANDS = [*RUNS, "prepare", "shards", "export", "convert", "predict"]


class Command(NamedTuple):
    words: list
    changed: list  # flags that give another result
    faults: list  # flags that make it fail
    name: str = "out"


@pytest.fixture(scope="module")
def commands(masked_lm, data, store, wordpiece, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    damaged = shutil.copytree(masked_lm, folder / "damaged")
    (damaged / "model.safetensors").write_bytes(b"not weights")
    header, label, _, labels = glue_files.LAYOUTS["RTE"]
    for part in ("train", "dev"):
        glue_files.write(folder / "RTE" / f"{part}.tsv", header, 12, label, labels)
    faults = [["--model", damaged], ["--max-length=9999"], ["--lr=1e30", "--max-steps=30"]]

    def run(name, data, *flags):
        return Command([name, data, "--model", masked_lm, *QUICK, *flags], ["--lr=1e-3"], faults)

    column = [["--text=txet"]]
    # Tracing takes seconds, and has tests of its own.
    snugfit.export(trained, folder / "export")
    result = json.loads((folder / "export/export.json").read_text())

    def write_files(place, _trained, _int8):
        shutil.copytree(
            folder / "export", place, ignore=shutil.ignore_patterns(".*", "export.json")
        )
        return {key: result[key] for key in ("pad", "tokenizer", "result")} | {
            "relative_difference": 0
        }

    patch = pytest.MonkeyPatch()
    patch.setattr("snugfit.jobs.inference.export_files.write_files", write_files)
    yield {
        **{name: run(name, data) for name in ("train", "pretrain", "fewshot")},
        "glue": run("glue", folder / "RTE", "--seeds=1"),
        "prepare": Command(["prepare", data, "--tokenizer", wordpiece], ["--deduplicate"], column),
        "shards": Command(
            ["shards", store, "--max-length=16", "--dupe-factor=1"],
            ["--seed=1"],
            [["--eval-share=0.9999999"]],
        ),
        "convert": Command(["convert", data], ["--label-map=x=y"], column, "out.csv"),
        "predict": Command(["predict", trained, data], ["--max-length=4"], column, "out.csv"),
        "export": Command(["export", trained], ["--int8"], [["--eval", folder / "absent.csv"]]),
    }
    patch.undo()


def visible(path):
    """The bytes of every file that is not hidden."""
    files = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
    names = ((file.relative_to(path).parts, file) for file in files)
    return {name: file.read_bytes() for name, file in names if all(x[0] != "." for x in name)}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_no_failure_costs_the_old_result(name, commands, cli, tmp_path, monkeypatch):
    """Bad input first. Then a full disk and Ctrl-C in turn, at ever later files that are synced."""
    command = commands[name]
    words = [*command.words, "--out", out := tmp_path / command.name]
    assert cli(*words).exit_code == 0
    before, sync = visible(out), os.fsync
    for flags in command.faults:
        result = cli(*words, "--overwrite", *flags)
        assert result.exit_code == 2, result.output
        assert visible(out) == before, flags

    for turn in itertools.count():
        calls = itertools.count(1)

        def fail(file, calls=calls, turn=turn):
            if next(calls) == 2**turn:
                raise KeyboardInterrupt if turn % 2 else OSError(errno.ENOSPC, "No space")
            sync(file)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            result = cli(*words, "--overwrite", *command.changed)
        assert result.exit_code in (0, 2, 130), result.output
        if result.exit_code == 0 or visible(out) != before:
            break
    assert turn > 0
    # Either it has finished, or it had a whole successor, which needs no --overwrite to come in.
    if out.is_dir():
        with monkeypatch.context() as patch:
            patch.delattr(Learner, "step")
            result = cli(*words, *command.changed)
        assert result.exit_code == 0, result.output
        assert not list(out.rglob(out_folder.NEXT))
    assert visible(out).keys() >= {name for name in before if name[:1] != ("shards",)}


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_stopped_successor_carries_on(overwrite, train, stop_at, tmp_path):
    old, before = train(epochs=1), visible(tmp_path / "run")
    with stop_at(5):
        train(overwrite=True, checkpoint_every=2)
    assert visible(tmp_path / "run") == before
    assert train(epochs=1) == old
    assert train(overwrite=overwrite)["resumed_from_step"] == 4
    train(out="unbroken")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert not (tmp_path / "run" / out_folder.NEXT).exists()


@pytest.mark.parametrize("moves", [0, 1, 4])
def test_a_killed_promotion_is_finished_and_never_shows_a_mixture(
    moves, train, tmp_path, monkeypatch
):
    train(epochs=1)
    move, left = out_folder.move, iter(range(moves))
    with monkeypatch.context() as patch:
        patch.setattr(out_folder, "move", lambda *places: (next(left), move(*places)))
        with pytest.raises((StopIteration, RuntimeError)):
            train(overwrite=True)
    with pytest.raises(UserError):
        snugfit.load(tmp_path / "run")
    monkeypatch.delattr(Learner, "step")
    assert train()["steps"] == 12
    assert snugfit.load(tmp_path / "run").labels


def test_a_finished_run_that_lacks_a_file_is_not_replaced_unasked(train, tmp_path):
    train()
    shutil.rmtree(tmp_path / "run/checkpoints", ignore_errors=True)
    (tmp_path / "run/tokenizer.json").unlink()
    before = visible(tmp_path / "run")
    with pytest.raises(UserError, match="the data is not the same"):
        train(tiny.rows(40, seed=1))
    assert visible(tmp_path / "run") == before


def test_a_lost_file_is_named_and_made_again_without_losing_the_card(train, tmp_path, said):
    train()
    (tmp_path / "run/tokenizer_config.json").unlink()
    (tmp_path / "run/README.md").write_text("My notes")
    with pytest.raises(UserError, match=r"has lost its tokenizer_config\.json"):
        snugfit.load(tmp_path / "run")
    train()
    assert 'has lost "tokenizer_config.json"' in said()
    assert snugfit.load(tmp_path / "run").labels
    assert (tmp_path / "run/README.md").read_text() == "My notes"


def test_a_changed_file_keeps_its_old_text_until_the_new_is_whole(data, wordpiece, tmp_path):
    snugfit.prepare(data, tmp_path / "store", tokenizer=wordpiece)
    before = visible(tmp_path / "store")
    with pytest.raises(UserError, match="txet"):
        snugfit.prepare(data, tmp_path / "store", text="txet")
    assert visible(tmp_path / "store") == before
    snugfit.prepare(data, tmp_path / "store", text="label")
    snugfit.prepare(data, tmp_path / "fresh", text="label", tokenizer=wordpiece)
    assert texts.stored(tmp_path / "store") == texts.stored(tmp_path / "fresh")
    assert visible(tmp_path / "store") != before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a limit on a file's size")
def test_a_full_disk_gets_a_message(data, tmp_path):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "snugfit", "convert", data]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "No space left" in done.stderr

    script = """
import resource, sys, numpy as np
from pathlib import Path
from snugfit.core.examples import Examples, Ragged
from snugfit.data.instances.hdf5 import write_hdf5
rows = Ragged.from_arrays(np.random.default_rng(0).integers(9999, size=(1024, 64)), np.int32)
columns = dict.fromkeys(["tokens", "segments", "positions", "targets"], rows)
chunk = Examples(columns | {"pair": Ragged.from_scalars(np.zeros(1024))})
for limit in 10, 3000, 200_000, 2_000_000:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        write_hdf5(Path(sys.argv[1]), [chunk] * 20, 20 * 1024, 64, 64)
    except OSError as error:
        print(error.errno)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "a"], capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, [b"%d" % errno.EFBIG] * 4), done.stderr
