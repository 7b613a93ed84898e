"""Editors, mypy, help() and the reference all know every option."""

import pydoc
import runpy
from pathlib import Path

import pytest

import snugfit

ROOT = Path(__file__).parents[1]
PROGRAM = """
import pathlib, snugfit
result = snugfit.train("a.csv", pathlib.Path("run"), batch_size=8, workers=2, text=["a", "b"])
snugfit.fewshot(None, "run", labels="a,b", verbalizer={"a": ["x"]}, model=pathlib.Path("m"))
steps: int = result["steps"]
snugfit.train("a.csv", "run", batchsize=8)
snugfit.train("a.csv", "run", precision="fp8")
snugfit.load("run", beams="2")
result["step"]
"""


def test_the_generated_files_are_current():
    for path, make in runpy.run_path(str(ROOT / "docs/generate.py"))["FILES"].items():
        assert path.read_text("utf-8") == make(), "run: python docs/generate.py"


def test_help_shows_each_keyword_with_its_type_default_and_meaning():
    shown = pydoc.render_doc(snugfit.train)
    assert "seed (int | None = 0): Seeds initialization" in shown
    assert "mask_rate" not in shown
    assert "mask_rate (float | None = 0.15)" in pydoc.render_doc(snugfit.pretrain)


@pytest.mark.slow
def test_mypy_finds_a_users_mistakes_and_nothing_else(save, monkeypatch):
    monkeypatch.chdir(ROOT)  # for the settings and the cache
    report, *_ = pytest.importorskip("mypy.api").run([str(save(PROGRAM, "program.py"))])
    assert [line.split(":")[-3] for line in _errors(report)] == ["6", "7", "8", "9"], report


def _errors(report):
    return [line[: line.index("error:") + 6] for line in report.splitlines() if "error:" in line]
