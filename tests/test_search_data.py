"""Search data: its columns, its split, mined negatives, and the ranking measures."""

import numpy as np
import pytest
import pytrec_eval
import search_data
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.data.dataset.judgements import grouped
from snugfit.data.schema.rows import Row
from snugfit.jobs.finetune.rows import checked_rows, open_training_data
from snugfit.jobs.inference.mining import with_negatives
from snugfit.jobs.inference.retrieval import best, bm25
from snugfit.jobs.options import ConvertOptions
from snugfit.tasks.metrics.ranking import ranking_scores


def read(data, **options):
    settings = ConvertOptions(**options)
    return checked_rows(open_training_data(data, settings), None, settings)


def table(header, count=30):
    """A CSV file. Each column is NAME:KIND, with a kind's first letter.

    Those are query, keyword, passage, grade, fraction, class and id.
    """
    names, kinds = zip(*(column.split(":") for column in header.split(",")), strict=True)
    cells = {"q": "what is thing {0}", "k": "thing{0}", "p": "it is number {0}, place {1} of all"}
    cells |= {"g": "{2}", "c": "kind{2}", "i": "{0}", "f": "{0}.5"}
    rows = [[cells[k].format(n, at, n % 2) for at, k in enumerate(kinds)] for n in range(count)]
    lines = [names] * any(names) + rows
    return "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)


@pytest.mark.parametrize(
    ("header", "options", "task", "text", "label"),
    [
        ("query:q,passage:p", {}, "embed", "query passage", None),
        ("query:k,passage:p", {}, "embed", "query passage", None),
        (
            "id:i,Positive:p,Anchor:q,neg_1:p,neg_2:p",
            {},
            "embed",
            "Anchor Positive neg_1 neg_2",
            None,
        ),
        ("qtext:q,label:g,atext:p", {}, "rank", "qtext atext", "label"),
        (
            "query:q,positive_passage:p,hard_neg:p",
            {},
            "embed",
            "query positive_passage hard_neg",
            None,
        ),
        ("anchor:q,pos:p,neg:p,score:f", {"task": "embed"}, "embed", "anchor pos neg", None),
        ("anchor:q,pos:p,neg:p,label:g", {"task": "embed"}, "embed", "anchor pos neg", "label"),
        (
            "premise:q,hypothesis:p,y:g",
            {"task": "rank", "label": "y"},
            "rank",
            "premise hypothesis",
            "y",
        ),
        # Files that another task takes are left to it.
        ("query:q,passage:p,label:g", {}, "classify", "query passage", "label"),
        ("question:q,answer:p", {}, "seq2seq", "question", "answer"),
        ("question:q,answer:p,category:c", {"task": "embed"}, "embed", "question answer", None),
        ("a:q,b:p,c:p", {"task": "embed", "text": ("a",), "label": "c"}, "embed", "a c", None),
        ("question1:q,question2:p", {"task": "embed"}, "embed", "question1 question2", None),
        ("title:k,body:p", {"task": "embed"}, "embed", "title body", None),
        ("text:p,intent:c", {"task": "embed"}, "embed", "text", "intent"),
        ("question:q,intent:c", {"task": "embed"}, "embed", "question", "intent"),
        (":q,:p,:g", {"task": "rank"}, "rank", "1 2", "3"),
    ],
)
def test_columns_are_found(header, options, task, text, label, save):
    source = read(save(table(header)), **options).source
    assert (source.task, " ".join(source.columns.text), source.columns.label) == (task, text, label)


@pytest.mark.parametrize(
    ("header", "task", "message"),
    [
        ("sentence1:q,sentence2:p", "auto", "found no label column"),
        ("a:q,b:p,c:p", "embed", "could be any of"),
        ("premise:q,hypothesis:p,label:g", "embed", "0 usually means entailment"),
        ("query-id:i,corpus-id:k,score:g", "embed", "ids of queries and passages"),
        ("text:p", "embed", "needs a query and a passage"),
        ("text:p,label:c", "rank", "needs a query and a passage"),
        ("query:q,passage:p,label:c", "rank", 'line 2: "kind0" does not say how relevant'),
    ],
)
def test_unclear_columns_are_refused(header, task, message, save):
    with pytest.raises(snugfit.UserError, match=message):
        read(save(table(header)), task=task)


@pytest.mark.parametrize(
    "cells",
    [
        {"pos": ["A b's", "[1]"], "neg": ["c"]},
        {"pos": """["A b's" '[1]']""", "neg": "['c']"},  # as numpy and pandas write lists to CSV
        {
            "positive_ctxs": [{"title": "A", "text": "b's"}, "[1]"],
            "negative_ctxs": [{"text": "c"}],
        },
        {"docs": ["A b's", "", "[1]", "c"], "labels": [1, 0, True, 0]},
        {"passages": ["A b's", "[1]", "c"], "label": ["entailment", "Duplicate", "not duplicate"]},
    ],
    ids=str,
)
def test_lists_of_passages_are_read_in_each_usual_layout(cells):
    (row,) = read([{"query": "q"} | cells], task="rank")
    assert row[:2] == (("q", "A b's", "[1]", "c"), (1, 1, 0))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"docs": ["a", "b"], "labels": [1]}, "row 1: there are 2 passages and 1 grades"),
        ({"pos": [{"body": "a"}]}, 'row 1: a passage has only "body"'),
    ],
)
def test_a_faulty_list_is_refused(cells, message):
    with pytest.raises(snugfit.UserError, match=message):
        read([{"query": "q"} | cells], task="rank")


def test_a_passage_in_brackets_is_no_list():
    texts = ["[1]", "[citation needed]", '{"text": "a"}']
    rows = read([{"query": "q", "passage": text} for text in texts], task="embed")
    assert [row.texts[1] for row in rows] == texts


def test_lists_are_read_and_faults_are_counted(base, said):
    data = [{"query": f"q{n}", "pos": ["a", f"b{n}"], "neg": ["c", ""]} for n in range(3)]
    rows = read([*data, data[0] | {"query": " "}, data[0] | {"pos": []}])
    assert [row[:2] for row in rows][1:] == [
        ((f"q{n}", "a", f"b{n}", "c"), (1, 1, 0)) for n in (1, 2)
    ]
    assert "Left out 2 rows with an empty text on one side" in said()

    judged = [*search_data.rows("judged", 9), {"query": "a", "passage": "a " * 300, "label": "no"}]
    warnings = snugfit.check(judged, task="rank", model=base, eval_share=0)["warnings"]
    assert "1 of the 10 queries" in warnings[0]
    assert "Cut 1 of 19" in warnings[1]


def test_a_query_stays_on_one_side_of_the_split():
    data = [{"query": f"q{n % 40}", "passage": f"p{n}"} for n in range(200)]
    train, held_out = ({r.texts[0] for r in side} for side in read(data, task="embed").split(0.2))
    assert (len(train), len(held_out), train & held_out) == (32, 8, set())


def test_stray_spaces_and_split_accents_make_no_other_query_or_passage():
    forms = "é {}", " é  {}\n", "e\u0301\u00a0{}"
    data = [{"query": x.format(n), "passage": x.format(-n)} for x in forms for n in range(1, 21)]
    sides = read(data, task="embed").split(0.2)
    assert not set.intersection(*({row.texts[0].split()[1] for row in side} for side in sides))
    with grouped(Row(tuple(row.values()), (1.0,), 0, 0) for row in data) as found:
        assert [len(query.keys) for query in found.judged()] == [1] * 20
        assert [len(query.label) for query in found.queries()] == [3] * 20
    rows = [Row((query, text), (1.0,), 0, 0) for query, text in (("a", "a b"), ("b", "a  b "))]
    assert list(with_negatives(rows, lambda _: 1)) == rows


def test_mining_takes_the_nearest_passages_that_are_not_a_querys_own():
    pairs = [("red fox", "a red fox"), ("red fox", "fox"), ("hen", "red hen"), ("cow", "a cow")]
    with grouped(Row(pair, (1.0,), 0, 0) for pair in pairs) as data:
        mined = {row.texts[0]: row for row in with_negatives(data.queries(), lambda _: 1)}
    assert (mined["red fox"].texts[3:], mined["red fox"].label) == (("red hen",), (1, 1, 0))
    classes = {"red fox": "a", "a fox": "a", "fox cub": "a", "red hen": "b", "a hen": "b", "x": "c"}
    with grouped(Row((text,), (name,), 0, 0) for text, name in classes.items()) as data:
        rows = list(with_negatives(data.queries(), lambda _: 1))
    assert len(rows) == 5
    assert all(row.label == tuple(map(classes.get, row.texts)) for row in rows)
    assert all(own == partner != negative for own, partner, negative in (r.label for r in rows))


def test_bm25_reads_scripts_without_spaces_and_queries_without_words():
    scores = bm25(["今天天气很好", "我喜欢猫", "!"])
    assert (scores("小猫").argmax(), scores("?").any()) == (1, False)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40).filter(any), st.integers(1, 40))
def test_the_measures_are_those_of_trec_eval(grades, depth):
    def theirs(measure, count):
        run = {"q": {str(n): float(-n) for n in range(min(count, depth, len(grades)))}}
        judged = {"q": {str(n): grade for n, grade in enumerate(grades)}}
        return pytrec_eval.RelevanceEvaluator(judged, {measure}).evaluate(run)["q"][measure]

    names = {"ndcg_10": "ndcg_cut_10", "recall_10": "recall_10", "map": "map"}
    wanted = {ours: theirs(name, depth) for ours, name in names.items()}
    wanted["mrr_10"] = theirs("recip_rank", 10)
    assert ranking_scores(np.array(grades[:depth]), np.array(grades)) == pytest.approx(wanted)


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(1, 9))
def test_a_tie_goes_to_the_earlier_passage(scores, count):
    hits = best(np.arange(len(scores)), np.array(scores, float), count)
    assert hits.numbers.tolist() == sorted(range(len(scores)), key=lambda n: -scores[n])[:count]
