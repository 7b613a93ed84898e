"""No lost run: however it stops, the same command ends as an unbroken one does."""

import errno
import json
import shutil
import subprocess
import sys

import crews
import dying
import pytest
import tiny
from safetensors import SafetensorError

import snugfit
from snugfit import UserError
from snugfit.data.tokens.store import Store
from snugfit.engine import checkpoints
from snugfit.jobs.finetune import worker
from snugfit.jobs.run_folder import RunFolder
from snugfit.jobs.training import setup

# 90 rows make 6 steps an epoch, the last of them short. Dropout is on.
OPTIONS = {"epochs": 4, "lr": 5e-3, "checkpoint_every": 2, "eval_share": 0.1, "device": "cpu"}


@pytest.fixture(scope="module")
def run(base, data):
    return lambda out, **changes: snugfit.train(
        changes.pop("data", data), out, **{"model": base} | OPTIONS | changes
    )


@pytest.fixture(scope="module")
def assert_unbroken(run, tmp_path_factory):
    unbroken = tmp_path_factory.mktemp("unbroken")
    expected = run(unbroken, checkpoint_every=None)

    def check(folder, result, resumed_from):
        tiny.assert_same_weights(folder, unbroken)
        assert (folder / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()
        own = {"resumed_from_step": resumed_from, "train_seconds": result["train_seconds"]}
        assert result == expected | own

    return check


@pytest.fixture
def stopped(run, tmp_path, stop_at):
    """A run that stopped in step 16, leaving the checkpoints of steps 12 and 14."""
    with stop_at(16):
        run(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("moment", "number", "code", "resumed_from"),
    [
        pytest.param("step", 10, 9, 8, id="mid-epoch"),
        pytest.param("step", 13, 9, 12, id="at an epoch's edge"),
        pytest.param("save", 8, 9, 14, id="during a save"),
        pytest.param("manifest", 3, 9, 24, id="while the model is published"),
        pytest.param("SIGINT", 7, 130, 7, id="Ctrl-C"),
        pytest.param("SIGTERM", 9, 143, 9, id="SIGTERM"),
    ],
)
@pytest.mark.slow
def test_a_killed_run_ends_bit_identical(
    run, base, data, tmp_path, assert_unbroken, moment, number, code, resumed_from
):
    flags = crews.flags(OPTIONS | {"model": base, "out": tmp_path})
    ended, said = dying.run(moment, number, "train", data, *flags)
    assert ended == code, said
    assert "Traceback" not in said
    assert_unbroken(tmp_path, run(tmp_path), resumed_from)
    assert not list(tmp_path.rglob("*.partial"))


def test_resuming_reads_no_earlier_batch(run, stopped, monkeypatch, said):
    take, taken = Store.take, []
    monkeypatch.setattr(Store, "take", lambda *args: taken.append(args) or take(*args))
    before = len(said())
    run(stopped)
    assert sum(len(store) == 90 for store, _ in taken) == 24 - 14 + 1  # and the topic's sample
    assert "Warm start" not in said()[before:]


def test_the_best_model_and_patience_survive_a_stop(train, tmp_path, stop_at):
    wrong = {"fruit": "metal", "metal": "river", "river": "fruit"}
    contrary = [row | {"label": wrong[row["label"]]} for row in tiny.rows(30, seed=1)]
    options = {"epochs": 30, "eval": contrary, "eval_every": 7, "patience": 3, "warm_start": False}
    expected = train(out="unbroken", **options)
    with stop_at(expected["steps"] - 1):
        train(checkpoint_every=1, **options)
    assert train(**options)["steps"] == expected["steps"]
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("tensors.safetensors", lambda content: content[:-1]),
        ("tensors.safetensors", lambda content: content[:-4000] + bytes(4000)),
        ("checkpoint.json", lambda content: content[:50]),
    ],
)
def test_a_torn_checkpoint_falls_back(run, stopped, assert_unbroken, file, damage):
    path = stopped / "checkpoints" / "step-14" / file
    path.write_bytes(damage(path.read_bytes()))
    result = run(stopped)
    assert "step-14 is damaged" in result["warnings"].pop()
    assert_unbroken(stopped, result, resumed_from=12)


@pytest.mark.parametrize(
    ("module", "writer", "error", "resumed_from"),
    [
        (checkpoints, "save_file", SafetensorError("No space left on device (os error 28)"), 14),
        (setup, "save_model", OSError(errno.ENOSPC, "No space left on device"), 24),
    ],
)
def test_a_full_disk_is_explained_and_loses_nothing(
    run, stopped, assert_unbroken, monkeypatch, module, writer, error, resumed_from
):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(module, writer, fail)
        with pytest.raises(UserError, match=r"disk is full(.|\n)*same command"):
            run(stopped)
    assert not list(stopped.rglob("*.partial"))
    assert_unbroken(stopped, run(stopped), resumed_from)


def test_checkpoints_are_also_saved_by_time(run, tmp_path):
    run(tmp_path, checkpoint_every=None, checkpoint_minutes=1e-9)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-24"]


def test_a_finished_run_gives_the_same_result_without_training(run, tmp_path, monkeypatch):
    first = run(tmp_path)
    monkeypatch.delattr(worker, "run_worker")
    assert run(tmp_path) == first
    assert run(tmp_path, batch_size=16, micro_batch_tokens=50, checkpoint_every=7) == first


def test_other_settings_data_or_models_are_refused_by_name(run, stopped, base, tmp_path):
    other = tiny.save_pretrained(tmp_path / "other", num_hidden_layers=1)
    cased = shutil.copytree(base, tmp_path / "cased")
    settings = json.loads((cased / "tokenizer_config.json").read_text()) | {"do_lower_case": False}
    (cased / "tokenizer_config.json").write_text(json.dumps(settings))
    for change, message in [
        ({"lr": 1e-3, "seed": 1}, "--seed was 0 and is now 1; --lr was 0.005 and is now 0.001"),
        ({"data": tiny.rows(100, seed=1)}, "the data is not the same"),
        ({"eval": tiny.rows(9), "eval_share": None}, "the --eval data is not the same"),
        ({"model": other}, "the model is not the same"),
        ({"tokenizer": cased}, "the tokenizer is not the same"),
    ]:
        with pytest.raises(UserError, match=message):
            run(stopped, **change)
    assert run(stopped, model=shutil.copytree(base, tmp_path / "moved"))["resumed_from_step"] == 14


def test_an_option_that_is_newer_than_the_run_had_its_default(run, stopped):
    manifest = json.loads((stopped / "snugfit.json").read_text())
    del manifest["options"]["weight_decay"], manifest["settings"]["weight_decay"]
    (stopped / "snugfit.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"--weight-decay was 0\.01 and is now 0\.5"):
        run(stopped, weight_decay=0.5)
    assert run(stopped)["resumed_from_step"] == 14


def test_overwrite_removes_the_run_alone_and_only_once_the_new_one_can_start(run, stopped):
    (stopped / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--max-length"):
        run(stopped, overwrite=True, max_length=9999)
    assert (stopped / "checkpoints" / "step-14").exists()
    assert run(stopped, overwrite=True, epochs=1)["resumed_from_step"] == 0
    assert (stopped / "notes.txt").read_text() == "mine"
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["step-6"]


@pytest.mark.parametrize("command", ["train", "pretrain", "fewshot"])
@pytest.mark.parametrize("fault", ["weights", "flags"])
def test_overwrite_keeps_the_old_model_if_the_new_run_cannot_start(
    command, fault, masked_lm, data, tmp_path
):
    def job(**options):
        usual = {"model": masked_lm, "max_steps": 1, "device": "cpu"}
        return getattr(snugfit, command)(data, tmp_path / "run", **usual | options)

    result = job()
    damaged = shutil.copytree(masked_lm, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"not weights")
    clash = {"compile": True, "activation_checkpointing": True}
    with pytest.raises(UserError):
        job(overwrite=True, **{"model": damaged} if fault == "weights" else clash)
    assert job() == result  # its seconds too, so it was not trained again


def test_two_runs_cannot_write_one_folder(base, data, tmp_path):
    command = [sys.executable, "-m", "snugfit", "train", data, "--model", base, "--out", tmp_path]
    with RunFolder(tmp_path).locked():
        second = subprocess.run([*command, "--overwrite"], capture_output=True, text=True)
    assert second.returncode == 2
    assert "Another run is writing" in second.stderr


def test_an_unfinished_run_is_not_taken_for_a_model(stopped):
    with pytest.raises(UserError, match="has not finished"):
        snugfit.load(stopped)
