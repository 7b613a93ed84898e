"""Windows, masks, pairs and spans: their statistics, and that they lose nothing."""

import numpy as np
import pytest
import texts
from hypothesis import given
from hypothesis import strategies as st

from snugfit.core.examples import Examples, Ragged
from snugfit.core.seeds import row_keys
from snugfit.data.corpus.windows import Windows, hold_out
from snugfit.data.tokens.plan import BatchPlan
from snugfit.tasks.pretraining.masking import Masking
from snugfit.tasks.pretraining.objectives import Objective
from snugfit.tasks.pretraining.spans import Corruption
from snugfit.tasks.pretraining.vocabulary import Vocabulary

TOKENIZER = texts.tokenizer(sentinels=True)
VOCABULARY = Vocabulary.of(TOKENIZER)
CLS, SEP, MASK = 2, 3, 4


def keys(rows, seed=0):
    return row_keys(seed, np.arange(len(rows)))


def prose(count, length):
    ids = texts.encoded(
        TOKENIZER, [" ".join(d) for d in texts.documents(count, sentences=(40, 40))]
    )
    return VOCABULARY.frame(Ragged.from_rows([row[: length - 2] for row in ids], np.int32))


def unmasked(examples):
    rows = [row.copy() for row in examples["tokens"].rows()]
    for row, places, targets in zip(
        rows, examples["positions"].rows(), examples["targets"].rows(), strict=True
    ):
        row[places] = targets
    return rows


def uncorrupted(examples, vocabulary=VOCABULARY):
    """Put each span back in the place of its sentinel."""
    rows = []
    for tokens, targets in zip(examples["tokens"].rows(), examples["targets"].rows(), strict=True):
        assert (tokens[0], tokens[-1], targets[-1]) == (CLS, SEP, SEP)
        spans = {}
        for token in targets[:-1].tolist():
            if token in vocabulary.sentinels:
                span = spans[token] = []
            else:
                span.append(token)
        assert tuple(spans) == vocabulary.sentinels[: len(spans)]
        assert all(spans.values())
        rows.append([x for token in tokens[1:-1].tolist() for x in spans.pop(token, [token])])
        assert not spans
    return rows


@pytest.mark.parametrize(("rate", "count"), [(0.15, 19), (0.4, 51), (0.001, 1)])
def test_masks_have_berts_statistics(rate, count):
    tokens = Ragged.join([prose(50, 128)] * (20 if rate > 0.1 else 400))
    masked = Masking(VOCABULARY, rate).apply(Examples({"tokens": tokens}), keys(tokens))
    assert set(masked["targets"].lengths) == {count}
    assert np.array_equal(np.concatenate(unmasked(masked)), tokens.values)
    places = masked["positions"].values.reshape(-1, count)
    assert (np.diff(places) > 0).all()
    # About 20,000 targets or more, so each share is good to a few times 0.003.
    shown = np.take_along_axis(masked["tokens"].values.reshape(-1, 128), places, 1).ravel()
    kept = shown == masked["targets"].values
    assert [np.mean(shown == MASK), kept.mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    assert len(set(shown[~kept])) == len(VOCABULARY)
    chosen = np.bincount(places.ravel(), minlength=128) / places.size * 126
    assert chosen[0] == chosen[-1] == 0
    assert chosen[1:-1] == pytest.approx(1, abs=0.35)


def test_whole_words_are_masked_together_up_to_the_count():
    tokens = prose(200, 128)
    masked = Masking(VOCABULARY, whole_word=True).apply(Examples({"tokens": tokens}), keys(tokens))
    assert set(masked["targets"].lengths) == {19}
    inner = 0
    for row, places in zip(tokens.rows(), masked["positions"].rows(), strict=True):
        for place, name in enumerate(TOKENIZER.convert_ids_to_tokens(row.tolist())):
            if name.startswith("##"):
                assert (place in places) == (place - 1 in places)
                inner += place in places
    assert inner > 200


@given(
    rows=st.lists(st.lists(st.integers(0, 30), max_size=40), min_size=1, max_size=5),
    rate=st.floats(0.01, 0.99),
    whole_word=st.booleans(),
)
def test_a_row_with_any_text_has_a_target_whatever_its_neighbours(rows, rate, whole_word):
    tokens = VOCABULARY.frame(Ragged.from_rows(rows, np.int32))
    masking, examples = Masking(VOCABULARY, rate, whole_word, most=6), Examples({"tokens": tokens})
    masked = masking.apply(examples, keys(rows))
    assert not VOCABULARY.is_special[masked["targets"].values].any()
    for index, row in enumerate(rows):
        has_text = not VOCABULARY.is_special[row].all()
        assert has_text <= masked["targets"].lengths[index] <= 6
        alone = masking.apply(examples.take(np.array([index])), keys(rows)[[index]])
        assert np.array_equal(alone["tokens"].values, masked["tokens"].rows()[index])


@given(
    rows=st.lists(st.lists(st.integers(3, 60), min_size=1, max_size=300), min_size=1, max_size=4),
    rate=st.floats(0.01, 0.99),
    span_length=st.floats(1, 30),
    seed=st.integers(0, 9),
)
def test_span_corruption_can_be_undone(rows, rate, span_length, seed):
    corruption = Corruption(VOCABULARY, rate, span_length)
    examples = corruption.apply(Ragged.from_rows(rows, np.int32), keys(rows, seed))
    assert uncorrupted(examples) == rows


@pytest.mark.parametrize(("length", "text", "target"), [(512, 568, 114), (128, 141, 29)])
def test_spans_have_t5s_sizes(length, text, target):
    corruption = Corruption(Vocabulary(**vars(VOCABULARY) | {"opening": ()}))
    assert corruption.text_tokens(length) == text
    rows = Ragged.from_rows([[9] * text] * 3, np.int32)
    examples = corruption.apply(rows, keys(rows))
    assert (set(examples["tokens"].lengths), set(examples["targets"].lengths)) == (
        {length},
        {target},
    )


def test_every_way_to_place_the_spans_is_as_likely():
    rows = Ragged.from_rows([range(10, 18)] * 9000, np.int32)
    tokens = Corruption(VOCABULARY, 0.5, 2).apply(rows, keys(rows))["tokens"]
    _, counts = np.unique(tokens.values.reshape(9000, -1), axis=0, return_counts=True)
    assert counts == pytest.approx([1000] * 9, abs=100)  # 3 ways for the kept by 3 for the hidden


@pytest.mark.parametrize("name", ["mlm", "mlm+sop", "span"])
@pytest.mark.parametrize("length", [8, 50])
def test_every_token_comes_once_an_epoch_or_is_held_out(name, length, numbered):
    corpus, tokenizer, document_of, _ = numbered
    sentinels = tuple(range(10**6, 10**6 + 100))
    vocabulary = Vocabulary(**vars(Vocabulary.of(tokenizer)) | {"sentinels": sentinels})
    objective = Objective(name, vocabulary)
    train, held = (objective.over(corpus, spans, length) for spans in hold_out(corpus, 0.1))

    def text(examples):
        assert examples["tokens"].lengths.max() <= length
        rows = uncorrupted(examples, vocabulary) if name == "span" else unmasked(examples)
        return [token for row in rows for token in row if token not in (CLS, SEP)]

    held_out = [token for chunk in held.chunks() for token in text(chunk)]
    assert len(held_out) == pytest.approx(0.1 * corpus.tokens, rel=0.02)
    plan, epochs = BatchPlan(train.rows, 37, seed=0), [[], []]
    for start in range(0, 2 * train.rows, 37):
        for epoch, rows in plan.stretch(start, min(start + 37, 2 * train.rows)):
            epochs[epoch] += text(train.take(rows, epoch))
    assert epochs[0] != epochs[1]
    for seen in epochs:
        assert sorted(seen + held_out) == np.flatnonzero(document_of >= 0).tolist()


@pytest.mark.parametrize("name", ["mlm+nsp", "mlm+sop"])
def test_pairs_have_berts_statistics(name, numbered):
    corpus, tokenizer, document_of, sentence_of = numbered
    feed = Objective(name, Vocabulary.of(tokenizer)).over(corpus, hold_out(corpus, 0)[0], 64)
    examples = Examples.join([feed.take(np.arange(feed.rows), seed) for seed in range(12)])
    labels, sizes, whole = examples["pair"].values, [[], []], [[], []]
    assert labels.mean() == pytest.approx(0.5, abs=0.04)
    assert examples["tokens"].lengths.max() <= 64
    for row, segments, label in zip(
        unmasked(examples), examples["segments"].rows(), labels, strict=True
    ):
        first, second = row[segments == 0], row[segments == 1]
        assert (first[0], first[-1], second[-1]) == (CLS, SEP, SEP)
        first, second = first[1:-1], second[:-1]
        if name == "mlm+sop" and label:
            first, second = second, first
        runs_on = name == "mlm+sop" or not label
        assert (second[0] == first[-1] + 1) == runs_on
        assert (document_of[second[0]] == document_of[first[-1]]) == runs_on
        sizes[label].append(len(second))
        whole[label].append(sentence_of[second[0]] != sentence_of[second[0] - 1])
    # Neither its length nor how it starts gives the label away.
    assert np.mean(sizes[1]) == pytest.approx(np.mean(sizes[0]), rel=0.1)
    assert min(map(np.mean, whole)) > 0.97


def test_a_random_segment_is_never_held_out_text(numbered):
    corpus, tokenizer, _, _ = numbered
    objective = Objective("mlm+nsp", Vocabulary.of(tokenizer))
    train, held = (objective.over(corpus, spans, 32) for spans in hold_out(corpus, 0.5))
    seen = [set(np.concatenate(unmasked(next(feed.chunks())))) for feed in (train, held)]
    assert seen[0] & seen[1] == {CLS, SEP}


@given(
    sizes=st.lists(st.integers(1, 30_000), min_size=1, max_size=6).map(np.array),
    share=st.floats(0, 0.9),
    size=st.integers(3, 3000),
)
def test_windows_tile_any_shards(sizes, share, size):
    corpus = type("Sizes", (), {"sizes": sizes})
    uses = [np.zeros(places, int) for places in sizes]
    for spans in hold_out(corpus, share):
        windows = Windows(corpus, spans, size)
        found = windows.find(np.arange(len(windows)))
        for shard, start, end in zip(*vars(found).values(), strict=True):
            assert 0 < end - start <= size
            uses[shard][start:end] += 1
    assert (np.concatenate(uses) == 1).all()
