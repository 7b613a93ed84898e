"""Runs the CLI and has it die: `python dying.py MOMENT NUMBER ARGUMENTS...`."""

import itertools
import os
import signal
import sys
from pathlib import Path

from snugfit.cli.main import main
from snugfit.engine import checkpoints
from snugfit.engine.learner import Learner
from snugfit.jobs.run_folder import RunFolder

moment, number = sys.argv.pop(1), int(sys.argv.pop(1))


def kill(*_):
    os._exit(9)  # like SIGKILL, it runs no handler and flushes nothing


def tear(_tensors, path):
    Path(path).write_bytes(Path(path).read_bytes()[:1000])
    kill()


owner, name, die = {
    "step": (Learner, "step", kill),
    "save": (checkpoints, "save_file", tear),
    "manifest": (RunFolder, "update", kill),
    "SIGINT": (Learner, "step", lambda *_: signal.raise_signal(signal.SIGINT)),
    "SIGTERM": (Learner, "step", lambda *_: signal.raise_signal(signal.SIGTERM)),
}[moment]
original, calls = getattr(owner, name), itertools.count(1)


def doomed(*args, **kwargs):
    result = original(*args, **kwargs)
    if next(calls) == number:
        die(*args)
    return result


setattr(owner, name, doomed)
main()
