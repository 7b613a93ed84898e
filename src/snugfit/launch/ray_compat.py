"""Monkeypatches of Ray's private names, where no setting does the same. Any name may move."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError

_TESTED = "2.61"


@contextmanager
def on_loopback() -> Iterator[None]:
    """Make a Ray that is started in here listen on loopback alone, and contact nothing.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
    asks the cloud providers' metadata addresses where it is.
    """
    with (
        _environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        _replaced("ray_constants:ENABLE_RAY_CLUSTER", False, required=True),
        _replaced("node:Node.start_api_server", _nothing, required=True),
    ):
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Keep a Ray that is started in here from slowing the workers, or dying before them."""
    with ExitStack() as stack:
        # No node is pre-empted here, and workers are to have the command's own priority.
        settings = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_worker_niceness": "0"}
        stack.enter_context(_environment(**settings))
        stack.enter_context(_replaced("node:Node.start_log_monitor", _nothing))  # which polls
        stack.enter_context(_replaced("node:Node.start_monitor", _nothing))  # the autoscaler
        if os.name == "posix":
            # In a group of their own, Ray's processes miss a signal to ours, so the workers can
            # save first. Its leader kills it when we close its input or die: Ray's agents would
            # stay for a minute.
            watch = ["sh", "-c", "read line; kill -s KILL 0"]
            leader = subprocess.Popen(watch, stdin=subprocess.PIPE, process_group=0)
            stack.enter_context(leader)
            joining = partial(subprocess.Popen, process_group=leader.pid)
            stack.enter_context(_replaced("services:ConsolePopen", joining))
        yield


def off_stdout() -> AbstractContextManager[None]:
    """Keep Ray from reporting lost workers on stdout, where our results go, even when quiet."""
    return _replaced("worker:print_to_stdstream", _nothing)


@contextmanager
def _replaced(name: str, value: Any, required: bool = False) -> Iterator[None]:
    """Replace `module:attribute` of `ray._private`. If it is gone, warn or else refuse to go on."""
    module, path = name.split(":")
    *owners, attribute = path.split(".")
    try:
        owner = resolve_name(f"ray._private.{module}:{'.'.join(owners)}")
        original = getattr(owner, attribute)
    except (ImportError, AttributeError):
        fault = f"This version of Ray has no {path}; snugfit is tested with Ray {_TESTED}."
        if required:
            raise UserError(
                f"{fault}\nSo it cannot keep Ray on loopback. Install that version, start a "
                "cluster yourself and pass --ray-address, or run under torchrun."
            ) from None
        log.warning(fault)
        owner = None
    with ExitStack() as stack:
        if owner is not None:
            stack.callback(setattr, owner, attribute, original)
            setattr(owner, attribute, value)
        yield


@contextmanager
def _environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


def _nothing(*_: Any, **__: Any) -> None:
    pass
