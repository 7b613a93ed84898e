"""Any number of workers ends as one does. These are real processes under torchrun, over gloo."""

import json
import os
import shutil
import signal
from pathlib import Path

import crews
import glue_files
import made_up
import numpy as np
import pytest
import search_data
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.engine.communicator import Communicator

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")]

# Adam would magnify the rounding in gradients that are truly zero, but for a larger epsilon.
STEADY = {"dropout": 0, "adam_epsilon": 1e-4, "device": "cpu", "precision": "fp32", "lr": 2e-3}
OBJECTIVES = "mlm", "mlm+nsp", "span"
SHARDED = "classify", "mlm+nsp", "span"
NAMES = {2: (*made_up.TASKS, *OBJECTIVES, "ipet", "auto"), 3: ("classify", "qa", *OBJECTIVES)}
NAMES[3] += ("embed", "embed student")
NAMES[2] += ("student",)


def smooth_t5(store, folder):
    """With GELU. The order of a sum can switch a ReLU on, and the weights then part by 1e-3."""
    shape = {"arch": "t5", "size": "tiny", "max_length": 24}
    snugfit.pretrain(store, folder, max_steps=1, batch_size=2, **shape, **STEADY)
    config = json.loads((folder / "config.json").read_text())
    smooth = {"dense_act_fn": "gelu", "feed_forward_proj": "gelu"}
    (folder / "config.json").write_text(json.dumps(config | smooth))
    return str(folder)


@pytest.fixture(scope="module")
def calls(base, trained, masked_lm, store, tmp_path_factory):
    """By name: the function, its data and its options. Each epoch's last batch has one row."""
    folder = tmp_path_factory.mktemp("inputs")
    made = {}
    for task in made_up.TASKS:
        model = made_up.save_writer(folder / "t5") if task == "seq2seq" else base
        options = {"model": str(model), "eval": made_up.rows(task, 101, seed=1), "task": task}
        options |= {"epochs": 2, "batch_size": 16, "micro_batch_tokens": 50}
        made[task] = "train", made_up.rows(task, 65), options | STEADY
    search = made["classify"][2] | {"task": "embed", "eval": search_data.rows("pairs", 24, seed=1)}
    made["embed"] = "train", search_data.rows("triplets", 33), search | {"epochs": 1}
    pool = {"unlabeled": tiny.rows(40, seed=2), "epochs": 1}
    made["student"] = "train", tiny.rows(11), made["classify"][2] | pool | {"teacher": str(trained)}
    cut = {"teacher": str(base), "model": None, "keep_layers": 1}
    made["embed student"] = "train", search_data.rows("triplets", 11), search | pool | cut
    made["classify"][2]["class_weights"] = "balanced"
    for objective in OBJECTIVES:
        options = {"arch": "bert", "size": "tiny"}
        if objective == "span":
            options = {"model": smooth_t5(store, folder / "smooth")}
        options |= {"objective": objective, "max_length": 24}
        options |= {"max_steps": 8, "batch_size": 11, "eval_every": 4}
        options |= {"optimizer": {"mlm": "muon", "mlm+nsp": "lamb", "span": "adamw"}[objective]}
        options |= {"budget": 600} if objective == "mlm" else {}  # timed, and then not cut short
        made[objective] = "pretrain", str(store), options | STEADY
    for part in ("train", "dev"):
        header, label, _, labels = glue_files.LAYOUTS["RTE"]
        glue_files.write(folder / "RTE" / f"{part}.tsv", header, 12, label, labels)
    made["glue"] = (
        "glue",
        str(folder / "RTE"),
        {"model": str(base), "seeds": 2, "epochs": 1} | STEADY,
    )
    few = {"model": str(masked_lm), "unlabeled": tiny.rows(31, seed=2), "max_steps": 3} | STEADY
    pet = {"pattern": ["{mask} of {text}", "{text} a {mask}"], "repetitions": 1, "generations": 2}
    pet |= {"verbalizer": {label: words[0] for label, words in tiny.TOPICS.items()}}
    pet |= {"preset": "paper", "student_steps": 3, "student_lr": 2e-3}
    made["ipet"] = "fewshot", tiny.rows(7), few | pet | {"method": "ipet", "adapt": 2}
    made["auto"] = "fewshot", tiny.rows(7), few
    return made


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def alone(calls, runs):
    def run(name, out=None, **changes):
        job, data, options = calls[name]
        return getattr(snugfit, job)(data, runs / (out or f"1-{name}"), **options | changes)

    return run


@pytest.fixture(scope="module")
def together(calls, runs):
    """By the number of workers, each rank's outcomes by name."""

    def launch(workers, more):
        jobs = {name: (name, None, {}) for name in NAMES[workers]} | more
        jobs |= {f"sharded {n}": (n, "watch_moments", {"shard_optimizer": True}) for n in SHARDED}
        written = {
            name: (
                calls[call][0],
                trial,
                calls[call][1],
                str(runs / f"{workers}-{name}"),
                calls[call][2] | changes,
            )
            for name, (call, trial, changes) in jobs.items()
        }
        path = runs / f"{workers}.json"
        path.write_text(json.dumps(written))
        with crews.torchrun(
            workers, runs / "log", Path(__file__).with_name("together.py"), path
        ) as run:
            run.result()
        return [json.loads(path.with_suffix(f".{rank}").read_text()) for rank in range(workers)]

    sharded = {"shard_optimizer": True}
    trials = {f"stopped {name}": (name, "stop_last_worker", sharded) for name in SHARDED}
    trials["memory"] = "classify", "run_out_of_memory", {"micro_batch_tokens": 1000}
    trials["overlap"] = "classify", "watch_overlap", {"max_steps": 2}
    trials["slow"] = "classify", "prepare_slowly", {"max_steps": 1}
    trials["refused"] = "classify", None, {"max_length": 9999}
    outcomes = {2: launch(2, trials)}
    for name in SHARDED:
        for workers in (1, 3):
            shutil.copytree(runs / f"2-stopped {name}", runs / f"{workers}-resumed {name}")
    resumed = {f"resumed {n}": (n, None, {"shard_optimizer": n != "span"}) for n in SHARDED}
    return outcomes | {3: launch(3, resumed | {"glue": ("glue", None, {})})}


def assert_same_run(result, folder, expected, reference):
    torch.testing.assert_close(tiny.weights(folder), tiny.weights(reference), rtol=0, atol=2e-5)
    for key in ("steps", "rows", "eval_rows", "train_tokens"):
        assert result[key] == expected[key]
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
    logs = [(each / "metrics.jsonl").read_text().splitlines() for each in (folder, reference)]
    for lines in zip(*logs, strict=True):
        ours, theirs = (line.get("validation", line) for line in map(json.loads, lines))
        assert ours.pop("stage", None) == theirs.pop("stage", None)
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(("workers", "name"), [(n, name) for n in NAMES for name in NAMES[n]])
def test_weights_scores_and_log_do_not_depend_on_the_workers(name, workers, alone, together, runs):
    first, *others = (outcomes[name] for outcomes in together[workers])
    assert first["workers"] == workers
    assert all(other == first for other in others)
    assert first["eval_rows"] == 101 or name not in made_up.TASKS
    assert_same_run(first, runs / f"{workers}-{name}", alone(name), runs / f"1-{name}")


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_optimizer_holds_less_and_changes_no_bit(name, workers, together, runs):
    tiny.assert_same_weights(runs / f"{workers}-sharded {name}", runs / f"{workers}-{name}")
    held = [outcomes[f"sharded {name}"]["seen"][0] for outcomes in together[workers]]
    assert max(held) < 1.3 * sum(held) / workers


@pytest.mark.parametrize("name", SHARDED)
def test_two_workers_stop_together_and_resume_as_one_and_as_three(name, alone, together, runs):
    assert [each[f"stopped {name}"]["error"] for each in together[2]] == ["Interrupted(15)"] * 2
    results = {1: alone(name, f"1-resumed {name}"), 3: together[3][0][f"resumed {name}"]}
    for workers, result in results.items():
        assert (result["resumed_from_step"], result["workers"]) == (5, workers)
        assert_same_run(result, runs / f"{workers}-resumed {name}", alone(name), runs / f"1-{name}")


def test_glue_runs_each_seed_on_the_same_workers(alone, together, runs):
    assert together[3][2]["glue"]["score"] == pytest.approx(alone("glue")["score"])
    manifest = json.loads((runs / "3-glue/RTE/seed-1/snugfit.json").read_text())
    assert manifest["result"]["workers"] == 3


def test_one_worker_out_of_memory_in_the_middle_of_the_exchange(alone, together, runs):
    assert together[2][1]["memory"]["seen"]
    expected = alone("classify", "1-memory", micro_batch_tokens=1000)  # for the same warm start
    assert_same_run(together[2][0]["memory"], runs / "2-memory", expected, runs / "1-memory")


def test_gradients_are_on_their_way_before_the_backward_pass_ends(together):
    for sent, buckets in together[2][0]["overlap"]["seen"]:
        assert sent == buckets > 5


def test_preparing_may_take_longer_than_workers_wait_for_each_other(together):
    assert together[2][1]["slow"]["steps"] == 1


def test_every_worker_hears_of_a_refusal(together):
    assert all("--max-length 9999" in each["refused"]["error"] for each in together[2])


def test_a_finished_job_leaves_no_thread_that_could_abort_the_exit(together):
    for outcomes in together[3]:
        first, *_, last = outcomes["threads"]
        assert last - first < len(outcomes["threads"]) / 2  # its groups had six


def test_torchrun_restarts_a_killed_worker_and_prints_one_result(base, data, tmp_path):
    options = STEADY | {"model": base, "max_steps": 150, "checkpoint_every": 10, "lr": 1e-4}
    command = "-m", "snugfit", "train", data, "--out", tmp_path / "run", "--json"
    with crews.torchrun(2, tmp_path / "log", *command, *crews.flags(options), restarts=1) as run:
        crews.wait_until((tmp_path / "run/checkpoints/step-20").exists)
        assert run.addresses() == {crews.HERE}
        worker = next(p for p in run.family() if p.info["environ"].get("RANK") == "1")
        worker.send_signal(signal.SIGKILL)
        result = run.result()
    assert result["resumed_from_step"] >= 20
    expected = snugfit.train(data, tmp_path / "unbroken", **options)
    assert_same_run(result, tmp_path / "run", expected, tmp_path / "unbroken")


@pytest.mark.parametrize("setting", ["TORCHELASTIC_MAX_RESTARTS", "GROUP_WORLD_SIZE"])
def test_a_command_that_may_be_started_again_cannot_overwrite(train, monkeypatch, setting):
    monkeypatch.setenv(setting, "2")
    with pytest.raises(snugfit.UserError, match="own checkpoints"):
        train(overwrite=True)


@given(st.lists(st.integers(1, 500), max_size=80), st.integers(1, 9))
def test_shares_hold_each_row_once_and_differ_by_less_than_a_row(lengths, workers):
    lengths = np.array(lengths, np.int64)
    shares = [Communicator(rank, workers).local_indices(lengths) for rank in range(workers)]
    assert sorted(np.concatenate(shares)) == list(range(len(lengths)))
    assert np.ptp([lengths[share].sum() for share in shares]) <= lengths.max(initial=0)
