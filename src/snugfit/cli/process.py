"""The process around a command: its standard input, its exit code and its tuning."""

import atexit
import ctypes
import gc
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import typer

from snugfit.core.console import inert, log
from snugfit.core.errors import Interrupted, UserError
from snugfit.core.files import writing


@contextmanager
def with_stdin(paths: list[str]) -> Iterator[list[str]]:
    """Copy standard input and pipes to files, since data is read more than once."""
    with tempfile.TemporaryDirectory() as folder:
        files = list(paths)
        for index, path in enumerate(paths):
            if path == "-" or Path(path).is_fifo():
                files[index] = str(Path(folder, "stdin" if path == "-" else f"pipe-{index}"))
                with (
                    nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as pipe,
                    writing(Path(files[index])),
                    Path(files[index]).open("wb") as copy,
                ):
                    shutil.copyfileobj(pipe, copy)
        yield files


@contextmanager
def exit_codes() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"Error: {inert(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None
    except Interrupted as interrupt:
        raise typer.Exit(128 + interrupt.signal) from None
    except KeyboardInterrupt:
        log.info("Stopped, with nothing new saved.")
        raise typer.Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tune_process() -> None:
    """Settings for the whole process, which the Python API has no business changing."""
    # Importing torch and transformers makes a million lasting objects, and collecting among them
    # costs about a second at the start and again at the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc would hand each step's activations back to the system, and fault them in again.
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)
