import gc
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import made_up
import numpy as np
import onnx
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit import UserError
from snugfit.jobs.inference import export_files
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.onnx.padded import Padded
from snugfit.models.onnx.runner import Graph, open_session

pytestmark = pytest.mark.slow

# Tracing takes seconds, so each task comes with an architecture, at the least depth that shows its
# traits. XLM-R and CamemBERT have RoBERTa's graph, and FNet stands for the stock modules.
ONE_LAYER = {"num_hidden_layers": 1}
SHARED_LAYER = {"num_hidden_layers": 2, "num_hidden_groups": 1, "inner_group_num": 1}
CASES = [
    ("classify", "distilbert", {"n_layers": 1}),
    ("classify", "modernbert", ONE_LAYER | {"layer_types": ["sliding_attention"]}),
    ("classify", "fnet", ONE_LAYER),
    ("multilabel", "albert", SHARED_LAYER),
    ("regress", "roberta", ONE_LAYER),
    ("tag", "mpnet", ONE_LAYER),
    ("tag", "deberta-v3", ONE_LAYER),
    ("qa", "electra", ONE_LAYER),
]
RELEASED = Path(__file__).parent / "released" / "int8-1"


@pytest.fixture(scope="module", autouse=True)
def _collect_garbage_as_rarely_as_the_command_does():
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*before)


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    return out, snugfit.export(trained, out)


@contextmanager
def traced_as(export):
    """Within it, `export` takes this one's graph in place of tracing the model."""
    with pytest.MonkeyPatch.context() as patch:
        copy = partial(shutil.copy, export / "model.onnx")
        patch.setattr(export_files, "write_graph", lambda path, *_, **__: copy(path))
        yield


@pytest.fixture(scope="module")
def int8(trained, exported, tmp_path_factory):
    with traced_as(exported[0]):
        snugfit.export(trained, out := tmp_path_factory.mktemp("int8"), int8=True)
    return out


def assert_rows_are_independent(folder, inputs):
    model = snugfit.load(folder)
    alone = [model.predict([each])[0] for each in inputs]

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from(range(len(inputs))), min_size=2, max_size=40))
    def check(chosen):
        assert model.predict([inputs[n] for n in chosen]) == [alone[n] for n in chosen]

    check()


def close(predictions):
    return json.loads(json.dumps(predictions), parse_float=lambda x: pytest.approx(float(x), 1e-3))


@pytest.mark.parametrize(("name", "family", "sizes"), CASES, ids=[f"{x[0]}-{x[1]}" for x in CASES])
def test_an_export_predicts_and_scores_as_its_model_does(name, family, sizes, train, tmp_path):
    base = tiny.save_pretrained(tmp_path / "base", family, **sizes)
    if family == "distilbert":  # as on the Hub, with token types that the model does not take
        vocab = {word: index for index, word in enumerate(tiny.WORDS)}
        transformers.BertTokenizer(vocab=vocab).save_pretrained(base)
    rows, other = made_up.rows(name, 60), made_up.rows(name, 30, seed=1)
    overlap = 2 if name in ("classify", "regress") else None
    # So that texts are cut, or in windows.
    train(rows, model=base, eval=rows, max_length=10, overlap=overlap)
    result = snugfit.export(tmp_path / "run", tmp_path / "onnx", eval=other)
    assert (result["task"], result["trusted"]) == (name, True)
    assert result["difference"] < 1e-5 * max(result["largest_logit"], 1)
    assert result["metrics"] == pytest.approx(result["source_metrics"], rel=1e-4)
    model, export = (snugfit.load(tmp_path / folder) for folder in ("run", "onnx"))
    assert export.labels == model.labels
    assert export.predict(made_up.inputs(other)) == close(model.predict(made_up.inputs(other)))

    with traced_as(tmp_path / "onnx"):
        result = snugfit.export(tmp_path / "run", tmp_path / "int8", int8=True)
    assert 1e-5 < result["difference"] / result["largest_logit"] < 0.1
    assert_rows_are_independent(tmp_path / "int8", made_up.inputs(other))


@pytest.mark.parametrize("family", tiny.PACKED)
def test_the_padded_form_equals_the_stock_model(family):
    model = tiny.classifier(family)
    examples = tiny.examples([9, 4, 1], segments=family in tiny.WITH_SEGMENTS)
    rows = [tiny.as_lists(examples[k]) for k in ("tokens", "segments") if k in examples.columns]
    ids, *types = (torch.tensor([row + [0] * (9 - len(row)) for row in each]) for each in rows)
    (ours,) = Padded(wrap_classifier(model))(ids, (ids > 0).long(), *types)
    torch.testing.assert_close(ours, tiny.stock_logits(model, examples), **tiny.tolerance(model))


def test_an_export_marks_the_same_texts_and_keeps_the_stock_outputs(trained, exported, int8):
    texts = ["rare7 " * 20, *made_up.inputs(tiny.rows(9)), "fig the " * 150]  # the last in windows
    expected = snugfit.load(trained, off_topic=True).predict(texts)
    assert [each["off_topic"] for each in expected[:2]] == [True, False]
    for folder in exported[0], int8:
        found = snugfit.load(folder, off_topic=True).predict(texts)
        assert found == [pytest.approx(each, abs=0.03) for each in expected]
        assert (folder / "trust.npz").read_bytes() == (trained / "trust.npz").read_bytes()
        assert [x.name for x in onnx.load(folder / "model.onnx").graph.output] == ["logits"]


def test_int8_is_smaller_and_nearly_as_good(trained, exported, int8, cli, tmp_path):
    data = tiny.write_csv(tmp_path / "rows.csv", tiny.rows(500, seed=1))
    result = json.loads(
        cli("export", trained, "--int8", "--eval", data, "--out", int8, "--json").stdout
    )
    assert 1e-4 < result["difference"] < 0.05 * result["largest_logit"]
    assert result["verdict"] == "Safe to use: on 500 rows it loses no accuracy."
    assert "Not tried on real texts" in snugfit.export(trained, int8, int8=True)["verdict"]
    assert b"MatMulInteger" in (graph := (int8 / "model.onnx").read_bytes())
    assert b"padded.py" not in graph + (exported[0] / "model.onnx").read_bytes()


def test_int8_gives_the_same_on_any_number_of_cores(int8, exported, tmp_path, monkeypatch):
    texts, out = made_up.inputs(tiny.rows(200)), shutil.copytree(int8, tmp_path / "copy")
    expected = snugfit.load(out).predict(texts)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert_rows_are_independent(out, texts[:30])
    assert snugfit.load(out).predict(texts) == expected
    model = snugfit.load(out)
    shutil.copy(exported[0] / "model.onnx", out)  # a loaded model is not changed by a new export
    assert model.predict(texts) == expected


@pytest.mark.parametrize("kind", ["fp32", "int8"])
def test_the_graph_is_standard_and_takes_padded_rows(kind, trained, exported, int8):
    path = (int8 if kind == "int8" else exported[0]) / "model.onnx"
    onnx.checker.check_model(graph := onnx.load(path), full_check=True)
    assert [(x.domain, x.version) for x in graph.opset_import] == [("", 20)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent)
    inputs = tokenizer(made_up.inputs(tiny.rows(9)), padding=True, return_tensors="pt")
    (logits,) = open_session(path).run(["logits"], {k: v.numpy() for k, v in inputs.items()})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained)
    stock = model(**inputs).logits.detach().numpy()
    assert np.abs(logits - stock).max() < (0.05 if kind == "int8" else 1e-5) * np.abs(stock).max()


def test_a_released_int8_export_gives_its_results():
    stored = json.loads((RELEASED / "predictions.json").read_text())
    found = snugfit.load(RELEASED / "export").predict(stored["texts"])
    # Another processor may round a value the other way.
    assert found == [pytest.approx(each, abs=1e-3) for each in stored["predictions"]]


def test_an_export_needs_neither_torch_nor_transformers(int8, data, tmp_path):
    script = f"""
import sys, snugfit
from snugfit.cli.main import app
snugfit.load({str(int8)!r}).predict("apple")
snugfit.evaluate({str(int8)!r}, {str(data)!r}, report={str(tmp_path / "page.html")!r})
app(["predict", {str(int8)!r}, {str(data)!r}], standalone_mode=False)
print(sorted({{"torch", "transformers", "onnx", "onnx_ir"}} & set(sys.modules)))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (len(lines), lines[-1]) == (101, "[]")


def test_threads_may_share_an_export(int8, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model, texts = snugfit.load(int8), [made_up.inputs(tiny.rows(20, n)) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, texts)) == list(map(model.predict, texts))


def test_an_export_that_differs_is_not_written(exported, train, tmp_path):
    train(epochs=0)
    with traced_as(exported[0]), pytest.raises(UserError, match="other logits than the model"):
        snugfit.export(tmp_path / "run", tmp_path / "onnx")
    assert not list(tmp_path.glob("onnx/*.*n*"))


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
