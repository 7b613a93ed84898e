"""The `snugfit` command. Each job is imported only when it runs, so that --help is quick."""

import atexit
import ctypes
import gc
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import snugfit
from snugfit.cli.flags import with_flags
from snugfit.core.console import inert, log
from snugfit.core.errors import Interrupted, UserError, counted
from snugfit.core.files import writing
from snugfit.jobs.options import EvaluateOptions, PredictOptions, TrainOptions
from snugfit.jobs.parsing import parse, with_config

app = typer.Typer(
    help="Fine-tune BERT-class models from your own files.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_DATA_HELP = "CSV, TSV or JSON lines: files, globs, a folder or URLs. - is standard input."
Data = Annotated[list[str], typer.Argument(help=_DATA_HELP, show_default=False)]
Model = Annotated[
    str, typer.Argument(help="A run's folder, or any fine-tuned classifier.", show_default=False)
]
Config = Annotated[
    Path | None, typer.Option(help="A TOML file of options. Flags win over it.", metavar="FILE")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(snugfit.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command(epilog="Example: snugfit train tickets.csv --out runs/tickets")
@with_flags(TrainOptions)
def train(
    data: Data,
    out: Annotated[str, typer.Option(help="Where the model goes.", metavar="FOLDER")],
    eval: Annotated[
        str | None, typer.Option(help="Validate on this file or glob.", metavar="FILE")
    ] = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fine-tune a classifier. The same command resumes a run that was stopped."""
    from snugfit.jobs.run_folder import trained_columns

    with _exit_codes(), _with_stdin(data) as files:
        result = snugfit.train(files, out, eval=eval, config=config, **options)
        _show(result, as_json)
        inputs = ' --input "a text"' * len(trained_columns(Path(out).expanduser()).text)
        log.info(f"The model is in {out}. Try: snugfit predict {shlex.quote(out)}{inputs}")


@app.command(epilog="Example: snugfit evaluate runs/tickets test.csv")
@with_flags(EvaluateOptions)
def evaluate(
    model: Model, data: Data, config: Config = None, as_json: Json = False, **options: Any
) -> None:
    """Score a classifier on labelled data."""
    with _exit_codes(), _with_stdin(data) as files:
        _show(snugfit.evaluate(model, files, config=config, **options), as_json)


@app.command(epilog='Example: snugfit predict runs/tickets --input "my card has not arrived"')
@with_flags(PredictOptions)
def predict(
    model: Model,
    data: Annotated[
        list[str] | None,
        typer.Argument(help=f"{_DATA_HELP} Or one text a line.", show_default=False),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            help="A text to label. Repeatable; a pair model takes them in twos.",
            metavar="TEXT",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write a .jsonl, .csv or .parquet file.", metavar="FILE")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    config: Config = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="With --out, print the number of rows as JSON.")
    ] = False,
    **options: Any,
) -> None:
    """Label texts: one JSON line for each row, in order."""
    from snugfit.data.tables import find_files
    from snugfit.data.writers import write_json_lines, write_rows
    from snugfit.jobs.predict import predict as job

    with _exit_codes(), _with_stdin(data or []) as files:
        if bool(data) == bool(inputs):
            raise UserError('Give either a file (- for standard input) or --input "a text".')
        if out is not None and out.exists():
            inputs_found = (Path(file.path) for path in files for file in find_files(path))
            if any(path.exists() and path.samefile(out) for path in inputs_found):
                raise UserError(
                    f"--out {out} is the input, and would lose its texts. Choose another."
                )
        settings = parse(PredictOptions, with_config(options, config))
        chunks = job(model, files or None, inputs or [], settings)
        if out is None:
            write_json_lines(sys.stdout, chunks)
            return
        rows = write_rows(out, chunks, overwrite)
        log.info(f"Wrote {counted(rows, 'prediction')} to {out}")
        if as_json:
            print(json.dumps({"rows": rows}))


def _show(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    for name, value in result["metrics"].items():
        print(f"{name:<10}{value:.4f}")


@contextmanager
def _with_stdin(paths: list[str]) -> Iterator[list[str]]:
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
def _exit_codes() -> Iterator[None]:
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


def main() -> None:
    _tune_process()
    app(prog_name="snugfit")


def _tune_process() -> None:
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
