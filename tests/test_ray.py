"""The Ray that a command starts for itself."""

import asyncio
import os
import signal
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import crews
import pytest
import tiny
import torch

from snugfit import UserError
from snugfit.core.errors import LostWorker
from snugfit.core.pool import cores
from snugfit.launch import ray_compat
from snugfit.launch.mailbox import Mailbox

ray = pytest.importorskip("ray")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes as Linux has them"),
]

WORKER = "ray::RayTrainWorker"


def saved_step(folder):
    steps = [path.name.removeprefix("step-") for path in folder.glob("checkpoints/step-*[0-9]")]
    return max(map(int, steps), default=0)


def test_a_run_outlives_a_dead_worker_sigterm_and_a_dead_driver(base, data, tmp_path):
    """With dropout on, and to the last bit."""
    options = {"model": base, "max_steps": 200, "checkpoint_every": 10, "device": "cpu"}
    command = ["-m", "snugfit", "train", data, *crews.flags(options), "--json", "--out"]
    with crews.torchrun(2, tmp_path / "log", *command, tmp_path / "unbroken") as unbroken:
        expected = unbroken.result()
    folder = tmp_path / "run"

    def context():
        whole = [sys.executable, *command, folder, "--workers=2"]
        return crews.Started(whole, tmp_path / "log", start_new_session=True)

    def gets_on(run):
        before = saved_step(folder)
        crews.wait_until(lambda: saved_step(folder) > before or run.process.poll() is not None)

    with context() as run:
        gets_on(run)
        run.family(WORKER)[0].kill()
        crews.wait_until(lambda: "Resuming" in run.said or run.process.poll() is not None)
        os.killpg(run.process.pid, signal.SIGTERM)  # as `timeout` does
        run.result(143)
        assert "Restarting them all (1 of 3)" in run.said
        assert f"Saved step {saved_step(folder)}." in run.said
        crews.wait_until(lambda: not run.family(), 10)
    with context() as run:
        gets_on(run)
        assert run.addresses() == {crews.HERE}
        assert not run.family("dashboard.py")
        run.process.kill()
        crews.wait_until(lambda: not run.family(), 20)
    with context() as run:
        result = run.result()
        crews.wait_until(lambda: not run.family(), 10)

    assert 0 < result["resumed_from_step"] < 200
    assert result == expected | {key: result[key] for key in ("resumed_from_step", "train_seconds")}
    tiny.assert_same_weights(folder, tmp_path / "unbroken")
    assert (folder / "metrics.jsonl").read_text() == (
        tmp_path / "unbroken/metrics.jsonl"
    ).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 100 * cores()}, r"but this machine has \d+ cores?\.\nAsk for fewer"),
        ({"workers": "4:2"}, "a range such as 2:8"),
        ({"workers": 0}, "a range such as 2:8"),
        ({"workers": 2, "device": "mps"}, "cannot be shared"),
        ({"ray_address": "ray://127.0.0.1:10001"}, "HOST:PORT"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_starts(train, options, message):
    with pytest.raises(UserError, match=message):
        train(**options)
    assert not ray.is_initialized()


def test_a_signal_reaches_a_later_leader_too():
    async def hear():
        mailbox = Mailbox()
        earlier = asyncio.create_task(mailbox.wait_for_signal())
        await mailbox.signal(15)
        return await earlier, await asyncio.wait_for(mailbox.wait_for_signal(), 5)

    assert asyncio.run(hear()) == (15, 15)


def test_restarts_are_bounded(train, said, monkeypatch):
    monkeypatch.setattr("snugfit.launch.ray_cluster.Cluster.start", lambda _: None)
    ray_train, fit = pytest.importorskip("snugfit.launch.ray_train"), Future()
    failures = dict.fromkeys((0, 1), LostWorker("No libuv"))
    fit.set_exception(ray.train.WorkerGroupError("Failed", failures))
    monkeypatch.setattr(ray_train.RayTrain, "_attempt", lambda *_: ray_train._ray_outcome(fit))
    with pytest.raises(UserError, match=r"lost after 2 restarts\. The cause: No libuv\.\n"):
        train(workers=2, max_restarts=2)
    assert said().count("Restarting") == 2


@pytest.mark.parametrize("system", ["nt", "posix"])
def test_only_windows_goes_without_libuv(system, monkeypatch):
    def refuse(*_, master_listen_fd, use_libuv):
        raise torch.distributed.DistStoreError(f"libuv: {use_libuv}")

    ray_worker = pytest.importorskip("snugfit.launch.ray_worker")
    context = SimpleNamespace(get_world_rank=lambda: 1, get_world_size=lambda: 2)
    monkeypatch.setattr(ray.train, "get_context", lambda: context)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("ray.train.collective.broadcast_from_rank_zero", lambda _: ("", 0))
    monkeypatch.setattr(torch.distributed, "TCPStore", refuse)
    monkeypatch.setattr(ray_worker, "os", SimpleNamespace(name=system, environ={}))
    with pytest.raises(LostWorker, match=f"libuv: {system != 'nt'}"):
        ray_worker._join()


def test_a_cluster_that_is_not_there_is_explained(train):
    with pytest.raises(UserError, match="Cannot join Ray at"):
        train(ray_address=f"{crews.HERE}:{crews.free_ports(1)[0]}")


def test_a_ray_that_cannot_be_kept_on_loopback_is_not_started(train, monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    monkeypatch.delattr(ray, "init")
    with pytest.raises(UserError, match=r"no Node.start_api_server; .* tested with Ray"):
        train(workers=2)


def test_private_names_are_put_back_and_a_missing_one_that_is_not_needed_warns(monkeypatch, said):
    from ray._private import node, ray_constants

    monkeypatch.delattr(node.Node, "start_log_monitor")
    before = dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server
    with ray_compat.on_loopback(), ray_compat.isolated():
        assert os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"
        assert node.Node.start_api_server is not before[2]
    assert (os.environ, ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server) == before
    assert "no Node.start_log_monitor" in said()
