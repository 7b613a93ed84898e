"""The peer for two workers: `trainer.py`, with the same flags, inside Ray Train's TorchTrainer."""

import argparse
import json
import os
import socket
import sys
import tempfile
from functools import partial
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend

from snugfit.launch.ray_compat import on_loopback
from snugfit.launch.ray_train import LeanTrainer

WORKERS = 2


def work(args: argparse.Namespace, out: str) -> dict[str, float]:
    from ray.train.huggingface.transformers import prepare_trainer
    from trainer import build

    counting = {"include_num_input_tokens_seen": "non_padding", "ddp_find_unused_parameters": False}
    trainer = prepare_trainer(build(args, out, **counting))
    run = trainer.train()
    trainer.save_model()
    return {
        "steps": run.global_step,
        "workers": trainer.args.world_size,
        "train_tokens": int(trainer.state.num_input_tokens_seen),
        "train_seconds": run.metrics["train_runtime"],
    }


def listen_on_loopback() -> None:
    """torch's store would take every interface."""
    meeting = sys.modules["torch.distributed.rendezvous"]
    store = meeting.TCPStore

    def bound(host_name: str, port: int, is_master: bool, **settings: Any) -> Any:
        if is_master:
            settings["master_listen_fd"] = socket.create_server((host_name, port)).detach()
        return store(host_name, port, is_master=is_master, **settings)

    meeting.TCPStore = bound
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]


class Backend(_TorchBackend):
    def on_start(self, workers: Any, config: TorchConfig) -> None:
        workers.execute(listen_on_loopback)
        super().on_start(workers, config)


class Config(TorchConfig):
    backend_cls = Backend


class Trainer(LeanTrainer, TorchTrainer):
    """Spared the wait for a dashboard, as snugfit is."""


def main() -> None:
    from trainer import parse

    args = parse()
    with on_loopback(), tempfile.TemporaryDirectory() as out:
        room = {"num_cpus": WORKERS, "object_store_memory": 1 << 29}
        ray.init("local", include_dashboard=False, log_to_driver=False, **room)
        result = Trainer(
            partial(work, args, out),
            torch_config=Config(),
            scaling_config=ScalingConfig(num_workers=WORKERS),
            run_config=RunConfig(storage_path=out),
        ).fit()
        ray.shutdown()
    print(json.dumps(result.return_value))


if __name__ == "__main__":
    main()
