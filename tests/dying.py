"""Runs the CLI in another process, and has it die at a chosen moment."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from snugfit.cli.main import main
from snugfit.engine import checkpoints
from snugfit.engine.learner import Learner
from snugfit.jobs.run_folder import RunFolder

# A fork server imports torch and transformers once for all of them.
_PROCESSES = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
multiprocessing.set_forkserver_preload(
    ["snugfit.jobs.fine_tune", "transformers.models.bert.modeling_bert", "pytest"]
)


def run(moment, number, *arguments):
    """The exit code, and what it said."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        process = _PROCESSES.Process(target=_doomed, args=(moment, number, arguments, log))
        process.start()
        process.join()
        return process.exitcode, log.read_text()


def _kill(*_):
    os._exit(9)  # like SIGKILL, it runs no handler and flushes nothing


def _tear(_tensors, path):
    Path(path).write_bytes(Path(path).read_bytes()[:1000])
    _kill()


def _doomed(moment, number, arguments, log):
    owner, name, die = {
        "step": (Learner, "step", _kill),
        "save": (checkpoints, "save_file", _tear),
        "manifest": (RunFolder, "update", _kill),
        "SIGINT": (Learner, "step", lambda *_: signal.raise_signal(signal.SIGINT)),
        "SIGTERM": (Learner, "step", lambda *_: signal.raise_signal(signal.SIGTERM)),
    }[moment]
    original, calls = getattr(owner, name), itertools.count(1)

    def counted(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(calls) == number:
            die(*args)
        return result

    setattr(owner, name, counted)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    sys.argv[1:] = map(str, arguments)
    main()
