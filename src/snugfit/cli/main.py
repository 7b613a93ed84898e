"""The `snugfit` command. Each job is imported only when it runs, so that --help is quick."""

import json
import shlex
import sys
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import snugfit
from snugfit.cli import labelling
from snugfit.cli.flags import Function, with_flags
from snugfit.cli.help import Command, Commands
from snugfit.cli.overview import format_check, format_export, show_metrics, suggest_predict
from snugfit.cli.process import exit_codes, silence_other_ranks, with_stdin
from snugfit.core.console import escaped, log
from snugfit.core.errors import UserError, counted
from snugfit.core.tuning import tune_process
from snugfit.jobs.options import (
    ConvertOptions,
    EvaluateOptions,
    ExportOptions,
    FewshotOptions,
    GlueOptions,
    PredictOptions,
    PrepareOptions,
    PretrainOptions,
    ReviewOptions,
    ServeOptions,
    ShardsOptions,
    SuggestOptions,
    TrainOptions,
)
from snugfit.jobs.out_file import output_path
from snugfit.jobs.parsing import RECIPES, parse, with_config

app = typer.Typer(
    help="Fine-tune and pre-train BERT- and T5-class models from your own files.",
    epilog="Example: snugfit train tickets.csv --out runs/tickets",
    cls=Commands,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_DATA_HELP = (
    "CSV, TSV, xlsx, JSON, Parquet, CoNLL, SQuAD and more: files, globs, a folder, URLs, or a name "
    "such as glue:cola. - is standard input."
)
_TEXT_HELP = "Text, JSON lines, CSV, Parquet or Wikipedia: files, globs, folders or URLs."
_CONFIG_HELP = f"A TOML file of options, or one of: {', '.join(RECIPES)}."
_INPUT_HELP = "A text. Repeatable; a pair, or a question and its context, is two."
_PREDICTIONS_HELP = "Write .jsonl, .csv or .parquet; .npy for vectors; or SQuAD's .json."

_argument = partial(typer.Argument, show_default=False)
_file = partial(typer.Option, metavar="FILE")
_folder = partial(typer.Option, metavar="FOLDER")
_switch = partial(typer.Option, metavar="")

Data = Annotated[list[str], _argument(help=_DATA_HELP)]
Model = Annotated[str, _argument(help="A run's folder, or any trained model.")]
Config = Annotated[Path | None, _file(help="A TOML file of options. Flags win over it.")]
Unlabeled = Annotated[str | None, _file(help="More texts, for --teacher to label.")]
Out = Annotated[str, _folder(help="Where the model goes.")]
Json = Annotated[bool, _switch("--json", help="Print the result as one JSON object.")]
Overwrite = Annotated[bool, _switch("--overwrite", help="Replace that file.")]


def _command(example: str) -> Callable[[Function], Function]:
    return app.command(cls=Command, epilog=f"Example: snugfit {example}")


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


@_command(example="train tickets.csv --out runs/tickets")
@with_flags(TrainOptions)
def train(
    data: Data,
    out: Out,
    eval: Annotated[str | None, _file(help="Validate on this file or glob.")] = None,
    unlabeled: Unlabeled = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fine-tune for classes, numbers, tags, answers, texts or search.

    The same command resumes a run that was stopped.
    """
    with exit_codes(), with_stdin(data) as files:
        result = snugfit.train(files, out, eval=eval, unlabeled=unlabeled, config=config, **options)
        show_metrics(result, as_json)
        suggest_predict(out, result["task"])


@_command(example='predict runs/tickets --input "my card has not arrived"')
@with_flags(PredictOptions)
def predict(
    model: Model,
    data: Annotated[list[str] | None, _argument(help=f"{_DATA_HELP} Or one text a line.")] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", help=_INPUT_HELP, metavar="TEXT")
    ] = None,
    target: Annotated[str | None, _file("--out", help=_PREDICTIONS_HELP)] = None,
    overwrite: Overwrite = False,
    config: Config = None,
    as_json: Annotated[
        bool, _switch("--json", help="With --out, print the number of rows as JSON.")
    ] = False,
    **options: Any,
) -> None:
    """Label, tag, answer, write, embed, search or fill each [MASK].

    It prints a JSON line for each row.
    """
    from snugfit.jobs.api.predict import is_squad_file
    from snugfit.jobs.api.predict import predict_chunks as job
    from snugfit.jobs.inference.writers import write_json_lines, write_rows, write_squad_files

    with exit_codes(), with_stdin(data or []) as files:
        if bool(data) == bool(inputs):
            raise UserError('Give either a file (- for standard input) or --input "a text".')
        out = None if target is None else output_path(files, target)
        settings = parse(PredictOptions, with_config(options, config))
        chunks = job(model, files or None, inputs or [], settings, out)
        if out is None:
            write_json_lines(sys.stdout, chunks)
            return
        rows = (write_squad_files if is_squad_file(out) else write_rows)(out, chunks, overwrite)
        log.info(f"Wrote {counted(rows, 'prediction')} to {out}")
        if as_json:
            print(json.dumps({"rows": rows}))


@_command(example="evaluate runs/tickets test.csv")
@with_flags(EvaluateOptions)
def evaluate(
    model: Model,
    data: Data,
    report: Annotated[
        str | None, typer.Option(help="Also write a page of findings.", metavar="FILE.html")
    ] = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Score a model, or compare two.

    A fine-tuned model takes labelled data, and a pre-trained one takes text.
    """
    with exit_codes(), with_stdin(data) as files:
        result = snugfit.evaluate(model, files, report=report, config=config, **options)
        show_metrics(result, as_json)


@_command(example="check tickets.csv")
@with_flags(TrainOptions)
def check(
    data: Data,
    eval: Annotated[str | None, _file(help="Also check this validation data.")] = None,
    unlabeled: Unlabeled = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show what train would make of the data, and what is wrong."""
    with exit_codes(), with_stdin(data) as files:
        result = snugfit.check(files, eval=eval, unlabeled=unlabeled, config=config, **options)
        print(json.dumps(result) if as_json else escaped(format_check(result)))


@_command(example="convert tickets.xlsx --out tickets.jsonl")
@with_flags(ConvertOptions)
def convert(
    data: Data,
    out: Annotated[str | None, _file(help="Write .jsonl, .csv or .parquet.")] = None,
    overwrite: Overwrite = False,
    config: Config = None,
    **options: Any,
) -> None:
    """Write the labelled rows as they were understood."""
    from snugfit.jobs.api.convert import convert as job
    from snugfit.jobs.inference.writers import write_json_lines, write_rows

    with exit_codes(), with_stdin(data) as files:
        chunks = job(files, parse(ConvertOptions, with_config(options, config)))
        if out is None:
            write_json_lines(sys.stdout, chunks)
        else:
            rows = write_rows(output_path(files, out), chunks, overwrite)
            log.info(f"Wrote {counted(rows, 'row')} to {out}")


@_command(example="review tickets.csv --out review.xlsx")
@with_flags(ReviewOptions)
def review(
    data: Data,
    out: Annotated[str | None, _file(help="Write the rows as .xlsx, .csv or .jsonl.")] = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Find likely wrong labels, to fix for train --corrections."""
    with exit_codes(), with_stdin(data) as files:
        result = snugfit.review(files, out=out, config=config, **options)
        shown = labelling.format_review(result, is_whole=bool(options["count"] and not out))
        print(json.dumps(result) if as_json else escaped(shown))
        settings = parse(ReviewOptions, with_config(options, config))
        labelling.advise_on_review(result, data, settings, out)


@_command(example="suggest runs/tickets pool.txt --exclude tickets.csv --out next.xlsx")
@with_flags(SuggestOptions)
def suggest(
    model: Model,
    pool: Annotated[list[str], _argument(help="Unlabelled rows, or one text a line.")],
    out: Annotated[
        str | None, _file(help="Write .xlsx, .csv or .jsonl; or .json, for Label Studio.")
    ] = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Pick the unlabelled rows that are most worth labelling next."""
    with exit_codes(), with_stdin(pool) as files:
        result = snugfit.suggest(model, files, out=out, config=config, **options)
        shown = labelling.format_suggestions(result, is_whole=out is None)
        print(json.dumps(result) if as_json else escaped(shown))
        labelling.advise_on_suggestions(result, out)


@_command(example="fewshot train.csv --unlabeled pool.txt --out runs/few")
@with_flags(FewshotOptions)
def fewshot(
    out: Out,
    data: Annotated[
        list[str] | None, _argument(help="A few labelled rows; or none, with --labels.")
    ] = None,
    unlabeled: Annotated[
        str | None, _file(help="The pool: texts like those, without labels.")
    ] = None,
    eval: Annotated[str | None, _file(help="Score the final model on this file.")] = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Make a classifier from a few rows of each class, or only names."""
    with exit_codes(), with_stdin(data or []) as files:
        given: dict[str, Any] = {"unlabeled": unlabeled, "eval": eval, "config": config}
        result = snugfit.fewshot(files or None, out, **given, **options)
        show_metrics(result, as_json)
        suggest_predict(out, result["task"])


@_command(example="export runs/tickets --int8 --eval test.csv --out deploy")
@with_flags(ExportOptions)
def export(
    model: Model,
    out: Annotated[str, _folder(help="Where the export goes.")],
    eval: Annotated[str | None, _file(help="Score the model and the export on this.")] = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write a model as ONNX, which runs without torch."""
    with exit_codes():
        result = snugfit.export(model, out, eval=eval, config=config, **options)
        print(json.dumps(result) if as_json else format_export(result))
        log.info(f"The export is in {out}. Try: snugfit predict {shlex.quote(out)} FILE")


@_command(example="serve runs/tickets --port 8000")
@with_flags(ServeOptions)
def serve(
    model: Model,
    config: Config = None,
    as_json: Annotated[bool, _switch("--json", help="Once ready, print the URL as JSON.")] = False,
    **options: Any,
) -> None:
    """Answer over HTTP.

    The routes are those of TEI, Hugging Face, OpenAI and Label Studio.
    """

    def show(url: str) -> None:
        print(json.dumps({"url": url}), flush=True)

    with exit_codes():
        snugfit.serve(model, config=config, on_ready=show if as_json else None, **options)


@_command(example="glue glue_data --tasks cola,rte --out runs/glue")
@with_flags(GlueOptions)
def glue(
    data: Annotated[str, _argument(help="The folder of GLUE's tasks, or glue to download.")],
    out: Annotated[str, _folder(help="Where the runs and results go.")],
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train and score GLUE's tasks, and write the submission zip."""
    from snugfit.jobs.api.glue import table

    with exit_codes():
        result = snugfit.glue(data, out, config=config, **options)
        print(json.dumps(result) if as_json else table(result).rstrip())
        log.info(f"The table and submission.zip are in {out}.")


@_command(example='prepare "parts/*.txt.gz" --vocab-size 32000 --out store')
@with_flags(PrepareOptions)
def prepare(
    data: Annotated[list[str], _argument(help=_TEXT_HELP)],
    out: Annotated[str, _folder(help="Where the token store goes.")],
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Tokenize raw text for pre-training.

    The same command resumes; other files are added.
    """
    with exit_codes():
        result = snugfit.prepare(data, out, config=config, **options)
        totals = f"{counted(result['documents'], 'document')}, {counted(result['tokens'], 'token')}"
        print(json.dumps(result) if as_json else totals)
        log.info(f"Next: snugfit pretrain {shlex.quote(out)} --arch bert --size mini --out FOLDER")


@_command(example="pretrain store --arch bert --size mini --out runs/mini")
@with_flags(PretrainOptions)
def pretrain(
    data: Annotated[list[str], _argument(help="A token store, raw text, or HDF5 or LDDL shards.")],
    out: Out,
    eval: Annotated[str | None, _file(help="Validate on this text or store.")] = None,
    config: Annotated[Path | None, _file(help=_CONFIG_HELP)] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Pre-train a new model, or continue one.

    The same command resumes a run that was stopped.
    """
    with exit_codes():
        result = snugfit.pretrain(data, out, eval=eval, config=config, **options)
        show_metrics(result, as_json)
        suggest_predict(out, result["task"])


@_command(example="shards store --out data")
@with_flags(ShardsOptions)
def shards(
    store: Annotated[str, _argument(help="What prepare made.")],
    out: Annotated[str, _folder(help="Where 128 and 512 go.")],
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write data/128 and data/512 for DeepSpeed's and NVIDIA's BERT."""
    with exit_codes():
        result = snugfit.shards(store, out, config=config, **options)
        print(json.dumps(result) if as_json else result["usage"])


def _narrowed(names: list[str]) -> typer.Typer:
    """Return the app with just the command that is named, since typer builds every one's flags."""
    narrow, known = copy(app), app.registered_commands
    named = [each for each in known if each.callback and each.callback.__name__ in names]
    narrow.registered_commands = named or known
    return narrow


def main() -> None:
    tune_process()
    silence_other_ranks()
    # Globs are ours to expand: the second file of a quoted --eval would become training data.
    _narrowed(sys.argv[1:2])(prog_name="snugfit", windows_expand_args=False)
