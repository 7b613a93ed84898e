"""GLUE, on made-up files in each task's original layout."""

import json
import shutil
import zipfile

import pytest
from glue_files import LAYOUTS, write_all

import snugfit
from snugfit import UserError

METRICS = {"CoLA": "matthews", "MRPC": "f1", "QQP": "f1", "STS-B": "spearman"}


@pytest.fixture(scope="module")
def glue(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("glue"))


@pytest.mark.parametrize("task", LAYOUTS)
def test_each_folder_trains_with_its_own_metric(train, glue, tmp_path, task, said):
    result = train(glue / task)
    assert (result["rows"], result["eval_rows"]) == (12, 10 if task == "MNLI" else 6)
    assert f"validation {METRICS.get(task, 'accuracy')} " in said()
    scored = snugfit.evaluate(tmp_path / "run", glue / task)["metrics"]
    assert scored == pytest.approx(result["metrics"], abs=1e-5)
    assert train(glue / task / "train.tsv", out="file", eval_share=0)["rows"] == 12
    if task == "MNLI":
        for half in ("matched", "mismatched"):
            alone = snugfit.evaluate(tmp_path / "run", glue / f"MNLI/dev_{half}.tsv")
            assert alone["metrics"]["accuracy"] == scored[f"accuracy_{half}"]


def test_the_table_and_the_submission(cli, glue, base, tmp_path):
    command = "glue", glue, "--out", tmp_path, "--model", base, "--epochs=1", "--lr=5e-3"
    first = cli(*command, "--tasks=rte,sts-b", "--seeds=2")
    assert first.exit_code == 0, first.output
    assert first.stdout == (tmp_path / "results.md").read_text()
    assert 'this lacks "CoLA.tsv"' in first.stderr

    others = ",".join(set(LAYOUTS) - {"STS-B"})
    result = json.loads(cli(*command, "--seeds=2", "--tasks", others, "--json").stdout)
    assert (list(result["tasks"]), result["missing"]) == (list(LAYOUTS), [])
    assert list(result["tasks"]["MNLI"]["mean"]) == ["accuracy_matched", "accuracy_mismatched"]
    scores = result["tasks"]["STS-B"]
    one, other = (seed["pearson"] for seed in scores["seeds"])
    assert one != other
    assert scores["mean"]["pearson"] == pytest.approx((one + other) / 2)
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        assert len(archive.namelist()) == 11
        for name in archive.namelist():
            header, *rows = (x.split("\t") for x in archive.read(name).decode().splitlines())
            assert (header, [row[0] for row in rows]) == (["index", "prediction"], list("01234"))
            labels = LAYOUTS.get(name.removesuffix(".tsv"), LAYOUTS["MNLI"])[3]
            assert all(0 <= float(x) <= 5 if "STS" in name else x in labels for _, x in rows)


def test_mistakes_are_found_before_any_training(glue, base, tmp_path):
    shutil.copytree(glue / "RTE", tmp_path / "RTE")
    for data, options, message in (
        (tmp_path, {"tasks": "cola"}, "has no CoLA/train.tsv"),
        (tmp_path / "none", {}, "Name the folder"),
        (glue, {"tasks": "mprc"}, 'Did you mean "mrpc"'),
        (glue, {"eval_share": 0.1}, "no option eval_share"),
        (glue, {}, "not from snugfit glue"),
    ):
        with pytest.raises(UserError, match=message):
            snugfit.glue(data, tmp_path, model=base, **options)


@pytest.mark.real
def test_the_real_folders_run(shared, base, tmp_path):
    names = ["cola", "mrpc", "stsb", "qqp", "mnli", "wnli"]
    options = {"model": base, "max_steps": 1, "seeds": 1, "max_length": 16}
    result = snugfit.glue(shared / "glue", tmp_path, tasks=names, **options)
    assert len(result["tasks"]) == len(names)
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        rows = {name: archive.read(name).count(b"\n") - 1 for name in archive.namelist()}
    expected = {"CoLA": 1063, "MRPC": 1725, "STS-B": 1379, "MNLI-m": 5, "MNLI-mm": 5, "WNLI": 146}
    assert rows == {f"{name}.tsv": count for name, count in expected.items()}
