"""Our search, over the torch decoder and the exported one, against the stock `generate`."""

import copy
import functools
from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snugfit.core.examples import Examples
from snugfit.engine.device import Device
from snugfit.engine.evaluation import outputs_in_order
from snugfit.models.backbones import t5_decoder
from snugfit.models.generation.cache import Shape, cpu_batches
from snugfit.models.generation.settings import Settings, unsupported
from snugfit.models.heads.seq2seq import Seq2SeqModel
from snugfit.models.lora import training_adapters
from snugfit.models.ops import sparse_relu
from snugfit.tasks.supervised.seq2seq import Seq2Seq

START, END = 2, 3
FAMILIES = {
    "t5": {"model_type": "t5"},
    "flan": {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": {"model_type": "mt5", "num_decoder_layers": 1},
}
TOKENS = {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": 0}
SIZES = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2, "num_layers": 2}
BUCKETS = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}

token = st.integers(4, len(tiny.WORDS) - 1)
configs = st.fixed_dictionaries(
    {"num_beams": st.sampled_from([1, 1, 2, 3, 4]), "max_new_tokens": st.sampled_from([9, 1, 20])},
    optional={
        "eos_token_id": st.just([END, 9]),
        "length_penalty": st.sampled_from([2.0, 0.6, 0.0, -1.0]),
        "early_stopping": st.sampled_from([True, "never"]),
        "min_length": st.integers(0, 6),
        "min_new_tokens": st.integers(0, 4),
        "repetition_penalty": st.sampled_from([1.3, 2.5, 0.7]),
        "no_repeat_ngram_size": st.integers(1, 3),
        "bad_words_ids": st.lists(st.lists(token, min_size=1, max_size=2), min_size=1, max_size=9),
        "suppress_tokens": st.lists(st.integers(10, 30), min_size=1, max_size=6),
        "begin_suppress_tokens": st.lists(st.integers(10, 30), min_size=1, max_size=9),
        "forced_bos_token_id": st.just(5),
        "forced_eos_token_id": st.just(END),
    },
)
row_lengths = st.lists(st.integers(1, 20), min_size=2, max_size=6)


@functools.cache
def model_of(family):
    """A random model whose texts vary with their sources, and end after uneven lengths."""
    torch.manual_seed(0)
    sizes = FAMILIES[family] | TOKENS | SIZES | BUCKETS | {"vocab_size": len(tiny.WORDS)}
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(**sizes)
    )
    model = tiny.shaken(model).float()
    model.decoder.final_layer_norm.weight.data.normal_(0, 2)  # or tied weights repeat one token
    if family != "t5":
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.shared.weight))
    states, ids = [], torch.randint(4, len(tiny.WORDS), (2, 40, 6))
    with torch.no_grad(), model.lm_head.register_forward_pre_hook(lambda _, x: states.extend(x)):
        logits = model(ids[0], decoder_input_ids=ids[1]).logits
        # Lift the end token until it is the likeliest about one time in five.
        usual, gaps = states[0].mean((0, 1)), logits.amax(2) - logits[..., END]
        model.lm_head.weight[END] += gaps.quantile(0.2) * usual / usual.square().sum()
    return model


def configured(family, **config):
    model = copy.copy(model_of(family))
    model.generation_config = transformers.GenerationConfig(**TOKENS)
    vars(model.generation_config).update(config)
    return model


def sources(lengths, seed=0):
    return Examples({"tokens": tiny.examples(lengths, seed=seed)["tokens"]})


def ours(model, examples, most, precision="fp32", where="cpu"):
    task, device = Seq2Seq(START, max_new_tokens=most), Device(torch.device(where), precision, 2048)
    return unpadded(outputs_in_order(Seq2SeqModel(model), task, device, examples).values)


def unpadded(written):
    return [row[row >= 0].tolist() for row in written]


def stock(model, examples, most):
    """What `generate` writes, up to an end token that the limit has not forced."""
    rows = [torch.tensor(row) for row in tiny.as_lists(examples["tokens"])]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    config, texts = model.generation_config, []
    for row in model.generate(ids, attention_mask=ids > 0, max_new_tokens=most)[:, 1:].tolist():
        chosen = row[: most - 1] if config.forced_eos_token_id else row
        ends = np.flatnonzero(np.isin(chosen, config.eos_token_id))
        texts.append(row[: ends[0]] if len(ends) else row)
    return texts


@settings(max_examples=30)
@given(st.sampled_from(list(FAMILIES)), configs, row_lengths, st.integers(0, 99))
@example("flan", {"num_beams": 30, "max_new_tokens": 4}, [3, 5], 0)  # more than the vocabulary
def test_the_search_writes_what_generate_does(family, config, lengths, seed):
    model, examples = configured(family, **config), sources(lengths, seed)
    most = config["max_new_tokens"]
    assert Seq2SeqModel(model).has_search
    assert ours(model, examples, most) == stock(model, examples, most)


@pytest.mark.parametrize("beams", [1, 3])
def test_finished_rows_leave_the_batch(beams, where, monkeypatch):
    model = copy.deepcopy(configured("flan", num_beams=beams, early_stopping=True)).to(where)
    step, sizes, examples = t5_decoder.T5Decoder.step, [], sources(range(1, 17))

    def counted(self, tokens, *args, **more):
        sizes.append(len(tokens))
        return step(self, tokens, *args, **more)

    monkeypatch.setattr(t5_decoder.T5Decoder, "step", counted)
    monkeypatch.setattr(t5_decoder, "_ENCODED_TOKENS", 40)
    written = ours(model, examples, 20, where=where)
    assert written == stock(model, examples, 20)
    assert len(set(sizes)) > 3
    assert beams > 1 or sum(sizes) == sum(min(len(text) + 1, 20) for text in written)


@pytest.mark.parametrize(
    "other", [{"encoder_no_repeat_ngram_size": 1}, {"renormalize_logits": True}]
)
def test_other_settings_go_to_generate(other):
    model = configured("flan", num_beams=2, forced_eos_token_id=END, min_length=5, **other)
    assert unsupported(Seq2SeqModel(model).generation) == list(other)
    assert ours(model, sources([9, 9]), 6) == stock(model, sources([9, 9]), 6)


def test_settings_that_change_nothing_are_supported():
    off = {"num_beam_groups": 1, "diversity_penalty": 0.0, "remove_invalid_values": False}
    assert (
        unsupported(TOKENS | off | {"do_sample": True, "top_k": 5, "_from_model_config": 1}) == []
    )
    assert unsupported({"eos_token_id": 1, "new": 2}) == ["new", "decoder_start_token_id"]


def test_a_sparse_relu_writes_the_same(monkeypatch):
    monkeypatch.setattr(sparse_relu, "_MOST_ACTIVE", 1)
    model, examples = configured("t5", num_beams=2), sources([7, 12, 3])
    assert ours(model, examples, 6) == stock(model, examples, 6)


def test_adapters_are_used():
    model, examples = copy.deepcopy(configured("flan", num_beams=2)), sources([7, 12, 3])
    before = ours(model, examples, 8)
    with training_adapters(model, rank=2):
        for name, parameter in model.named_parameters():
            if name.endswith(".up"):
                parameter.data.normal_()
        adapted = ours(model, examples, 8)
    assert before != adapted == stock(model, examples, 8)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("rank", [None, 2])
def test_16_bits_write_nearly_the_same(precision, rank, where):
    model, examples = (
        copy.deepcopy(configured("flan", num_beams=2)).to(where),
        sources(range(1, 11)),
    )
    with training_adapters(model, rank) if rank else nullcontext():
        texts = [ours(model, examples, 3, each, where) for each in ("fp32", precision)]
    assert sum(a == b for a, b in zip(*texts, strict=True)) >= 8


@pytest.mark.parametrize("beams", [1, 2])
def test_a_model_that_overflows_writes_to_the_limit(beams):
    model = copy.deepcopy(configured("t5", num_beams=beams, min_new_tokens=9))
    model.decoder.final_layer_norm.weight.data.fill_(torch.nan)
    assert list(map(len, ours(model, sources([4, 2]), 5))) == [5, 5]


@settings(max_examples=20)
@given(st.lists(st.integers(1, 600), max_size=400), st.integers(1, 300), st.integers(1, 300))
def test_batches_hold_each_row_once_and_bound_the_cache(lengths, most, beams):
    lengths = np.array(lengths, np.int64)
    batches = cpu_batches(lengths, 512, Shape(8, 8, 64), Settings.of(TOKENS, most, beams))
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    for rows in batches:
        slots = len(rows) * (lengths[rows].max() + beams * most)
        assert len(rows) == 1 or (slots <= 16 * 512 and len(rows) * beams <= 256)
