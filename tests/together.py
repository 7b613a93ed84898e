"""Run by torchrun: `together.py JOBS.json` makes each call in turn, since starting is slow."""

import json
import signal
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import command_settings  # noqa: F401
import psutil
import torch
import torch.distributed as dist

import snugfit
from snugfit.core.errors import Interrupted
from snugfit.engine import communicator, reducer
from snugfit.engine.learner import Learner
from snugfit.jobs.finetune import spec
from snugfit.models.backbones import bert

reducer.BUCKET_VALUES = 500  # several, even for a tiny model
seen = []


def patched(owner, name, before):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *a, **k: (before(*a), original(*a, **k))[1])


def stop_last_worker():
    steps = iter(range(1, 1000))

    def count(*_):
        if next(steps) == 5 and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)

    return patched(Learner, "step", count)


def run_out_of_memory():
    """In one worker, at the end of a backward pass, by when most buckets have gone."""
    embed = bert._embed

    def fail(_gradient):
        raise torch.OutOfMemoryError

    def watched(embeddings, batch):
        hidden = embed(embeddings, batch)
        if hidden.requires_grad and dist.get_rank() == 1 and len(hidden) > 30:
            hidden.register_hook(fail)
            seen.append(len(hidden))
        return hidden

    return mock.patch.object(bert, "_embed", watched)


def watch_overlap():
    def note(self):
        seen.append([len(self._waits), len(self._buckets)])

    return patched(reducer.GradientReducer, "finish", note)


def watch_moments():
    return patched(Learner, "step", lambda x, *_: seen.append(len(x.optimizer._moments["mean"])))


def prepare_slowly():
    impatient = mock.patch.object(
        communicator.Communicator.form.__func__, "__defaults__", (timedelta(seconds=3),)
    )
    impatient.start()
    return patched(spec, "make_spec", lambda *_: (time.sleep(4), impatient.stop()))


path, outcomes = Path(sys.argv[1]), {"threads": []}
for name, (job, trial, data, out, options) in json.loads(path.read_text()).items():
    seen.clear()
    try:
        with globals()[trial]() if trial else nullcontext():
            outcomes[name] = partial(getattr(snugfit, job), data, out)(**options)
    except (Interrupted, snugfit.UserError) as error:
        outcomes[name] = {"error": repr(error)}
    outcomes[name] |= {"seen": list(seen)}
    outcomes["threads"].append(psutil.Process().num_threads())
    mock.patch.stopall()
path.with_suffix(f".{dist.get_rank()}").write_text(json.dumps(outcomes))
