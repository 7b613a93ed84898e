import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import made_up
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit import UserError
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.onnx.padded import Padded
from snugfit.models.onnx.runner import Graph

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    return out, snugfit.export(trained, out)


def close(predictions):
    return json.loads(json.dumps(predictions), parse_float=lambda x: pytest.approx(float(x), 1e-3))


@pytest.mark.parametrize("name", made_up.TASKS[:-1])
def test_an_export_predicts_and_scores_as_its_model_does(name, train, tmp_path):
    rows, other = made_up.rows(name, 120), made_up.rows(name, 30, seed=1)
    train(rows, eval=rows, max_length=10)  # so that texts are cut, or go through windows
    result = snugfit.export(tmp_path / "run", tmp_path / "onnx", eval=other)
    assert result["task"] == name
    assert result["difference"] < 1e-5 * result["largest_logit"]
    assert result["metrics"] == pytest.approx(result["source_metrics"], rel=1e-4)
    model, export = (snugfit.load(tmp_path / folder) for folder in ("run", "onnx"))
    assert export.labels == model.labels
    assert export.predict(made_up.inputs(other)) == close(model.predict(made_up.inputs(other)))


@pytest.mark.parametrize("family", tiny.PACKED)
def test_the_padded_form_equals_the_stock_model(family):
    model = tiny.classifier(family)
    examples = tiny.examples([9, 4, 1], segments=family in tiny.WITH_SEGMENTS)
    rows = [tiny.as_lists(examples[k]) for k in ("tokens", "segments") if k in examples.columns]
    ids, *types = (torch.tensor([row + [0] * (9 - len(row)) for row in each]) for each in rows)
    (ours,) = Padded(wrap_classifier(model))(ids, (ids > 0).long(), *types)
    torch.testing.assert_close(ours, tiny.stock_logits(model, examples), **tiny.tolerance(model))


@pytest.mark.parametrize("family", ["mpnet", "modernbert", "deberta-v3"])
def test_other_architectures_export(family, train, tmp_path):
    train(model=tiny.save_pretrained(tmp_path / "base", family), epochs=0)
    assert snugfit.export(tmp_path / "run", tmp_path / "onnx")["difference"] < 1e-3


def test_int8_is_smaller_and_nearly_as_good(trained, data, exported, cli, tmp_path):
    printed = cli("export", trained, "--int8", "--eval", data, "--out", tmp_path, "--json")
    result = json.loads(printed.stdout)
    assert 1e-4 < result["difference"] < 0.2 * result["largest_logit"]
    assert result["metrics"]["accuracy"] >= result["source_metrics"]["accuracy"] - 0.02
    assert b"MatMulInteger" in (graph := (tmp_path / "model.onnx").read_bytes())
    assert b"padded.py" not in graph + (exported[0] / "model.onnx").read_bytes()


def test_an_export_needs_neither_torch_nor_transformers(exported, data, tmp_path):
    script = f"""
import sys, snugfit
from snugfit.cli.main import app
snugfit.load({str(exported[0])!r}).predict("apple")
snugfit.evaluate({str(exported[0])!r}, {str(data)!r}, report={str(tmp_path / "page.html")!r})
app(["predict", {str(exported[0])!r}, {str(data)!r}], standalone_mode=False)
print(sorted({{"torch", "transformers", "onnx"}} & set(sys.modules)))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (len(lines), lines[-1]) == (101, "[]")


def test_threads_may_share_an_export(exported):
    model, texts = snugfit.load(exported[0]), [made_up.inputs(tiny.rows(20, n)) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, texts)) == list(map(model.predict, texts))


def test_an_export_that_differs_is_not_written(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.models.onnx.padded.apply_head", lambda _, x, training: x[:, :3])
    with pytest.raises(UserError, match="gives other logits than the model"):
        snugfit.export(trained, tmp_path)
    assert not list(tmp_path.glob("*.*n*"))


def test_what_is_there_is_kept(exported, trained, masked_lm, train, tmp_path):
    out, result = shutil.copytree(exported[0], tmp_path / "copy"), exported[1]
    assert snugfit.export(trained, out) == result
    for call, message in [
        (lambda: snugfit.export(trained, out, int8=True), "another model, or with other options"),
        (lambda: snugfit.export(trained, trained, overwrite=True), "files that are not an export"),
        (lambda: snugfit.export(out, tmp_path / "again"), "is an export already"),
        (lambda: snugfit.export(masked_lm, tmp_path / "again"), "trained for no task"),
        (lambda: snugfit.load(out, device="cuda"), "runs an export on the CPU"),
        (lambda: train(model=out), "is an export, which only predicts"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    (out / "model.onnx").write_bytes(b"torn")
    with pytest.raises(UserError, match=r"Cannot load .*model\.onnx"):
        snugfit.load(out)
    (out / "export.json").write_text('{"format": 1, "files": ["model.onnx"]}')
    with pytest.raises(UserError, match="not whole"):
        snugfit.load(out)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=50), st.sampled_from([0, None]))
def test_batches_hold_each_row_once_and_little_padding(exported, lengths, pad):
    lengths = np.array(lengths)
    batches = Graph(exported[0] / "model.onnx", pad).batches(lengths, 100)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for rows in batches:
        slots = len(rows) * lengths[rows].max()
        assert slots <= min(100, lengths[rows].sum() + (0 if pad is None else 32))
