"""The process around a command: its input, its output and its exit code."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import typer

from snugfit.core.console import escaped, log
from snugfit.core.errors import Interrupted, LostWorker, UserError
from snugfit.core.files import writing
from snugfit.core.places import is_remote, place_of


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
        print(f"Error: {escaped(str(error))}", file=sys.stderr)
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
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def silence_other_ranks() -> None:
    """Discard stdout on all but rank 0, since under torchrun every process gets the result."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def output_path(files: list[str], target: str) -> Path:
    """Resolve --out, and refuse it if it is one of the input files."""
    from snugfit.data.dataset.named import fetch
    from snugfit.data.files.finding import list_files

    out = place_of(target)
    if out.exists() and not is_remote(out):
        found = (Path(file.path) for path in files for file in list_files(fetch(path))[0])
        if any(path.exists() and path.samefile(out) for path in found):
            raise UserError(f"--out {out} is the input, and would lose its texts. Choose another.")
    return out
