"""Patterns, label words and their losses, held against the stock masked LM on one row at a time."""

import functools
from dataclasses import replace

import made_up
import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from snugfit import UserError
from snugfit.core.examples import Examples
from snugfit.core.seeds import row_keys
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.device import choose_device
from snugfit.engine.evaluation import outputs_in_order
from snugfit.models.heads.language import LanguageModel
from snugfit.models.hub import locate
from snugfit.models.loading import load_config, load_language_model, load_tokenizer
from snugfit.tasks.fewshot import cloze_rows
from snugfit.tasks.fewshot.cloze import MISLEADS, RESTORES, Cloze
from snugfit.tasks.fewshot.patterns import Pattern, check_pattern
from snugfit.tasks.fewshot.verbalizer import label_phrases, parse_words
from snugfit.tasks.pretraining.vocabulary import Vocabulary

CPU = choose_device("cpu", "fp32", None, training=False)
KINDS = {"wordpiece": "bert", "bpe": "roberta", "unigram": "albert"}
LABELS, PAIR = ("x", "y"), ("premise", "hypothesis")
ROWS = [
    Row(("the old river.", "a Zürich of"), "x", 0, 1),
    Row(("near", "some very new and old river with the cafe"), "y", 0, 2),
    Row(("of the", "the"), "y", 0, 3),
]
TEMPLATE = "{hypothesis} and {sep} {mask} of {premise:bare}"


@functools.cache
def stock_tokenizer(kind):
    mask = "[MASK]" if kind == "wordpiece" else transformers.AddedToken("<mask>", lstrip=True)
    backend, unknown = made_up.tokenizer(kind).backend_tokenizer, made_up.tokenizer(kind).unk_token
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (kind != "bpe")
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token=unknown, model_input_names=names
    )
    made.add_special_tokens({"mask_token": mask, "sep_token": made.convert_ids_to_tokens(3)})
    return made


@functools.cache
def masked_lm(kind):
    torch.manual_seed(0)
    config = tiny.config(KINDS[kind], vocab_size=len(stock_tokenizer(kind)))
    made = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager")
    return LanguageModel(tiny.shaken(made)).eval()


def ids_of(stock, word):
    return stock.encode(f" {word}" if "Ġ" in stock.get_vocab() else word, add_special_tokens=False)


@functools.cache
def single_words(kind):
    stock = stock_tokenizer(kind)
    words = (word for word in map(str.strip, stock.batch_decode([[n] for n in range(len(stock))])))
    return sorted({word for word in words if word.isalpha() and len(ids_of(stock, word)) == 1})


def cloze(kind, words, template=TEMPLATE, length=100, **changes):
    tokenizer = Tokenizer(stock_tokenizer(kind), length)
    return replace(Cloze.of(LABELS, PAIR, template, words, tokenizer), **changes), tokenizer


def stock_logits(model, stock, row, masks=1):
    """At the masks of TEMPLATE, written out by hand."""
    first, second = (
        f"{row.texts[1]} and",
        f"{stock.mask_token * masks} of {row.texts[0].rstrip('.')}",
    )
    inputs = stock(first, second, return_tensors="pt")
    return model.hf_model(**inputs).logits[inputs["input_ids"] == stock.mask_token_id]


def scores_of(task, tokenizer, model, rows=ROWS):
    run = functools.partial(outputs_in_order, model, task, CPU)
    return task.scores(task.encode(rows, tokenizer), run)


def label_loss(task, tokenizer, model):
    batch = task.collate(task.questions(task.encode(ROWS, tokenizer)))
    return task.losses(model, CPU.put(batch))["label"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_labels_score_is_the_mean_of_the_stock_logits_of_its_words(kind):
    a, b, c = single_words(kind)[:3]
    (task, tokenizer), model = cloze(kind, ((a, b), (c,))), masked_lm(kind)
    ids = [ids_of(tokenizer.hf_tokenizer, word)[0] for word in (a, b, c)]
    logits = torch.cat([stock_logits(model, tokenizer.hf_tokenizer, row) for row in ROWS])[:, ids]
    expected = torch.stack([logits[:, :2].mean(1), logits[:, 2]], 1)
    np.testing.assert_allclose(scores_of(task, tokenizer, model), expected.detach(), atol=1e-9)
    loss = torch.nn.functional.cross_entropy(expected, torch.tensor([0, 1, 1]), reduction="sum")
    tiny.assert_same_outputs_and_gradients(model.hf_model, label_loss(task, tokenizer, model), loss)


@pytest.mark.real
@pytest.mark.parametrize("words", [("good", "bad"), ("unsplittable", "bad")])
def test_real_scores_equal_the_stock_models(words):
    folder = locate("distilbert/distilroberta-base")
    config = load_config(folder)
    model, stock = load_language_model(folder, config, False), load_tokenizer(folder, config)
    tokenizer = Tokenizer(stock, 99)
    task = Cloze.of(LABELS, PAIR, TEMPLATE, tuple(zip(words)), tokenizer)
    scores = scores_of(task, tokenizer, model)
    for label, ids in enumerate(ids_of(stock, word) for word in words):
        logits = stock_logits(model, stock, ROWS[1], len(ids)).detach()
        logits = logits if task.verbalizer.is_one_token else logits.log_softmax(1)
        assert scores[1, label] == pytest.approx(
            logits[range(len(ids)), ids].sum().item(), abs=1e-3
        )


@pytest.mark.parametrize("kind", KINDS)
def test_long_words_are_scored_with_their_own_number_of_masks_and_trained_by_margin(kind):
    words = ("old near",), (single_words(kind)[0],)
    (task, tokenizer), model = cloze(kind, words), masked_lm(kind)
    ids = [ids_of(tokenizer.hf_tokenizer, word) for (word,) in words]

    def score(row, own, masks):
        logs = stock_logits(model, tokenizer.hf_tokenizer, row, masks).log_softmax(1)
        return logs[range(len(own)), own].sum()

    expected = [[score(row, own, len(own)).item() for own in ids] for row in ROWS]
    np.testing.assert_allclose(scores_of(task, tokenizer, model), expected, atol=1e-9)
    margins = [score(row, ids[0], len(ids[0])) - score(row, ids[1], len(ids[0])) for row in ROWS]
    loss = sum((1 - sign * x).clamp_min(0) for sign, x in zip((1, -1, -1), margins, strict=True))
    tiny.assert_same_outputs_and_gradients(model.hf_model, label_loss(task, tokenizer, model), loss)


def test_adapets_label_loss_is_binary_over_the_whole_vocabulary():
    words = single_words("wordpiece")[:2]
    task, tokenizer = cloze("wordpiece", tuple(zip(words)), is_decoupled=True)
    model, ids = masked_lm("wordpiece"), [ids_of(tokenizer.hf_tokenizer, word)[0] for word in words]
    chances = torch.cat([stock_logits(model, tokenizer.hf_tokenizer, r) for r in ROWS]).softmax(1)[
        :, ids
    ]
    targets = torch.eye(2).double()[[0, 1, 1]]
    loss = torch.nn.functional.binary_cross_entropy(chances, targets) * len(ROWS)
    tiny.assert_same_outputs_and_gradients(model.hf_model, label_loss(task, tokenizer, model), loss)


@pytest.mark.parametrize("is_decoupled", [False, True])
def test_the_loss_on_hidden_tokens_is_the_stock_models(is_decoupled):
    words = single_words("wordpiece")[:2]
    changes = {"is_decoupled": is_decoupled, "mlm_weight": 0.25}
    (task, tokenizer), model = (
        cloze("wordpiece", tuple(zip(words)), **changes),
        masked_lm("wordpiece"),
    )
    examples, vocabulary = task.encode(ROWS * 3, tokenizer), Vocabulary.of(tokenizer.hf_tokenizer)
    keys = row_keys(0, np.arange(9))
    hidden = cloze_rows.masked(examples, vocabulary, keys)
    if is_decoupled:
        hidden = cloze_rows.conditioned(examples, task, vocabulary, keys)
        written = [
            row[at] for row, at in zip(hidden["tokens"].rows(), hidden["slot"].values, strict=True)
        ]
        true = [ids_of(tokenizer.hf_tokenizer, words[n])[0] for n in examples["class"].values]
        kinds = np.where(np.equal(written, true), RESTORES, MISLEADS).tolist()
        assert hidden["class"].values.tolist() == kinds and len(set(kinds)) == 2  # noqa: PT018
    expected = 0
    for row in (hidden.take(np.array([n])) for n in range(len(hidden))):
        logits = tiny.stock_logits(model.hf_model, row)[0, row["positions"].values]
        chances = logits.softmax(1)[range(len(logits)), row["targets"].values]
        expected -= (chances if row["class"].values == RESTORES else 1 - chances).log().sum()
    batch = task.collate(Examples.join([task.questions(examples), hidden]))
    ours = task.losses(model, CPU.put(batch))["token"]
    tiny.assert_same_outputs_and_gradients(model.hf_model, ours, expected / 4)


def test_words_may_come_from_the_row_or_be_anything_but_the_other():
    (task, tokenizer), model = cloze("wordpiece", (("*",), ("{premise}",))), masked_lm("wordpiece")
    logs = stock_logits(
        model, tokenizer.hf_tokenizer, ROWS[1], len(ids_of(tokenizer.hf_tokenizer, "near"))
    )
    logs, ids = logs.log_softmax(1).detach(), ids_of(tokenizer.hf_tokenizer, "near")
    own = logs[range(len(ids)), ids].mean().item()
    logs[range(len(ids)), ids] = -np.inf
    assert scores_of(task, tokenizer, model)[1] == pytest.approx([logs.amax(1).mean().item(), own])


TEXT = st.lists(
    st.sampled_from([*made_up.ODD_WORDS, "the", "[MASK]", "<mask>", "{x}"]), max_size=40
)


@pytest.mark.parametrize("kind", KINDS)
@given(TEXT.map(" ".join), TEXT.map(" ".join), st.integers(24, 60))
def test_only_the_rows_own_text_is_ever_cut(kind, premise, hypothesis, length):
    template = "near {premise} with {hypothesis} of {mask} river"
    task, tokenizer = cloze(kind, (("old near",), ("the",)), template, length)
    asked = task.questions(task.encode([Row((premise, hypothesis), None, 0, 1)], tokenizer))
    bare = task.questions(task.encode([Row(("", ""), None, 0, 1)], tokenizer))
    tokens, places = asked["tokens"].values, asked["positions"].values
    assert len(tokens) <= length
    assert (
        tokens[places[0] - 1 :].tolist()
        == bare["tokens"].values[bare["slot"].values[0] - 1 :].tolist()
    )
    assert tokens[:2].tolist() == bare["tokens"].values[:2].tolist()


def test_a_very_long_text_gives_way_and_a_short_one_stays():
    task, tokenizer = cloze("wordpiece", (("the",), ("of",)), "{premise} {hypothesis} {mask}", 12)
    encoded = task.encode([Row(("the " * 50_000, "of of"), "x", 0, 1)], tokenizer)
    words = tokenizer.hf_tokenizer.convert_ids_to_tokens(encoded["tokens"].values[1:-1].tolist())
    assert (words, encoded["cut"].values) == (["the"] * 7 + ["of", "of", "[MASK]"], 1)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text} is good", "has no {mask}"),
        ("{mask} {text} {mask}", "has 2 {mask}"),
        ("It was {mask}", "does not hold the input"),
        ("{text {mask}", "brace"),
        ("{premis} {mask}", 'Did you mean "premise"'),
        ("{text3} {mask}", "does not fill"),
        ("{text:upper} {mask}", "Choose from bare"),
        ("{text} the the the the the the the the the {mask}", "no room"),
    ],
)
def test_a_faulty_pattern_is_explained(template, message):
    def use():
        check_pattern(template)
        Pattern(template, PAIR).encode(
            [("a", "a")], Tokenizer(stock_tokenizer("wordpiece"), 12), [1]
        )

    with pytest.raises(UserError, match=message.replace("{", r"\{")):
        use()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["x=the"], 'no word for "y"'),
        (["x=the", "z=of"], 'has the label "z"'),
        (["x"], "Write a label, =, and its words"),
        (["x=The", "y=the"], "are the same"),
        (["x=你", "y=the"], "no tokens for"),
        (["x=*", "y=the,of"], "only with two"),
    ],
)
def test_faulty_words_are_explained(entries, message):
    with pytest.raises(UserError, match=message):
        cloze("wordpiece", parse_words(entries, LABELS))


def test_names_are_read_as_words_unless_they_are_codes():
    names = "Sci/Tech", "card_arrival", "lostCard", "体育", "0", "LABEL_1", "B", "class 3", "-1"
    words = [("Sci", "Tech"), ("card arrival",), ("lost Card",), ("体育",), *[()] * 5]
    assert list(map(label_phrases, names)) == words
