"""DeBERTa's configs, its relative positions, and runs that began on its stock module."""

import copy

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_backbones import CPU, our_logits
from test_cuda import assert_near, exact_gradients, learner, on
from test_cuda_graphs import assert_same_steps, both
from test_learner import LABELS, without_dropout

from snugfit.core.examples import Ragged
from snugfit.core.packed import pack
from snugfit.models.backbones import deberta
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.heads.language import LanguageModel
from snugfit.models.heads.pooling import mean_pooled
from snugfit.models.lora import training_adapters
from snugfit.models.onnx.padded import Padded
from snugfit.tasks.supervised.classify import Classify

V2 = {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 8}
COVERED = [
    V2,
    {"conv_kernel_size": 5, "num_hidden_layers": 3},
    {"position_buckets": 256, "max_relative_positions": -1, "max_position_embeddings": 512},
    {"position_buckets": -1, "max_relative_positions": 20, "norm_rel_ebd": "none"},
    {"position_buckets": 7, "pos_att_type": "c2p|p2c", "num_hidden_layers": 1},
    {"pooler_hidden_act": "tanh", "pooler_dropout": 0.3, "cls_dropout": 0.2, "legacy": False},
]
OTHERS = [
    {"share_att_key": False},
    {"pos_att_type": ["c2p"]},
    {"embedding_size": 16},
    {"position_biased_input": True},
    {"type_vocab_size": 2},
    V2 | {"conv_groups": 2},
    V2 | {"num_hidden_layers": 1},
]


@pytest.mark.parametrize("changes", COVERED + OTHERS, ids=str)
def test_each_config_equals_the_stock_model_packed_or_not(changes, monkeypatch):
    tiny.scale_instead_of_dropping(monkeypatch)
    model, examples = tiny.classifier("deberta-v3", **changes), tiny.examples([130, 9, 8, 1])
    ours = wrap_classifier(model).train()
    assert ours.is_packed == (changes in COVERED)
    stock = tiny.stock_logits(model, examples)
    tiny.assert_same_outputs_and_gradients(model, our_logits(ours, examples), stock)


@pytest.mark.parametrize("changes", COVERED, ids=str)
def test_the_padded_form_of_each_config_equals_the_stock_model(changes):
    model, examples = tiny.classifier("deberta-v3", **changes), tiny.examples([150, 4, 1], False)
    ids = torch.tensor([row + [0] * (150 - len(row)) for row in tiny.as_lists(examples["tokens"])])
    (ours,) = Padded(wrap_classifier(model))(ids, (ids > 0).long())
    torch.testing.assert_close(ours, tiny.stock_logits(model, examples), **tiny.tolerance(model))


_ROW = (st.integers(1, 6) | st.integers(90, 220)).flatmap(
    lambda length: st.tuples(st.just(length), st.sets(st.integers(0, length - 1), max_size=5))
)


@settings(max_examples=8)
@given(st.lists(_ROW, min_size=1, max_size=4))
@example([(5, set()), (1, set())])
@example([(90, range(90)), (4, set())])  # a group without queries
@example([(90, range(50, 90)), (4, set()), (3, {2})])
def test_any_positions_can_be_read(lengths_and_reads):
    lengths, reads = zip(*((n, sorted(read)) for n, read in lengths_and_reads), strict=True)
    model, tokens = tiny.classifier("deberta-v3", **V2), tiny.examples(lengths)["tokens"]
    rows = zip(tiny.as_lists(tokens), reads, strict=True)
    stock = torch.cat([model.deberta(torch.tensor([row]))[0][0, read] for row, read in rows])
    batch = CPU.put(pack(tokens, reads=Ragged.from_rows(reads, np.int64)))
    tiny.assert_same_outputs_and_gradients(model, wrap_classifier(model).features(batch), stock)


def test_adapters_reach_the_relative_positions_too():
    model, examples = tiny.classifier("deberta-v3"), tiny.examples([30, 4])
    with training_adapters(model, rank=2):
        tiny.shaken(model).requires_grad_()
        ours = our_logits(wrap_classifier(model), examples)
        tiny.assert_same_outputs_and_gradients(model, ours, tiny.stock_logits(model, examples))


def test_the_convolution_ignores_filler_rows(where):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model, examples = tiny.classifier("deberta-v3", **V2, **rates), tiny.examples([30, 7, 1])
    exact = exact_gradients(model, wrap_classifier, Classify(LABELS), examples)
    with on(where):
        ours = learner(copy.deepcopy(model), wrap_classifier, Classify(LABELS), where, "fp16", 999)
        ours.backward(examples, 0)
    assert_near(ours.optimizer.gradients, exact, 0.02)


@pytest.mark.slow
def test_graphs_replay_with_dropout_and_no_step_waits(where):
    model = tiny.classifier("deberta-v3", **V2)
    with on(where):
        ours, plain = both(model, wrap_classifier, Classify(LABELS), where, "fp16")
        assert_same_steps(ours, plain, (tiny.examples([n, 5], seed=n) for n in range(9, 13)), 1e-2)
    assert ours.model.backbone.graphs.replays == 2


def test_a_masked_lm_without_an_output_layer_is_refused():
    model = transformers.AutoModelForMaskedLM.from_config(tiny.config("deberta-v3", legacy=False))
    with pytest.raises(ValueError, match="one linear layer"):
        LanguageModel(model)


def test_a_student_keeps_its_layers():
    model = wrap_classifier(without_dropout("deberta-v3"))
    assert mean_pooled(model) is model


def test_a_run_begun_on_the_stock_module_resumes(train, tmp_path, stop_at, monkeypatch):
    base = tiny.save_pretrained(tmp_path / "base", "deberta-v3")
    options = {"model": base, "checkpoint_every": 3, "dropout": 0, "precision": "fp32"}
    with monkeypatch.context() as patch:
        patch.setattr(deberta, "is_covered", lambda _: False)
        train(out="stock", **options)
        with stop_at(4):
            train(**options)
    assert train(**options)["resumed_from_step"] == 3
    ours, stock = (tiny.weights(tmp_path / name) for name in ("run", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)
