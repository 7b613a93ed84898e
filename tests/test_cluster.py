"""A Ray cluster of two nodes, with one CPU and with two. Neither sees the `private` folder."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import crews
import pytest
import texts
import tiny
from test_workers import STEADY, assert_same_run

import snugfit
from snugfit import UserError
from snugfit.core.places import place_of
from snugfit.launch.launcher import Scaling
from snugfit.launch.ray_cluster import Cluster
from snugfit.launch.ray_compat import on_loopback

ray = pytest.importorskip("ray")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes as Linux has them"),
]

WORKER = "ray::RayTrainWorker"


@pytest.fixture(scope="module")
def private():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, private):
    folder, address = tmp_path_factory.mktemp("nodes"), f"{crews.HERE}:{crews.free_ports(1)[0]}"
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        env = stack.enter_context(crews.s3_server(folder / "s3")) if crews.WEED else {}
        env |= {"RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "ab" * 32}
        for name, value in (env | {"SNUGFIT_CACHE": str(private / "cache")}).items():
            patch.setenv(name, value)
        env |= {"SNUGFIT_SHARD_CACHE_GB": "2e-5", "RAY_health_check_period_ms": "400"}
        env |= {"RAY_worker_niceness": "0"}  # or the workers would starve beside other tests
        stack.enter_context(on_loopback())
        head = crews.ray_node(folder / "head", address, 1, env, head=True, hidden=private)
        nodes = [stack.enter_context(head)]
        other = crews.ray_node(folder / "other", address, 2, env, hidden=private)
        nodes.append(stack.enter_context(other))
        yield address, folder, nodes


@pytest.mark.skipif(not crews.WEED, reason="needs SeaweedFS, as .ci/run installs it")
def test_nodes_that_share_only_s3_prepare_and_pretrain(
    cluster, private, wordpiece, tmp_path, monkeypatch
):
    address, folder, nodes = cluster
    monkeypatch.setattr("snugfit.data.raw.blocks.BLOCK_BYTES", 4000)
    monkeypatch.setattr("snugfit.data.raw.blocks._HEAD_BYTES", 2000)
    monkeypatch.setattr("snugfit.data.corpus.gatherer.SHARD_TOKENS", 1500)
    texts.write_lines(private / "prose.txt", 200)
    preparing = {"data": private / "prose.txt", "tokenizer": wordpiece}
    prepared = snugfit.prepare(out="s3://runs/store", ray_address=address, **preparing)
    assert prepared == snugfit.prepare(out=tmp_path / "store", **preparing)
    for shard in (shards := list(tmp_path.glob("store/shards/*"))):
        assert place_of(f"s3://runs/store/shards/{shard.name}").read_bytes() == shard.read_bytes()

    options = {"arch": "bert", "size": "tiny", "max_length": 24, "max_steps": 8, **STEADY}
    options |= {"batch_size": 11, "checkpoint_every": 3}
    expected = snugfit.pretrain(tmp_path / "store", tmp_path / "alone", **options)
    result = snugfit.pretrain("s3://runs/store", "s3://runs/bert", ray_address=address, **options)
    assert result["workers"] == 3
    run = place_of("s3://runs/bert")
    run.fs.get(run.path, str(tmp_path / "copy"), recursive=True)
    assert_same_run(result, tmp_path / "copy", expected, tmp_path / "alone")
    for node in ("head", "other"):
        cached = [path.stat().st_size for path in folder.glob(f"{node}/cache/shards/*.arrow")]
        assert 0 < sum(cached) <= 20_000 < sum(shard.stat().st_size for shard in shards)
    assert all(node.addresses() == {crews.HERE} for node in nodes)


def test_predictions_are_those_of_one_process(cluster, trained, cli, tmp_path):
    rows = tiny.write_csv(tmp_path / "rows.csv", tiny.rows(3101))
    alone, spread = (cli("predict", trained, rows, *x) for x in ([], ["--ray-address", cluster[0]]))
    assert spread.stdout == alone.stdout
    assert len(alone.stdout.splitlines()) == 3101


def test_a_device_is_timed_on_a_node_and_its_refusal_comes_back(cluster):
    from snugfit.launch.ray_train import RayTrain

    def refuse():
        raise UserError("no such device")

    with ExitStack() as stack:
        launcher = RayTrain(Cluster(Scaling(2, 2, "cpu", cluster[0]), stack))
        assert launcher.run_on_one(os.getpid) != os.getpid()
        with pytest.raises(UserError, match=r"^no such device$"):
            launcher.run_on_one(refuse)


def test_too_many_workers_and_unseen_paths_are_explained_at_once(cluster, private, data):
    with pytest.raises(UserError, match="asks for 4, but the cluster has 3 CPUs on 2 nodes"):
        snugfit.train(data, private / "run", workers=4, ray_address=cluster[0])
    out = private / "run" if crews.can_hide() else "memory://run"
    with pytest.raises(UserError, match=f"cannot see {out}"):
        snugfit.train(data, out, ray_address=cluster[0])


def test_a_run_waits_for_room_and_ends_with_one_workers_error(cluster, said, monkeypatch):
    from snugfit.launch.ray_train import RayTrain

    def work(_order, worker):
        if worker.comm.rank == 1:
            raise ZeroDivisionError("a bug")
        worker.comm.barrier()

    def busy(stack):
        """Until the first attempt has given up."""
        joined = Cluster(Scaling(2, 2, "cpu", cluster[0]), stack)
        other_job = ray.util.placement_group([{"CPU": 2}])
        assert other_job.wait(30)
        monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "1")
        joined.measure_again = lambda: (
            monkeypatch.undo(),
            ray.util.remove_placement_group(other_job),
        )
        return joined

    with ExitStack() as stack, pytest.raises(RuntimeError, match=r"(?s)Worker 1 .* a bug"):
        RayTrain(busy(stack)).run(work, {}, print)
    assert "not yet found room" in said()
    assert "Restarting" not in said()


def test_an_elastic_run_goes_on_without_a_lost_node(cluster, private, data, tmp_path, monkeypatch):
    """Last, since it takes that node down. The model and the rows are only on this machine."""
    address, _, nodes = cluster
    options = {"model": tiny.save_pretrained(private / "base"), "max_steps": 60, **STEADY}
    options |= {"lr": 1e-4, "checkpoint_every": 5, "eval": tiny.rows(101, seed=1)}
    expected = snugfit.train(data, tmp_path / "alone", **options)
    sizes = []
    # A restart may first ask for the lost node, until Ray has noticed.
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "8")

    def lose_node(line):
        sizes.append(sum(len(node.family(WORKER)) for node in nodes))
        if line["step"] >= 10:
            nodes[1].__exit__()

    elastic = {"workers": "1:8", "ray_address": address, "on_log": lose_node}
    result = snugfit.train(data, tmp_path / "run", **options, **elastic)
    assert (sizes[0], result["workers"]) == (3, 1)
    assert_same_run(result, tmp_path / "run", expected, tmp_path / "alone")
    assert not (tmp_path / "run/.workers").exists()
