"""Runs the CLI in another process, and has it die at a chosen moment."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from snugfit.cli.main import main
from snugfit.engine import checkpoints
from snugfit.engine.learner import Learner
from snugfit.jobs.run_folder import RunFolder

# A fork server imports torch and transformers once for all of them.
_PROCESSES = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
_IMPORTS = "snugfit.jobs.finetune.worker", "transformers.models.bert.modeling_bert", "pytest"
multiprocessing.set_forkserver_preload(["command_settings", *_IMPORTS])
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}  # audit events


def run(moment, number, *arguments):
    """Die after the so-manieth call of one kind. Gives the exit code, and what it said."""
    return _in_a_process(partial(_doom, moment, number), arguments)


def run_for(moments, cache, *arguments):
    """Die after so many moments, or never. Also gives the number that passed.

    There is a moment before each step, and before each call that creates, syncs, moves or removes
    something in the cache's parent folder. Most of the time on a clock would go on imports.
    """
    passed = _PROCESSES.Value("i", 0, lock=False)
    return *_in_a_process(partial(_count, moments, passed, cache), arguments), passed.value


def _in_a_process(prepare, arguments):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        process = _PROCESSES.Process(target=_command, args=(prepare, arguments, log))
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # for the server
            process.start()
        process.join()
        return process.exitcode, log.read_text()


def _command(prepare, arguments, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    sys.argv[1:] = map(str, arguments)
    prepare()
    main()


def _kill(*_):
    os._exit(9)  # like SIGKILL, it runs no handler and flushes nothing


def _tear(_tensors, path):
    Path(path).write_bytes(Path(path).read_bytes()[:1000])
    _kill()


def _doom(moment, number):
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


def _count(last, passed, cache):
    os.environ["SNUGFIT_CACHE"] = str(cache)
    ours, step = str(cache.parent), Learner.step

    def tick():
        passed.value += 1
        if passed.value == last:
            _kill()

    def audit(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        in_a_tree = event == "os.remove" and details[1] != -1  # named from an open folder
        if in_a_tree or ((writes or event in _CHANGES) and str(details[0]).startswith(ours)):
            tick()

    sys.addaudithook(audit)
    sync = os.fsync
    os.fsync = lambda file: (tick(), sync(file))[1]
    Learner.step = lambda *arguments: (tick(), step(*arguments))[1]
