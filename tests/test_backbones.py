"""Our forward passes against the stock models', in float64, where only summation order differs."""

import numpy as np
import pytest
import tiny
import torch

from snugfit.core.examples import Ragged
from snugfit.core.packed import pack
from snugfit.engine.device import choose_device
from snugfit.models.config import position_limit, set_dropout
from snugfit.models.heads.classifier import StockClassifier, wrap_classifier
from snugfit.tasks.supervised.classify import Classify

CPU = choose_device("cpu", "fp32", None, training=False)
TASK = Classify(("a", "b", "c"))
LENGTHS = [150, 9, 9, 8, 3, 70, 2, 1]  # several groups, padded ones among them, and unsorted


def our_logits(model, examples):
    return model(CPU.put(TASK.collate(examples)).inputs)


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("family", tiny.PACKED)
def test_packed_families_equal_the_stock_model(family, pairs):
    model = tiny.classifier(family)
    examples = tiny.examples(LENGTHS, segments=pairs and family not in ("distilbert", "modernbert"))
    ours = wrap_classifier(model)
    assert not isinstance(ours, StockClassifier)
    stock = tiny.stock_logits(model, examples)
    tiny.assert_same_outputs_and_gradients(model, our_logits(ours, examples), stock)


def test_modernbert_with_mean_pooling_equals_the_stock_model():
    model = tiny.classifier("modernbert", classifier_pooling="mean")
    examples = tiny.examples(LENGTHS, segments=False)
    ours = our_logits(wrap_classifier(model), examples)
    tiny.assert_same_outputs_and_gradients(model, ours, tiny.stock_logits(model, examples))


@pytest.mark.parametrize("family", tiny.STOCK)
def test_other_architectures_equal_the_stock_model_on_single_rows(family):
    model = tiny.classifier(family).float()
    examples = tiny.examples(LENGTHS, segments=family in tiny.WITH_SEGMENTS)
    ours = wrap_classifier(model)
    assert isinstance(ours, StockClassifier)
    assert ours.pads == (family not in ("fnet", "xlnet"))
    stock = tiny.stock_logits(model, examples)
    tiny.assert_same_outputs_and_gradients(model, our_logits(ours, examples), stock, 2e-4)


@pytest.mark.parametrize("family", tiny.PACKED)
def test_dropout_is_where_the_stock_model_has_it(family, monkeypatch):
    tiny.scale_instead_of_dropping(monkeypatch)
    names = [name for name in tiny.config(family).to_dict() if "dropout" in name]
    model = tiny.classifier(family, **{name: 0.1 * n for n, name in enumerate(names, 1)})
    examples = tiny.examples(LENGTHS, segments=False)
    ours = our_logits(wrap_classifier(model).train(), examples)
    tiny.assert_same_outputs_and_gradients(model, ours, tiny.stock_logits(model, examples))


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet"])
def test_a_padding_token_inside_a_text_is_treated_as_the_stock_model_treats_it(family):
    model = tiny.classifier(family)
    examples = tiny.examples([6, 5, 4], segments=False)
    examples["tokens"].values[[2, 6, 12]] = model.config.pad_token_id
    ours = our_logits(wrap_classifier(model), examples)
    tiny.assert_same_outputs_and_gradients(model, ours, tiny.stock_logits(model, examples))


@pytest.mark.parametrize("reads", [None, [[0, 4], [], [1, 2, 3]]])
def test_any_positions_can_be_read(reads):
    model = tiny.classifier("mpnet")
    tokens = tiny.examples([5, 2, 80])["tokens"]
    batch = pack(tokens, reads=reads and Ragged.from_rows(reads, np.int64))
    states = [model.mpnet(torch.tensor([row]))[0][0] for row in tiny.as_lists(tokens)]
    if reads:
        states = [row[positions] for row, positions in zip(states, reads, strict=True)]
    ours = wrap_classifier(model).features(CPU.put(batch))
    tiny.assert_same_outputs_and_gradients(model, ours, torch.cat(states))


@pytest.mark.parametrize("family", sorted(tiny.PACKED.keys() - {"modernbert", "deberta-v3"}))
def test_the_length_limit_is_the_longest_row_that_runs(family):
    model = wrap_classifier(tiny.classifier(family))
    limit = position_limit(model.hf_model.config)
    assert our_logits(model, tiny.examples([limit], segments=False)).isfinite().all()
    with pytest.raises(IndexError):
        our_logits(model, tiny.examples([limit + 1], segments=False))


@pytest.mark.parametrize("family", [*tiny.PACKED, *tiny.STOCK])
def test_dropout_0_turns_off_every_kind(family):
    config = tiny.config(family)
    set_dropout(config, 0, None)
    rates = {name: rate for name, rate in config.to_dict().items() if "drop" in name}
    model = wrap_classifier(tiny.classifier(family, **rates).float()).train()
    examples = tiny.examples([9, 5], segments=False)
    assert torch.equal(our_logits(model, examples), our_logits(model, examples))


def test_attention_dropout_is_set_apart():
    config = tiny.config("distilbert")
    set_dropout(config, 0.3, 0.0)
    assert (config.dropout, config.seq_classif_dropout, config.attention_dropout) == (0.3, 0.3, 0)
