"""Writes the reference and the package's type stub, both from the one definition of each option."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path
from typing import Any

import typer

import snugfit
from snugfit.cli.main import app
from snugfit.jobs.keywords import accepted_type, options_of

ROOT = Path(__file__).parents[1]
FUNCTIONS = {name: getattr(snugfit, name) for name in snugfit.__all__ if name.islower()}
_STUB_IMPORTS = """
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from snugfit.data.files.finding import Data
from snugfit.jobs.parsing import PathLike
from snugfit.launch.launcher import OnLog
"""


def definition(function: Any) -> Any:
    """A function's syntax tree, with each option as a keyword in place of `**options`."""
    node: Any = ast.parse(inspect.getsource(function)).body[0]
    node.decorator_list, node.args.kwarg = [], None
    for option in options_of(function.options) if hasattr(function, "options") else ():
        node.args.kwonlyargs.append(ast.arg(option.name, ast.Name(accepted_type(option))))
        node.args.kw_defaults.append(ast.Constant(option.default))
    text = (inspect.getdoc(function) or "").replace("\n", "\n    ")
    node.body = [ast.Expr(ast.Constant(text + "\n    "))]
    return node


def stub() -> str:
    classes = [getattr(snugfit, name) for name in snugfit.__all__ if name not in FUNCTIONS]
    lines = ["# Written by docs/generate.py.", _STUB_IMPORTS]
    lines += [f"from {each.__module__} import {each.__name__}" for each in classes]
    lines += [f"__all__ = {snugfit.__all__}", "__version__: str"]
    text = "\n".join(lines + [ast.unparse(definition(each)) for each in FUNCTIONS.values()])
    for command in (["check", "--select=I", "--fix", "--quiet"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename=src/snugfit/__init__.pyi"]
        text = subprocess.check_output(ruff, input=text, text=True, cwd=ROOT)
    return text


def reference() -> str:
    lines = [
        "# Reference\n",
        "Written by `docs/generate.py`. A flag such as `--batch-size` is also the keyword "
        "`batch_size` and the config key `batch-size`. One without a default follows from the "
        "model and the data.\n",
    ]
    for name, command in typer.main.get_command(app).commands.items():  # type: ignore[attr-defined]
        arguments = [x.name.upper() for x in command.params if x.param_type_name == "argument"]
        lines += [f"## snugfit {name}\n", f"`snugfit {name} {' '.join(arguments)}`\n"]
        lines += [f"{inspect.cleandoc(command.help)}\n", "| Flag | Meaning |\n|---|---|"]
        for each in command.params:
            is_flag = each.param_type_name != "argument"
            names = ", ".join(each.opts + each.secondary_opts) if is_flag else each.name.upper()
            lines.append(f"| `{names}` | {(each.help or '').replace('|', '&#124;')} |")
        lines.append("")
    lines.append("## Python\n")
    for name, function in FUNCTIONS.items():
        node: Any = ast.parse(inspect.getsource(function)).body[0]
        lines.append(f"### snugfit.{name}\n")
        lines.append(f"`{name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}`\n")
        lines.append(f"```text\n{ast.get_docstring(node)}\n```\n")
    lines.append("### Results\n\n| Type | Keys |\n|---|---|")
    for name in (name for name in snugfit.__all__ if name.endswith("Result")):
        keys = ", ".join(f"`{key}`" for key in getattr(snugfit, name).__annotations__)
        lines.append(f"| `{name}` | {keys} |")
    return "\n".join(lines) + "\n"


FILES = {ROOT / "src/snugfit/__init__.pyi": stub, ROOT / "docs/reference.md": reference}

if __name__ == "__main__":
    for path, make in FILES.items():
        path.write_text(make(), encoding="utf-8")
