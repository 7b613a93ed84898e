"""The process around a command: its input, its output and its exit code."""

import errno
import io
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path

import typer

from snugfit.core.console import escaped, log
from snugfit.core.errors import Interrupted, LostWorker, UserError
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
        sys.stdout.flush()
    except UserError as error:
        print(f"Error: {escaped(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None
    except ModuleNotFoundError as error:
        if find_spec("torch"):
            raise
        print(
            f"Error: This needs {error.name}, but the slim install only runs exports. Give it one "
            "from `snugfit export`, or install the whole of snugfit.",
            file=sys.stderr,
        )
        raise typer.Exit(2) from None
    except LostWorker as error:  # whose own message says why
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except Interrupted as interrupt:
        raise typer.Exit(128 + interrupt.signal) from None
    except KeyboardInterrupt:
        log.info("Stopped. What was saved before is kept.")
        raise typer.Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        _discard_stdout()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _discard_stdout()  # or Python would try to flush it again as it exits
        print(
            f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}. It is not "
            "whole.\nFree some space and run the same command again.",
            file=sys.stderr,
        )
        raise typer.Exit(2) from None


def _discard_stdout() -> None:
    with suppress(io.UnsupportedOperation):  # as where a caller has replaced it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def silence_other_ranks() -> None:
    """Discard stdout on all but rank 0, since under torchrun every process gets the result."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        _discard_stdout()
