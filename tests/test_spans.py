"""Gold tags and answers, fed back as a model's outputs, come out whole through every window."""

import functools

import made_up
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import UserError
from snugfit.core.examples import Ragged
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.models.hub import locate
from snugfit.models.loading import load_tokenizer
from snugfit.tasks.supervised.qa import QuestionAnswering
from snugfit.tasks.supervised.tag import Tag
from snugfit.tasks.supervised.tag_units import word_spans
from snugfit.tasks.supervised.windows import borders, windows

REAL = ("fast", "distilbert/distilroberta-base", "google-t5/t5-small")
FAMILIES = ["wordpiece", "bpe", "unigram", *(pytest.param(n, marks=pytest.mark.real) for n in REAL)]
WORD = st.sampled_from(made_up.ODD_WORDS + made_up.PLAIN_WORDS)
TAGS = ("O", "B-x", "I-x", "B-y", "I-y")


@functools.cache
def tokenizer(family, length):
    if family in REAL:
        return Tokenizer(load_tokenizer(locate(family, weights=False), None), length)
    return Tokenizer(made_up.tokenizer(family), length)


@given(st.integers(0, 200), st.integers(1, 40), st.none() | st.integers(0, 39))
def test_windows_cover_a_text_and_own_each_token_once(tokens, room, overlap):
    if overlap is not None and overlap >= room < tokens:
        with pytest.raises(UserError, match="--overlap"):
            windows(tokens, room, overlap)
        return
    cuts = windows(tokens, room, overlap)
    edges = borders(cuts)
    assert (edges[0], edges[-1], sorted(edges)) == (0, tokens, edges)
    for cut, start, stop in zip(cuts, edges, edges[1:], strict=False):
        assert cut.start <= start <= stop <= cut.stop <= cut.start + room


@pytest.mark.parametrize("family", FAMILIES)
@given(
    st.lists(
        st.lists(
            st.tuples(
                WORD | st.sampled_from(["\ufeff", "\u200b", "x" * 60]), st.sampled_from(TAGS)
            ),
            min_size=1,
            max_size=25,
        ),
        min_size=1,
        max_size=3,
    )
)
def test_gold_tags_come_back(family, sentences):
    task, limited = Tag(TAGS), tokenizer(family, 12)
    pairs = [tuple(zip(*sentence, strict=True)) for sentence in sentences]
    rows = [Row((" ".join(words),), tags, 0, 0, words=words) for words, tags in pairs]
    gold = task.encode(rows, limited)
    assert gold["tokens"].lengths.max() <= 12
    read = (
        np.repeat(gold["tokens"].offsets[:-1], gold["positions"].lengths) + gold["positions"].values
    )
    firsts = [ids[0] for words, _ in pairs for ids in limited.encode_words(words)]
    assert gold["tokens"].values[read].tolist() == firsts

    def run(_examples):
        return Ragged(np.eye(len(TAGS))[gold["tags"].values] - 1, gold["tags"].offsets)

    found = task.metrics(task.metric_state(rows, limited, run))
    assert (found["accuracy"], found["f1"]) == (1, any(gold["tags"].values))
    for row, prediction in zip(rows, task.predict(rows, limited, run), strict=True):
        assert (*prediction["words"], *prediction["tags"]) == row.words + row.label
        assert all(row.texts[0][e["start"] : e["end"]] == e["text"] for e in prediction["entities"])


@pytest.mark.parametrize("family", FAMILIES)
def test_words_are_encoded_as_they_stand_in_a_sentence(family):
    stock, words = tokenizer(family, 99).hf_tokenizer, ["the", "river", "Zürich", "kalo"]
    ids = [id for word in tokenizer(family, 99).encode_words(words) for id in word]
    assert stock.encode(" ".join(["a", *words]), add_special_tokens=False)[-len(ids) :] == ids


def test_raw_text_is_cut_into_words_as_corpora_are():
    text = " @ann's cafe\u0301,  3.5 km (https://a.b/c?d=1). हिन्दी 你好👨\u200d👩\u200d👧"
    words = [text[start:end] for start, end in word_spans(Row((text,), None, 0, 0))]
    expected = "@ann 's cafe\u0301 , 3.5 km ( https://a.b/c?d=1 ) . हिन्दी 你 好 👨\u200d👩\u200d👧"
    assert words == expected.split()


def answering(task, rows, limited, null=10.0):
    """Outputs that point where training would, and less surely at "not here"."""
    gold = task.encode(rows, limited)
    logits, spans = np.zeros((gold.tokens, 2), np.float32), gold["span"].values.reshape(-1, 2)
    sureness = np.where(spans.any(1), 10.0, null)[:, None]
    logits[gold["tokens"].offsets[:-1, None] + spans, [0, 1]] = sureness
    assert gold["tokens"].lengths.max() <= limited.max_length
    return lambda _examples: Ragged(logits, gold["tokens"].offsets)


@pytest.mark.parametrize("family", FAMILIES)
@given(
    words=st.lists(st.tuples(WORD, st.sampled_from([" ", "  ", "\n"])), min_size=1, max_size=40),
    place=st.integers(0, 39),
    size=st.integers(0, 2),
    question=st.sampled_from(["a", "", "the " * 200]),
)
def test_gold_answers_come_back_as_slices(family, words, place, size, question):
    place, pieces = place % len(words), ["".join(pair) for pair in words]
    context, start = "".join(pieces), len("".join(pieces[:place]))
    answer = "".join(pieces[place : place + size]).strip()
    rows = [Row((question, context), ((answer, start),) * bool(size), 0, 0)]
    task, limited = QuestionAnswering(40, 0.0, 40), tokenizer(family, 100)
    run = answering(task, rows, limited)
    (prediction,) = task.predict(rows, limited, run)
    assert prediction["answer"] == answer == context[prediction["start"] : prediction["end"]]
    assert not size or prediction["start"] == start
    found = task.metrics(task.metric_state(rows, limited, run))
    assert (found["exact_match"], found["f1"]) == (1, 1)


def test_the_no_answer_threshold_is_tuned():
    rows = [Row(("a", "kalo river"), label, 0, 0) for label in ((("river", 5),), ())]
    task, limited = QuestionAnswering(no_answer_threshold=0.0), tokenizer("wordpiece", 30)
    state = task.metric_state(rows, limited, answering(task, rows, limited, null=-1.0))
    assert task.metrics(state)["f1"] == 0.5
    assert task.tuned(state).no_answer_threshold == -2.05
    assert task.tuned(state).metrics(state)["f1"] == 1
