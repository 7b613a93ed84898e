"""Choosing a device, running out of its memory, estimating its time, and finding the network."""

import os
import socket
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.distributed as dist
import transformers

import snugfit
from snugfit import UserError
from snugfit.engine import device as devices
from snugfit.engine import gpus, speed
from snugfit.engine.device import Device, choose_device
from snugfit.engine.micro_batches import in_micro_batches
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.speed import Speed
from snugfit.jobs.training.costs import Cost
from snugfit.launch import network, ray_cluster, torchrun
from snugfit.launch.launcher import Scaling
from snugfit.tasks.supervised.sequence import pack_for_first_token

OLD_DRIVER = "The NVIDIA driver on your system is too old"
without_cuda = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU-only torch")


def chosen(name):
    return str(choose_device(name, "auto", None, training=False).where)


@without_cuda
def test_a_listed_gpu_that_cannot_be_used_costs_one_line(cli, base, data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    gpus._warn_once.cache_clear()
    command = "train", data, "--model", base, "--max-steps=1", "--out", tmp_path
    refused = cli(*command, "--device=cuda")
    assert refused.exit_code == 2
    assert "cannot use cuda:0: Torch not compiled with CUDA" in refused.stderr
    run = cli(*command)
    assert run.exit_code == 0
    assert run.stderr.count("cuda:0") == run.stderr.count("Passing over cuda:0") == 1
    assert "(packed), on cpu" in run.stderr


def test_auto_takes_the_first_gpu_that_works_and_makes_it_current(pretend_gpus):
    current = pretend_gpus(OLD_DRIVER, "", "")
    assert [chosen("auto"), chosen("cuda:2")] == ["cuda:1", "cuda:2"] == list(map(str, current))
    with pytest.raises(UserError, match=f"cuda:0: {OLD_DRIVER}"):
        chosen("cuda")


def test_workers_take_only_gpus_that_work(pretend_gpus):
    pretend_gpus("", "")
    assert ray_cluster._resources_here(Scaling(2, 2)).gpus == 1
    pretend_gpus(OLD_DRIVER, OLD_DRIVER)
    assert ray_cluster._resources_here(Scaling(2, 2)).gpus == 0
    with pytest.raises(UserError, match=OLD_DRIVER):
        ray_cluster._resources_here(Scaling(2, 2, device="cuda"))


@without_cuda
@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell script, and no MPS")
@pytest.mark.parametrize(("cards", "lines"), [("GPU 0: Tesla T4", 1), ("No devices were found", 0)])
def test_a_card_with_a_cpu_only_torch_is_pointed_out_once(cards, lines, save, monkeypatch, said):
    tool = save(f"#!/bin/sh\necho {cards}\n", "nvidia-smi")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)
    monkeypatch.setattr(gpus, "missing_cuda", gpus.missing_cuda.__wrapped__)
    gpus._warn_once.cache_clear()
    assert (chosen("cpu"), said()) == ("cpu", "")
    assert chosen("auto") == chosen("auto") == "cpu"
    assert said().count("built without CUDA") == lines
    with pytest.raises(UserError, match="built without CUDA" if lines else "Pass one of those"):
        chosen("cuda")


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_running_out_of_memory_outside_a_step_is_explained(train, trained, base, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "__init__", out_of_memory)
        with pytest.raises(UserError, match=r"(?s)training needs .* GB.*--lora.*--shard-optimizer"):
            train()
    monkeypatch.setattr(speed, "_measure", out_of_memory)
    with pytest.raises(UserError, match="Out of memory"):
        snugfit.check(data, model=base)
    monkeypatch.setattr("snugfit.models.heads.classifier.Headed.to", out_of_memory)
    for command in (lambda: snugfit.load(trained), lambda: train(out="other")):
        with pytest.raises(UserError, match="the model needs at least"):
            command()


def test_cudnn_attention_is_off_only_while_a_batch_runs():
    device, is_on = Device(torch.device("cuda"), "bf16", 99), torch.backends.cuda.cudnn_sdp_enabled
    assert not in_micro_batches(tiny.examples([3]), device, lambda _: is_on())
    assert is_on()


def test_mps_gets_few_shapes_and_forgets_its_graphs_now_and_then(monkeypatch):
    device, emptied = Device(torch.device("mps"), "fp32", 8192), []
    monkeypatch.setattr(device, "_copy", lambda buffer: buffer)
    monkeypatch.setattr(devices, "empty_cache", emptied.append)
    monkeypatch.setattr(devices, "_MPS_BATCHES_CACHED", 4)
    batches = [device.put(pack_for_first_token(tiny.examples([n, 5, 2]))) for n in range(9, 18)]
    assert {batch.layout.keys.shapes for batch in batches} == {((3, 32),)}
    assert len({len(batch.bucketed.tokens) for batch in batches}) == 1
    assert len(emptied) == 2


def test_an_estimate_for_a_gpu_counts_the_hosts_time():
    def seconds(kind, rows, *rates):
        config = transformers.AutoConfig.for_model(kind, hidden_size=384, num_hidden_layers=6)
        return Cost.of(config, 12, Speed(2e14, 1e11, *rates)).training(1000, rows)

    unlimited, launched, replayed = (seconds("bert", 8, *r) for r in [(), (2e5, 2e5), (2e5, 8e5)])
    assert 2 * unlimited < replayed < launched / 2
    assert seconds("deberta-v2", 8, 2e5, 8e5) == launched  # which has no graphs
    assert seconds("bert", 50_000, 2e5, 8e5) == pytest.approx(seconds("bert", 50_000))


@pytest.mark.parametrize(
    ("own", "others", "interface"),
    [
        ("127.0.1.1", "192.0.2.1", "eth0"),
        ("192.0.2.1", "127.0.1.1", "eth0"),
        ("127.0.0.1",) * 2 + ("lo",),
    ],
)
def test_gloo_listens_where_the_master_is_reached(own, others, interface, monkeypatch):
    """No socket is opened: the addresses are only names here."""
    owned = {"lo": "127.0.0.1", "eth0": "192.0.2.7"}
    cards = {name: [SimpleNamespace(address=address)] for name, address in owned.items()}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: cards)
    monkeypatch.setattr(
        torchrun, "address_towards", lambda x: owned["lo" if "127" in x else "eth0"]
    )
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (own, 1))])
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "head", "MASTER_PORT": "1"})
    store = dist.HashStore()
    store.set("master/1", others)
    torchrun._choose_interface(store, 0, 2)
    assert os.environ[network.GLOO_INTERFACE] == interface


def test_loopback_is_reached_through_its_own_interface():
    assert network.interface_of(network.address_towards("127.0.0.1")).lower().startswith("lo")
