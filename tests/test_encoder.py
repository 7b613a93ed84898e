"""The word cache against the tokenizer itself, and where sentences are found to start."""

import functools
from unittest.mock import patch

import pytest
import texts
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from snugfit.data.corpus.encoder import Encoder, Rules
from snugfit.data.corpus.vocabulary import train_tokenizer
from snugfit.data.tokens import word_cache, word_tokenizer
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.data.tokens.word_tokenizer import WordTokenizer
from snugfit.data.tokens.words import is_word_by_word
from snugfit.jobs.preparation.tokenizers import open_tokenizer, rules_of
from snugfit.models.hub import locate

KINDS = "wordpiece", "bpe", "unigram"
AWKWARD = [
    *" \n\t\r\x0b\x1c\x00\x85\xa0\u2003\u3000\u200b\u180e\ufeff\u0301\u0600\u200d´ﬁΣİ你。.,'😀",  # noqa: RUF001
    *["  ", "\r\n", "'s", "kalo", "Mi", "12", "<mask>", "[SEP]", "</s>", "<extra_id_0>"],
]
DOCUMENTS = st.lists(
    st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), min_size=1).map("".join),
    max_size=4,
)
PROSE = (
    'Dr. Kalo met J. R. Mi in the U.S. on 3.5 days, e.g. Monday. "Why?" she asked. It rained!\n'
    "A heading\nThe end"
)


@functools.cache
def trained(kind):
    odd = "  ".join(AWKWARD) + "   \n\n  " * 9 + PROSE + "你好。再见。"
    sample = [" ".join(document) for document in texts.documents(50)] + [odd] * 20
    return train_tokenizer(sample, kind, 420, lowercase=False)[0].to_str()


@functools.cache
def encoder_of(backend):
    return Encoder(Rules(backend, False, 3)), tokenizers.Tokenizer.from_str(backend)


@functools.cache
def changed(kind, change):
    tokenizer = tokenizers.Tokenizer.from_str(trained(kind))
    UNPROVEN[kind, change](tokenizer)
    return tokenizer.to_str()


UNPROVEN = {
    ("wordpiece", "phrase"): lambda t: t.add_tokens(["kalo kalo"]),
    ("wordpiece", "replace"): lambda t: setattr(t, "normalizer", normalizers.Replace(". ", "")),
    ("bpe", "rstrip"): lambda t: t.add_tokens([tokenizers.AddedToken("Mi", rstrip=True)]),
    ("bpe", "prefix"): lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel()),
    ("unigram", "spaces"): lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.Metaspace()),
    ("unigram", "unsplit"): lambda t: setattr(t, "pre_tokenizer", None),
}


def assert_exact(backend, documents):
    ours, tokenizer = encoder_of(backend)
    tokenizer.no_truncation(), tokenizer.no_padding()
    rows = ours.encode([text.encode() for text in documents])
    expected = [[*tokenizer.encode(text, add_special_tokens=False).ids, 3] for text in documents]
    assert [row.tolist() for row in rows["tokens"].rows()] == expected
    for starts, tokens in zip(rows["sentences"].rows(), expected, strict=True):
        assert starts.tolist() == sorted({0, *starts.tolist()} - {len(tokens) - 1})


def assert_same_rows(stock, documents, max_length):
    """Returns whether the word cache was used."""
    ours, rows = WordTokenizer(stock, max_length), [(text,) for text in ["", *documents, ""]]
    with patch.object(word_tokenizer, "_FEWEST_ROWS", 2):
        found, expected = ours.encode(rows), Tokenizer(stock, max_length).encode(rows)
    assert list(found.columns) == list(expected.columns)
    for name, column in expected.columns.items():
        assert tiny.as_lists(found[name]) == tiny.as_lists(column)
        assert found[name].values.dtype == column.values.dtype
    return ours._words is not None and len(ours._words.marks) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_labelled_rows_get_the_same_ids_and_cuts_through_the_cache(kind):
    stock = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained(kind))
    )

    @given(DOCUMENTS)
    def on_any_text(documents):
        assert_same_rows(stock, documents, 12)

    on_any_text()
    assert assert_same_rows(stock, PROSE.split("."), 12)
    assert not assert_same_rows(stock, ["你好" * 40], 12)


def sentences(backend, text, by_line=False):
    ours, tokenizer = encoder_of(backend)
    rows = ours.encode([b"First one.", text.encode()], by_line)
    ids, starts = rows["tokens"].rows()[1][:-1].tolist(), rows["sentences"].rows()[1].tolist()
    parts = (ids[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))
    return ["".join(tokenizer.decode(part).split()) for part in parts]


@pytest.mark.parametrize("kind", KINDS)
@given(documents=DOCUMENTS)
def test_cached_words_give_the_tokenizers_ids(kind, documents):
    assert is_word_by_word(encoder_of(trained(kind))[1])
    assert_exact(trained(kind), documents)


@pytest.mark.parametrize(("kind", "change"), UNPROVEN)
@given(documents=DOCUMENTS)
def test_a_tokenizer_that_looks_across_words_gets_whole_documents(kind, change, documents):
    assert not is_word_by_word(encoder_of(changed(kind, change))[1])
    assert_exact(changed(kind, change), documents)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(word_cache, "_CACHE_BYTES", 20_000)
    encoder_of.cache_clear()
    for start in range(0, 1000, 100):
        assert_exact(trained("bpe"), [" ".join(texts.WORDS[start : start + 100]), "kalo mimi"])
        assert len(encoder_of(trained("bpe"))[0]._cache.marks) < 300


@pytest.mark.parametrize("backend", [*KINDS, ("bpe", "prefix"), ("wordpiece", "phrase")], ids=str)
def test_sentences_start_where_a_reader_would_say(backend):
    backend = trained(backend) if backend in KINDS else changed(*backend)
    first = "Dr.KalometJ.R.MiintheU.S.on3.5days,e.g.Monday."
    rest = ['"Why?"sheasked.', "Itrained!", "Aheading", "Theend"]
    assert sentences(backend, PROSE) == [first, *rest]
    assert sentences(backend, PROSE, by_line=True) == [first + "".join(rest[:2]), *rest[2:]]
    assert sentences(backend, "she met mi . it rained.") == ["shemetmi.", "itrained."]


def test_sentences_end_without_spaces_too():
    assert sentences(trained("wordpiece"), "你好。再见。") == ["你好。", "再见。"]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_the_same_text_gives_the_same_vocabulary(kind):
    assert trained.__wrapped__(kind) == trained(kind)


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "distilbert/distilroberta-base",
        "answerdotai/ModernBERT-base",
        "google-t5/t5-small",
    ],
)
def test_real_tokenizers_are_cached_and_exact(name, shared):
    stock = open_tokenizer(locate(name, weights=False))
    backend = rules_of(stock).backend
    assert is_word_by_word(stock.backend_tokenizer)
    given(DOCUMENTS)(lambda documents: assert_exact(backend, documents))()
    articles = (shared / "wikiextractor/doc/AA/wiki_00").read_text(encoding="utf-8").split("</doc>")
    rows = encoder_of(backend)[0].encode([text.encode() for text in articles])["tokens"].rows()
    assert [row[:-1].tolist() for row in rows] == texts.encoded(stock, articles)
    assert assert_same_rows(stock, [*AWKWARD, *articles[0].splitlines()], 64)
