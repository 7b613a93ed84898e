"""Entities as character spans: read, checked against the text, learnt and given back."""

import itertools
import json

import made_up
import numpy as np
import pandas as pd
import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit import UserError
from snugfit.core.examples import Ragged
from snugfit.data.dataset.source import open_source
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row
from snugfit.data.schema.spans import Span, checked, without_overlaps
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.supervised.tag import Tag, viterbi
from snugfit.tasks.supervised.tag_units import units_of

TEXTS = "Ada left Lyon.", "It rains all day."
TAGS = ("O", "B-x", "I-x", "B-y", "I-y")


@pytest.mark.parametrize(
    "cell",
    [
        lambda spans: [[str(start), str(end), label] for start, end, label in spans],
        lambda spans: [{"start": a, "end": b, "label": label} for a, b, label in spans],
        lambda spans: [{"begin": float(a), "end": b, "type": label} for a, b, label in spans],
        lambda spans: {k: [s[n] for s in spans] for n, k in enumerate(("start", "end", "label"))},
    ],
)
def test_spans_are_found_in_any_table(cell, save, tmp_path):
    cells = cell([(9, 13, "LOC"), (0, 3, "PER")]), cell([])
    records = [{"id": n, "body": TEXTS[n], "marks": cells[n]} for n in (0, 1)]
    frame, path = pd.DataFrame(records), tmp_path / "a.parquet"
    frame.to_parquet(path)
    for form in records, save(frame.to_csv(index=False)), path, pd.read_parquet(path):
        source = open_source(form, Columns())
        found = [(*row.texts, row.label, row.offsets) for row in source.rows()]
        assert found == [(TEXTS[0], ("B-PER", "B-LOC"), ((0, 3), (9, 13))), (TEXTS[1], (), ())]


def test_a_span_without_a_label_is_refused_by_row():
    rows = [{"text": TEXTS[0], "spans": spans} for spans in ([[0, 3, "PER"]], [[0, 3]])]
    with pytest.raises(UserError, match=r"row 2: the span .* needs a start, an end and a label"):
        list(open_source(rows, Columns()).rows())


@pytest.mark.parametrize(
    ("text", "span", "found", "notes"),
    [
        ("to  Lyon now", (2, 9), "Lyon", ()),
        ("😀 to Lyon now", (5, 9), "Lyon", ()),
        ("😀 to Lyon now", (6, 10), "Lyon", ("recounted",)),
        ("😀 Lyoner", (2, 6), "Lyon", ()),
        ("😀去北京了", (3, 5, "北京"), "北京", ("recounted",)),
        ("to\r\nLyon", (3, 7), "Lyon", ("recounted",)),
        ("to Lyon now", (3, 6, "Lyon"), "Lyon", ("shifted",)),
        ("to Lyon now", (3, 7, "Oslo"), None, ("astray",)),
        ("to Lyon", (3, 80), None, ("astray",)),
        ("to Lyon", (-4, 7), None, ("astray",)),
        ("to Lyon", (2, 3), None, ("astray",)),
    ],
)
def test_offsets_are_checked_against_the_text(text, span, found, notes):
    result = checked(text, [Span(*span[:2], "x", *span[2:])])
    assert [text[each.start : each.end] for each in result.spans] == [found] * bool(found)
    assert result.notes == notes


@given(st.sets(st.tuples(st.integers(0, 20), st.integers(1, 8))))
def test_the_longest_of_overlapping_spans_are_kept(pairs):
    spans, kept = [Span(start, start + size, "x") for start, size in pairs], []
    for span in sorted(spans, key=lambda span: (span.start - span.end, span.start)):
        kept += [span] * all(span.end <= x.start or x.end <= span.start for x in kept)
    assert without_overlaps(spans) == sorted(kept)


def gold_run(task, rows, limited):
    tags = task.encode(rows, limited)["tags"]
    return lambda _examples: Ragged(np.eye(len(TAGS))[tags.values] - 1, tags.offsets)


@pytest.mark.parametrize("family", ["wordpiece", "bpe", "unigram"])
@given(
    pieces=st.lists(st.sampled_from([*made_up.ODD_WORDS, *made_up.PLAIN_WORDS, " ", " \n"])),
    cuts=st.sets(st.integers(0, 40)),
)
def test_gold_spans_come_back_through_every_window(family, pieces, cuts):
    task, limited = Tag(TAGS, by_token=True), Tokenizer(made_up.tokenizer(family), 12)
    text = "".join(pieces) + " a"
    units = units_of([Row((text,), None, 0, 0)], limited, by_token=True)[0].offsets
    edges = sorted(cut for cut in cuts if cut <= len(units))
    offsets = [(units[a][0], units[b - 1][1]) for a, b in itertools.pairwise(edges) if a % 3]
    rows = [Row((text,), tuple(TAGS[1 + a % 2 * 2] for a, _ in offsets), 0, 0, offsets=offsets)]
    run = gold_run(task, rows, limited)
    (found,) = task.predict(rows, limited, run)
    assert [(e["start"], e["end"]) for e in found["entities"]] == offsets
    assert all(e["text"] == text[e["start"] : e["end"]].strip() for e in found["entities"])
    assert "".join(found["words"]).split() == ["".join(text.split())]
    assert task.metrics(task.metric_state(rows, limited, run))["f1"] == bool(offsets)


def test_a_span_that_cannot_be_expressed_is_missed():
    task, limited = Tag(TAGS, by_token=True), Tokenizer(made_up.tokenizer("wordpiece"), 30)
    # The first is whole, the second ends inside a token, and the last lies within the third.
    offsets = (0, 1), (2, 4), (6, 10), (9, 10)
    rows = [Row(("a 😀😀😀 of a",), ("B-x",) * 4, 0, 7, offsets=offsets)]
    state = task.metric_state(rows, limited, gold_run(task, rows, limited))
    assert task.metrics(state)["recall"] == 0.5
    assert (state["misfits"].count, state["misfits"].first) == (1, [(0, 7, "😀😀")])


@pytest.mark.parametrize("seed", range(5))
def test_viterbi_finds_the_best_valid_path(seed):
    moves, outputs = Tag(TAGS)._moves, np.random.default_rng(seed).normal(size=(4, len(TAGS)))

    def score(path):
        tags = ["O", *(TAGS[n] for n in path)]
        is_valid = all(b[0] != "I" or a[2:] == b[2:] for a, b in itertools.pairwise(tags))
        return is_valid, outputs[range(4), path].sum()

    best = max(itertools.product(range(len(TAGS)), repeat=4), key=score)
    assert tuple(viterbi(outputs, moves[-1], moves[:-1])) == best


@pytest.fixture(scope="module")
def pieces(base, tmp_path_factory):
    """The tiny model, with a tokenizer that has word pieces and Chinese characters."""
    folder = tmp_path_factory.mktemp("pieces")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "to", "we", "go", "lyon", "os", "##lo"]
    words += ["##er", *"我们在去北京上海住"]
    transformers.AutoModel.from_pretrained(base).save_pretrained(folder)
    transformers.BertTokenizer(vocab={x: n for n, x in enumerate(words)}).save_pretrained(folder)
    return folder


def test_spans_through_every_command(pieces, train, cli, save, tmp_path):
    marked = "We go to |Lyon|", "go  |Oslo|er", "|Lyon|er we", "我们在|北京|住", "去|上海|", "we go"
    rows = [
        {"text": x.replace("|", ""), "spans": [[x.find("|"), x.rfind("|") - 1, "LOC"]] * ("|" in x)}
        for x in marked
    ]
    path, run = save("\n".join(map(json.dumps, rows)), "a.jsonl"), tmp_path / "run"
    result = train(path, model=pieces, eval=rows, epochs=40, eval_every=40, dropout=0)
    assert (result["task"], result["metrics"]["f1"]) == ("tag", 1)
    assert "北京" in (run / "report.html").read_text("utf-8")
    found = snugfit.predict(run, path)
    spans = [[[e["start"], e["end"], e["label"]] for e in each["entities"]] for each in found]
    assert spans == [row["spans"] for row in rows]
    assert (found[1]["words"], found[1]["tags"]) == (["go", "Oslo", "er"], ["O", "B-LOC", "O"])
    tagged = [{"tokens": ["go", "Lyon"], "tags": ["O", "S-LOC"]}]
    assert snugfit.evaluate(run, tagged)["metrics"]["f1"] == 1
    for suffix in ("csv", "parquet"):
        cli("convert", path, "--out", copy := tmp_path / f"copy.{suffix}")
        assert cli("convert", copy).stdout == cli("convert", path).stdout != ""


def test_check_counts_entities_and_shows_each_fault(pieces):
    cells = [[0, 4, "LOC"]], [[0, 3, "LOC"]], [[0, 7, "ORG"], [0, 4, "LOC"]], [[5, 99, "LOC"]]
    rows = [{"text": "Lyon we" + " go" * n, "label": cell} for n, cell in enumerate(cells)]
    found = snugfit.check(rows, model=pieces, eval_share=0)
    assert (found["rows"], found["entities"]) == (4, {"LOC": 3, "ORG": 1})
    assert [warning.split(". ")[0] for warning in found["warnings"]] == [
        "Left out 1 span whose offsets miss the text: the data, row 4.",
        "Found 1 span overlapping another: the data, row 3",
        'The model\'s tokens do not fit 1 span: "Lyo" in the data, row 2',
    ]
    assert snugfit.check(rows, model=pieces, label_map="ORG=O")["entities"] == {"LOC": 3}


CHINESE = [
    {"tokens": words, "tags": ["B-LOC" if x in ("北京", "上海") else "O" for x in words]}
    for words in map(str.split, ("我们 在 北京 住", "去 上海", "我们 去 北京", "在 上海 住"))
]


def test_a_run_that_began_on_first_tokens_ends_on_them(pieces, train, stop_at, tmp_path):
    options = {"model": pieces, "eval_share": 0, "epochs": 3, "checkpoint_every": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
        patch.setattr("snugfit.data.dataset.survey.DatasetStats.is_tagged_by_token", False)
        train(CHINESE, out="whole", **options)
        with stop_at(2):
            train(CHINESE, **options)
    manifest = tmp_path / "run/snugfit.json"
    manifest.write_text(manifest.read_text("utf-8").replace('"auto": false,', ""), "utf-8")
    assert train(CHINESE, **options)["resumed_from_step"] == 1
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_model_of_chinese_words_tags_raw_text(pieces, train, tmp_path):
    rows = CHINESE
    assert snugfit.check(rows, model=pieces)["entities"] == {"LOC": 4}
    train(rows, model=pieces, eval_share=0, epochs=40, dropout=0)
    raw, cut = snugfit.load(tmp_path / "run").predict(["我们在北京住", rows[0]["tokens"]])
    assert [(e["text"], e["start"]) for e in raw["entities"]] == [("北京", 3)]
    assert cut["tags"] == rows[0]["tags"]


def test_a_list_beside_the_text_is_not_taken_for_its_words():
    rows = [{"text": TEXTS[0], "topics": ["a", "b"], "label": [[0, 3, "PER"]]}]
    source = open_source(rows, Columns(), Columns(("tokens",), "tags"), task="tag", labelled=False)
    assert source.columns == Columns(("text",))


def test_train_warns_of_spans_that_do_not_fit(pieces, train):
    rows = [{"text": "Lyon we", "label": [[0, 3, "LOC"]]}]
    warnings = train(rows, model=pieces, eval_share=0, max_steps=1)["warnings"]
    assert any('do not fit 1 span: "Lyo" in the data, row 1' in each for each in warnings)
