"""Classes, several labels and numbers, for texts that are longer than the model's window."""

import json
import random
import shutil
from functools import cache

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.device import Device
from snugfit.engine.evaluation import outputs_in_order
from snugfit.jobs import defaults
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.tasks.supervised import sequence
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.multilabel import Multilabel
from snugfit.tasks.supervised.regress import Regress
from snugfit.tasks.supervised.windows import encode_windows, one_per_window, pair_windows

LENGTH = 16
LABELS = tuple(tiny.TOPICS)
CPU = Device(torch.device("cpu"), "fp32", 40)


@cache
def bert():
    return transformers.BertTokenizer(vocab={word: n for n, word in enumerate(tiny.WORDS)})


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(tiny.WORDS[5:], k=count))


def hidden(count, seed=0):
    """Rows whose topic shows in one place only, somewhere after the first window."""
    rng, rows = random.Random(seed), []
    for label in LABELS * (count // 3):
        text = rng.choices(tiny.FILLER, k=rng.randint(LENGTH, 3 * LENGTH))
        text.insert(rng.randint(LENGTH, len(text)), " ".join(rng.choices(tiny.TOPICS[label], k=3)))
        rows.append({"text": " ".join(text), "label": label})
    return rows


def decoding(folder):
    return json.loads((folder / "snugfit.json").read_text())["decoding"]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return tiny.save_pretrained(tmp_path_factory.mktemp("narrow"), max_position_embeddings=LENGTH)


@pytest.fixture(scope="module")
def whole(narrow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    options = {"lr": 5e-3, "epochs": 14, "eval_share": 0, "precision": "fp32"}
    snugfit.train(hidden(150), folder, model=narrow, **options)
    return folder


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlnet"])
@pytest.mark.parametrize("sizes", [(40,), (3, 40), (40, 3)])
def test_each_window_is_what_the_tokenizer_makes_of_that_part(kind, sizes):
    hf = transformers.BertTokenizer(vocab=bert().get_vocab())
    pair = {"roberta": "[CLS] $A [SEP] [SEP] $B [SEP]", "xlnet": "$A [SEP] $B:1 [SEP]:1 [CLS]:2"}
    if kind in pair:
        single = "[CLS] $A [SEP]" if kind == "roberta" else "$A [SEP] [CLS]:2"
        template = tokenizers.processors.TemplateProcessing
        hf.backend_tokenizer.post_processor = template(
            single, pair[kind], [("[CLS]", 2), ("[SEP]", 3)]
        )
    texts = [words(size, seed=size).split() for size in sizes]
    room = LENGTH - hf.num_special_tokens_to_add(pair=len(sizes) > 1) - sum(sizes) + 40
    expected = [
        hf(*(" ".join(x[at : at + room] if len(x) == 40 else x) for x in texts))
        for at in range(0, 40 - 2, room - 2)
    ]
    found = one_per_window(encode_windows([tuple(map(" ".join, texts))], Tokenizer(hf, LENGTH), 2))
    assert tiny.as_lists(found["tokens"]) == [each["input_ids"] for each in expected]
    assert tiny.as_lists(found["segments"]) == [each["token_type_ids"] for each in expected]


def test_a_tokenizer_written_in_python_gives_windows_too():
    hf = transformers.ByT5Tokenizer()
    found = one_per_window(encode_windows([("abcde",), ("x", "abc")], Tokenizer(hf, 5), 1))
    parts = [("abcd",), ("de",), ("x", "ab"), ("x", "bc")]
    assert tiny.as_lists(found["tokens"]) == [hf.encode(*part) for part in parts]


@given(st.tuples(st.integers(0, 90), st.integers(0, 90)), st.integers(2, 40))
def test_the_windows_of_a_pair_fit_and_hold_every_token(sizes, room):
    cuts = pair_windows(sizes, room, overlap=room // 8)
    assert all(len(first) + len(second) <= room for first, second in cuts)
    for size, own in zip(sizes, zip(*cuts, strict=True), strict=True):
        assert set().union(*own) == set(range(size))
        if size == min(sizes) <= room // 2:
            assert set(own) == {range(size)}


def centred(logits):
    logits = logits - logits.mean(1, keepdim=True)
    return ((logits.mean(0) + logits.amax(0)) / 2).log_softmax(0)


@pytest.mark.parametrize("family", ["bert", "fnet"])
@pytest.mark.parametrize(
    ("kind", "label", "pool"),
    [
        (Classify, "fruit", centred),
        (Multilabel, ["fruit"], lambda logits: logits.amax(0)),
        (Regress, 1.0, lambda logits: logits.mean(0)[0]),
    ],
)
def test_training_and_prediction_pool_the_stock_models_windows(family, kind, label, pool):
    task, tokenizer = kind(LABELS, overlap=2), Tokenizer(bert(), LENGTH)
    texts = [(words(5),), (words(45),), (words(3), words(20)), (words(14),), (words(15),)]
    rows = [Row(each, label, 0, 0) for each in texts]
    model, examples = tiny.classifier(family), task.encode(rows, tokenizer)
    assert examples["windows"].lengths.tolist() == [1, 4, 3, 1, 2]
    alone = (one_per_window(examples.take(np.array([n]))) for n in range(len(rows)))
    expected = torch.stack([pool(tiny.stock_logits(model, windows)) for windows in alone])

    ours = wrap_classifier(model)
    read = task.read(rows, tokenizer, lambda each: outputs_in_order(ours, task, CPU, each))
    np.testing.assert_allclose(read, expected.detach(), rtol=1e-7)
    trained = task.outputs(ours, CPU.put(task.collate(examples)))
    tiny.assert_same_outputs_and_gradients(model, trained, expected)


def test_a_temperature_can_be_folded_into_the_logits_before_they_are_pooled():
    pool, logits = Classify(LABELS).pool, torch.randn(4, 3, generator=torch.manual_seed(0))
    torch.testing.assert_close(pool(logits / 3), (pool(logits) / 3).log_softmax(0))


def test_texts_that_fit_train_to_the_same_weights_as_when_cutting(train, tmp_path):
    train(out="whole", epochs=1)
    train(out="cut", epochs=1, max_length=200)
    assert [decoding(tmp_path / out)["overlap"] for out in ("whole", "cut")] == [0, None]
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert "Long texts" not in (tmp_path / "cut" / "README.md").read_text()


def test_evidence_past_the_first_window_is_found_unless_the_text_is_cut(whole, said):
    def accuracy(**options):
        return snugfit.evaluate(whole, hidden(60, seed=1), **options)["metrics"]["accuracy"]

    assert min(accuracy(), accuracy(max_length=12, overlap=4)) > 0.9
    assert "Cut" not in said()
    assert accuracy(max_length=LENGTH) < 0.5
    assert "Cut 60 of 60 rows (100.0%) to 16 tokens" in said()


def test_a_stock_checkpoint_cuts_unless_given_an_overlap(whole, tmp_path, said):
    stock = shutil.copytree(whole, tmp_path / "stock", ignore=lambda *_: ["snugfit.json"])
    texts = [words(5), words(50)]
    pipeline = transformers.pipeline("text-classification", str(stock), device="cpu")
    cut = [pytest.approx(each, abs=1e-5) for each in pipeline(texts, truncation=True)]
    assert snugfit.load(stock).predict(texts) == cut
    assert "--overlap N reads long texts whole" in said()
    read = snugfit.load(whole).predict(texts)
    assert snugfit.load(stock, overlap=0).predict(texts) == read
    assert [one == other for one, other in zip(read, cut, strict=True)] == [True, False]
    assert "With `truncation=True` it cuts the text to 16" in (whole / "README.md").read_text()
    with pytest.raises(RuntimeError):
        pipeline(texts[1])


@pytest.mark.parametrize("overlap", [None, 3])
def test_a_stopped_run_goes_on_as_it_began(overlap, narrow, train, stop_at, tmp_path, monkeypatch):
    rows, options = hidden(30), {"model": narrow, "checkpoint_every": 1}
    with monkeypatch.context() as release:
        release.setattr(defaults, "overlap", lambda *_: overlap)
        train(rows, "unbroken", **options)
        with stop_at(3):
            train(rows, **options)
    assert train(rows, **options)["resumed_from_step"] == 2
    assert decoding(tmp_path / "run")["overlap"] == overlap
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_training_bounds_a_huge_text_and_says_so(narrow, said, monkeypatch):
    monkeypatch.setattr(sequence, "_TRAINING_TOKENS", 5 * LENGTH)
    task, tokenizer = Classify(LABELS, overlap=2), Tokenizer(bert(), LENGTH)
    huge = "iron " + "the " * 500 + "zinc"
    examples = task.encode([Row((huge,), "metal", 0, 0)], tokenizer)
    first, *_, last = windows = tiny.as_lists(one_per_window(examples)["tokens"])
    assert (len(windows), bert().decode([first[1], last[-2]])) == (5, "iron zinc")
    found = snugfit.check(
        [*hidden(9), {"text": huge, "label": "metal"}], model=narrow, eval_share=0
    )
    assert found["cut_share"] == 0.1
    assert "only 5 evenly spaced windows of 16 tokens from 1 of 10 sampled rows" in said()
