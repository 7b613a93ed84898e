"""The quantiser, on graphs of a few nodes, and the verdict on its result."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx.reference import ReferenceEvaluator

from snugfit.jobs.inference.verdict import judge
from snugfit.models.onnx.int8 import quantise, quantise_weight
from snugfit.models.onnx.writer import write_int8

WIDTH = 32


def graph(nodes, **constants):
    """A model from x to y, both [tokens, WIDTH]."""
    shape = f"float[tokens, {WIDTH}]"
    text = f'<ir_version: 10, opset_import: ["": 20]> g ({shape} x) => ({shape} y) {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def quantised(model):
    return ir.to_proto(quantise(ir.from_proto(model)))


def run(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": np.float32(x)})[0]


def relative_error(found, exact):
    """That of the worst token."""
    return (np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-9, 9, width=32))
)
def test_no_two_neighbouring_products_overflow_16_bits(weight):
    integers, scales = quantise_weight(weight)
    assert np.all(np.abs(integers * scales - weight) <= 0.5001 * scales)
    pairs = integers[:-1].astype(int) + integers[1:]
    assert 255 * np.abs(pairs).max(initial=0) < 2**15


def test_the_largest_inputs_and_weights_do_not_saturate():
    model = graph("h = Relu(x) y = MatMul(h, w)", w=np.ones((WIDTH, WIDTH)))
    assert run(quantised(model), np.ones((5, WIDTH))) == pytest.approx(WIDTH, rel=0.01)


@pytest.mark.parametrize(
    ("nodes", "products", "matrices"),
    [
        ("h = MatMul(x, w) y = Add(h, b)", 1, 1),
        ("y = Gemm<transB = 1>(x, w, b)", 1, 1),
        ("y = Gemm<alpha = 2.0>(x, w)", 0, 0),
        ("t = Transpose(w) h = MatMul(x, t) a = Gelu(h) y = MatMul(a, t)", 2, 1),
        ("h = MatMul(x, w) a = Relu(h) y = Gemm<transB = 1>(a, w)", 2, 2),
        ("h = LayerNormalization(x, b) p = MatMul(h, w) q = Gemm(h, w, b) y = Add(p, q)", 2, 1),
    ],
)
def test_each_token_is_close_and_the_same_in_any_batch(nodes, products, matrices):
    rng = np.random.default_rng(0)
    model = graph(nodes, w=rng.normal(size=(WIDTH, WIDTH)), b=rng.normal(size=WIDTH))
    x = np.float32(rng.normal(size=(8, WIDTH)) * np.logspace(-0.5, 3, 8)[:, None])
    exact, found = run(model, x), run(int8 := quantised(model), x)
    assert sum(node.op_type == "MatMulInteger" for node in int8.graph.node) == products
    assert sum(each.data_type == each.INT8 for each in int8.graph.initializer) == matrices
    assert relative_error(found, exact) < 0.03
    # The runtime's fusions must leave what the standard says that these nodes compute.
    assert relative_error(found, ReferenceEvaluator(int8).run(None, {"x": x})[0]) < 5e-3
    assert np.isfinite(run(int8, 0 * x)).all()

    @settings(max_examples=10)
    @given(st.lists(st.integers(0, 7), min_size=1))
    def check(chosen):
        assert np.array_equal(run(int8, x[chosen]), found[chosen])

    if products:
        check()


def test_a_norms_large_channel_does_not_drown_the_others():
    rng, gain = np.random.default_rng(0), np.array([50] + [1] * (WIDTH - 1))
    weight = rng.normal(size=(WIDTH, WIDTH)) / gain[:, None]
    model = graph("h = LayerNormalization(x, g, b) y = MatMul(h, w)", g=gain, b=gain, w=weight)
    x = rng.normal(size=(20, WIDTH))
    assert relative_error(run(quantised(model), x), run(model, x)) < 0.03


@pytest.mark.parametrize("limit", [0, 2**20])
def test_the_result_needs_no_file_of_a_large_source(limit, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.models.onnx.writer._ONE_FILE", limit)
    x, w, head = np.random.default_rng(0).normal(size=(3, WIDTH, WIDTH))
    nodes = "p = MatMul(x, w) h = LayerNormalization(p, g) y = MatMul(h, head)"
    model = graph(nodes, w=w, g=np.ones(WIDTH), head=head)
    ir.save(ir.from_proto(model), tmp_path / "source", external_data="weights")
    write_int8(tmp_path / "source", tmp_path / "int8")
    (tmp_path / "weights").unlink()
    assert (tmp_path / "int8.data").exists() == (limit == 0)
    int8 = onnx.load(tmp_path / "int8")
    assert int8.graph.node[-1].op_type == "MatMul"  # the head stays as it was
    assert relative_error(run(int8, x), run(model, x)) < 0.03


@pytest.mark.parametrize(
    ("changes", "rows", "lost", "trusted", "words"),
    [
        ({"int8": False}, 0, 0, True, "computes what the model does"),
        ({"token_scales": None}, 900, 0, False, "an earlier version wrote it"),
        ({}, 0, 0, None, "Not tried on real texts"),
        ({"relative_difference": 0.4}, 0, 0, False, "off by 40%"),
        ({"relative_difference": np.nan}, 30, 0, False, "Too few rows"),
        ({"relative_difference": 0.4}, 900, 0.002, True, "loses 0.20 points of accuracy"),
        ({}, 900, 0.005, False, "Less accurate: on 900 rows it loses 0.50"),
        ({}, 100, 0.01, None, "Too few rows"),
        ({}, 100, 0.05, False, "Less accurate"),
        ({"task": "regress"}, 900, -0.01, True, "loses no pearson"),
    ],
)
def test_the_verdict_says_whether_to_trust_an_export(changes, rows, lost, trusted, words):
    export = {"task": "classify", "int8": True, "token_scales": True, "relative_difference": 0.05}
    scores = [{"rows": rows, "metrics": {"accuracy": x, "pearson": x}} for x in (0.9, 0.9 - lost)]
    verdict = judge(export | changes, scores if rows else None)
    assert verdict.trusted is trusted
    assert words in verdict.verdict
