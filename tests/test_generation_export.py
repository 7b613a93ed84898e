"""Exports of models that write text."""

import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import made_up
import numpy as np
import onnx
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_generation import (
    FAMILIES,
    TOKENS,
    configs,
    configured,
    model_of,
    ours,
    row_lengths,
    sources,
    unpadded,
)

import snugfit
from snugfit import UserError
from snugfit.core.packed import pack, pack_pair
from snugfit.data.tokens.bare_target_tokenizer import BareTargetTokenizer
from snugfit.models.onnx import t5_graphs
from snugfit.models.onnx.t5_runner import DECODER, ENCODER, ExportedT5

STATED = {"num_beams": 3, "max_length": 22, "min_length": 4, "no_repeat_ngram_size": 2}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    @functools.cache
    def write(family, int8=False):
        t5_graphs.write_graphs(folder := tmp_path_factory.mktemp(family), model_of(family), int8)
        return folder

    return write


def save(folder, family="flan", **config):
    made_up.save_writer(folder)
    configured(family).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(TOKENS | config))
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, out = save(tmp_path_factory.mktemp("model"), **STATED), tmp_path_factory.mktemp("export")
    return model, out, snugfit.export(model, out, eval=made_up.rows("seq2seq", 6))


@settings(max_examples=10)
@given(st.sampled_from(list(FAMILIES)), configs, row_lengths)
@example("flan", {"num_beams": 30, "max_new_tokens": 4}, [3, 5])
def test_an_export_writes_what_its_model_does(graphs, family, config, lengths):
    examples, most = sources(lengths), config["max_new_tokens"]
    written = ExportedT5(graphs(family), TOKENS | config).write(
        pack(examples["tokens"]), most, None
    )
    assert unpadded(written) == ours(configured(family, **config), examples, most)


@pytest.mark.parametrize("int8", [False, True])
def test_the_graphs_are_valid_and_store_tied_weights_once(graphs, int8):
    folder, weights = graphs("t5", int8), sum(p.nbytes for p in model_of("t5").parameters())
    for name in ENCODER, DECODER:
        onnx.checker.check_model(folder / name, full_check=True)
    assert (folder / "weights.onnx_data").stat().st_size < weights / (3 if int8 else 1) + 1000


@pytest.mark.parametrize("family", ["t5", "flan"])
def test_in_int8_no_bit_of_a_row_depends_on_the_others(graphs, family):
    export = ExportedT5(graphs(family, int8=True), TOKENS)
    inputs, targets = (sources(x)["tokens"] for x in ([50, 17, 17, 5, 1], [2, 19, 4, 9, 18]))

    def outputs(rows):
        source, target = inputs.take(rows), targets.take(rows)
        losses = export.losses(pack_pair(source, target, 2), target.values.astype(np.int64))
        return losses, export.write(pack(source), 9, 3)

    alone = zip(*(outputs(np.array([row])) for row in range(5)), strict=True)
    for together, parts in zip(outputs(np.arange(5)), alone, strict=True):
        np.testing.assert_array_equal(together, np.concatenate(parts))


def test_an_export_predicts_and_scores_as_its_model_does(exported):
    (model, out, result), texts = exported, made_up.inputs(made_up.rows("seq2seq", 8, seed=1))
    assert result["difference"] < 1e-4 * result["largest_logit"]
    assert result["metrics"] == pytest.approx(result["source_metrics"], rel=1e-4)
    for options in {}, {"beams": 1, "max_new_tokens": 5, "prefix": "old "}:
        expected, export = (
            snugfit.load(model, **options).predict(texts),
            snugfit.load(out, **options),
        )
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(export.predict, [texts] * 2)) == [expected] * 2


def test_int8_is_near_the_model(exported, tmp_path):
    result = snugfit.export(exported[0], tmp_path, int8=True)
    assert 1e-3 < result["difference"] < 0.5 * result["largest_logit"]


@pytest.mark.slow
def test_an_export_needs_neither_torch_nor_transformers(exported):
    script = f"""
import sys, snugfit
snugfit.load({str(exported[1])!r}).predict("fig")
snugfit.evaluate({str(exported[1])!r}, [{{"source": "fig", "summary": "old fig"}}])
print(sorted({{"torch", "transformers", "onnx"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_what_would_differ_is_refused(exported, tmp_path, monkeypatch):
    def refused(model, message, out=tmp_path / "out"):
        with pytest.raises(UserError, match=message):
            snugfit.export(model, out)

    refused(made_up.save_writer(tmp_path / "bart", "bart"), "is a bart model")
    refused(save(tmp_path / "t5", sequence_bias=[[[5], 1.0]]), 'because of "sequence_bias"')
    refused(save(tmp_path / "t5", num_beams=2), "another model, or with other", exported[1])
    with monkeypatch.context() as patch:
        patch.setattr(t5_graphs, "_GELU", {})
        refused(tmp_path / "t5", "has no gelu_new activation")
    with monkeypatch.context() as patch:
        patch.setattr(t5_graphs, "_HIDDEN", np.float32(0))
        refused(tmp_path / "t5", "gives other logits than the model")
    monkeypatch.setattr(transformers.BertTokenizer, "_decode", lambda *_, **__: "other")
    refused(tmp_path / "t5", "does more than its tokenizer.json says")
    assert not list((tmp_path / "out").glob("*.*n*"))


@pytest.mark.parametrize("clean_up", [False, True])
@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_targets_are_encoded_and_decoded_as_by_the_stock_tokenizer(kind, clean_up, monkeypatch):
    stock = made_up.tokenizer(kind)
    monkeypatch.setattr(stock, "clean_up_tokenization_spaces", clean_up)
    bare = BareTargetTokenizer(stock.backend_tokenizer, **BareTargetTokenizer.attributes_of(stock))
    texts = ["the river , do n't ' a ' Paris 's", " ".join(made_up.ODD_WORDS), ""]
    ids = stock(text_target=texts)["input_ids"]
    assert bare(texts, verbose=False)["input_ids"] == ids
    assert bare.batch_decode(ids, True) == stock.batch_decode(ids, skip_special_tokens=True)
