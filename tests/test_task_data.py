"""Which task a file poses, and the rows that it holds."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import UserError, read_table
from snugfit.data.dataset.source import open_source
from snugfit.data.dataset.splits import scoring_split, training_split
from snugfit.data.schema.cells import answer_start
from snugfit.data.schema.columns import Columns
from snugfit.jobs.finetune.rows import checked_rows
from snugfit.jobs.options import EvaluateOptions


def read(data, task="auto", label=None):
    source = open_source(data, Columns(label=label), task=task)
    return source.task, [(row.words or row.texts, row.label) for row in source.rows()]


def labelled(data, task="auto"):
    return checked_rows(open_source(data, Columns(), task=task), None, EvaluateOptions())


SENTENCES = [
    (("#", "Ann", "Lee", "said", '"'), ("O", "B-PER", "I-PER", "O", "O")),
    (("#rome", "is", "1"), ("B-LOC", "O", "O")),
    (("Bo", ",", "yes"), ("B-PER", "O", "O")),
]


@pytest.mark.parametrize(
    ("line", "gap", "top"),
    [
        ("{word}\t{tag}", "", ""),
        ("{word}\t{tag}", "\t", "token\ttag\n"),
        ("{word}   {tag} \r", "\r", "# sent_id = 1\n"),
        ("{tag} \t{word}", " ", ""),
        ("{word} NN B-NP {tag}", "", "-DOCSTART- -X- -X- O\n\n"),
        ("{number}\t{word}\t{tag}\tO", "", "#\thttp://a.b\t[2009]\n"),
        ("{word} {tag} NN", "\n", "# a few words of comment\n"),
    ],
)
def test_conll_columns_are_found_wherever_they_are(save, line, gap, top):
    blocks = [
        "".join(
            line.format(word=word, tag=tag, number=number) + "\n"
            for number, (word, tag) in enumerate(zip(*sentence, strict=True), 1)
        )
        for sentence in SENTENCES
    ]
    assert read(save(top + f"{gap}\n".join(blocks), "data.txt")) == ("tag", SENTENCES)


def test_conllu_skips_ranges_and_empty_nodes(save):
    words = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART"), ("2.1", "x", "X")]
    text = "".join(f"{n}\t{w}\t{w}\t{tag}\tVB\t_\t0\troot\t_\t_\n" for n, w, tag in words)
    path = save(f"# text = don't\n{text}\n" * 2, "data.conllu")
    assert read(path) == ("tag", [(("do", "n't"), ("AUX", "PART"))] * 2)
    assert read(path, label="xpos")[1][0][1] == ("VB", "VB")


def test_tags_in_tables(save, tmp_path):
    records = [
        {"id": 1, "tokens": list(w), "pos": ["X"] * len(w), "ner_tags": list(t)}
        for w, t in SENTENCES
    ]
    spaced = [{"text": " ".join(words), "labels": " ".join(tags)} for words, tags in SENTENCES]
    names = datasets.ClassLabel(names=["O", "B-PER", "I-PER", "B-LOC"])
    numbered = datasets.Dataset.from_list(records).cast_column("ner_tags", datasets.List(names))
    numbered.to_parquet(tmp_path / "data.parquet")
    forms = (
        records,
        spaced,
        numbered,
        tmp_path / "data.parquet",
        pd.read_parquet(tmp_path / "data.parquet"),
    )
    datasets.Dataset.from_list(records).to_csv(tmp_path / "numpy.csv")
    for form in (*forms[:4], save(pd.DataFrame(records).to_csv()), tmp_path / "numpy.csv"):
        assert read(form) == ("tag", SENTENCES)
    assert read(forms[4])[1][1] == (SENTENCES[1][0], ("3", "0", "0"))


CONTEXT = "The Nile and the Nile."
ANSWERED = ("qa", [(("Which?", CONTEXT), (("Nile", 17),)), (("Who?", CONTEXT), ())])


def test_questions_in_every_form(save):
    answer = {"text": "Nile", "answer_start": 17}
    qas = [
        {"id": "a", "question": "Which?", "answers": [answer]},
        {"id": "b", "question": "Who?", "answers": [], "is_impossible": True},
    ]
    nested = {"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}
    flat = [question | {"context": CONTEXT} for question in qas]
    lists = [{"text": ["Nile"], "answer_start": [17]}, {"text": [], "answer_start": []}]
    hub = [row | {"answers": answers} for row, answers in zip(flat, lists, strict=True)]
    table = f"question,context,answer,answer_start\nWhich?,{CONTEXT},Nile,17\nWho?,{CONTEXT},,\n"
    texts = json.dumps(nested), json.dumps(nested, indent=2), json.dumps({"data": hub})
    texts += "\n".join(map(json.dumps, hub)), pd.DataFrame(hub).to_csv(), table
    texts += (datasets.Dataset.from_list(hub).to_pandas().to_csv(),)
    for form in (flat, *(save(text, f"data-{n}") for n, text in enumerate(texts))):
        assert read(form) == ANSWERED


@pytest.mark.parametrize(("stated", "start"), [(9, 9), (7, 9), (0, 1), (-1, 9)])
def test_an_answer_is_found_nearest_to_its_stated_place(stated, start):
    assert answer_start("party or art", "art", stated) == start


def test_moved_answers_are_counted(said):
    labelled(
        [{"question": "a", "context": CONTEXT, "answers": {"text": "Nile", "answer_start": 3}}]
    )
    assert "In 1 row the answer is not at its answer_start" in said()


SETS = [("a",), ("a", "b"), (), ("b", "c"), ("c",)]


@pytest.mark.parametrize(
    "cells",
    [
        list,
        ",".join,
        " | ".join,
        ";".join,
        lambda x: str(list(x)),
        lambda x: str(np.array(x)),
        json.dumps,
    ],
)
def test_sets_of_labels_in_one_column(cells):
    rows = [{"text": "some text", "labels": cells(names)} for names in SETS]
    assert read(rows) == ("multilabel", [(("some text",), names) for names in SETS])


def test_sets_of_labels_as_ones_and_zeros():
    flags = [{name: int(name in names) for name in "abc"} for names in SETS]
    assert [label for _, label in read([{"text": "x"} | row for row in flags])[1]] == SETS
    assert labelled([{"text": "x"} | row for row in flags]).labels == ("a", "b", "c")
    assert read([{"text": "x"} | row for row in flags], label="c,a")[1][3][1] == ("c",)
    vectors = [{"text": "x", "labels": list(row.values())} for row in flags]
    assert read(vectors)[1][3][1] == ("1", "2")


@pytest.mark.parametrize(
    ("name", "labels", "task"),
    [
        ("label", ["Health, Fitness", "Cars", "Food, Drink"], "classify"),
        ("label", [1.0, 2.0, 3.0], "classify"),
        ("label", ["27", "8,20", "1,4,7", "4"], "multilabel"),
        ("label", ["0", "1", "2", "0,1", "1,2"], "multilabel"),
        ("score", [0.5, 2, "1e-3"], "regress"),
        ("price", [10.5, 20, 30.25], "regress"),
        ("target", ["card has not come", "top up by cash"], "classify"),
        ("target", ["one two three", "four five six", "seven eight nine"], "seq2seq"),
        ("summary", ["short", "shorter"], "seq2seq"),
    ],
)
def test_the_task_follows_from_the_labels(name, labels, task):
    labels = labels * 2 if task == "classify" else labels
    assert read([{"text": "a few words", name: label} for label in labels])[0] == task


def test_a_column_of_measurements_is_not_passed_over_for_one_that_repeats(save):
    rows = [{"about": f"a fine thing {n}", "cost": n + 0.5, "coin": "USD"} for n in range(8)]
    with pytest.raises(UserError, match='could be any of "cost", "coin"'):
        read(rows)
    assert read(rows, task="regress")[1][1][1] == 1.5
    table = pd.DataFrame(rows).rename(columns={"coin": "split"}).to_csv()
    assert read(save(table)) == read(rows, task="regress")


def test_instructions_and_translations_are_read_whole():
    task = {"instruction": "Name a fruit", "input": "", "output": "A ripe old fig"}
    assert read([task]) == ("seq2seq", [(("Name a fruit", ""), ("A ripe old fig",))])
    pair = [{"translation": {"de": "Hund", "en": "dog"}}]
    assert read(pair) == ("seq2seq", [(("Hund",), ("dog",))])
    assert read(pair, label="de") == ("seq2seq", [(("dog",), ("Hund",))])


def test_a_yes_or_no_question_is_classified_and_wic_keeps_its_word():
    rows = [{"question": "is it", "passage": "True, it is", "label": x} for x in (True, False)]
    assert read(rows)[0] == "classify"
    wic = {
        "word": "bed",
        "sentence1": "A bed.",
        "sentence2": "B",
        "label": 1,
        "start1": 2,
        "start2": 0,
    }
    assert read([wic]) == ("classify", [(("bed: A bed.", "B"), "1")])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a O\nb B-X\n\nc O\nd\ne O\n", "line 5: found 1 column where other words have 2"),
        ("a O\nb B-X\nc I-X\nd O\n\ne O\nf BX\n", 'line 6: this sentence has the tag "BX"'),
        ('{"tokens": ["a", "b"], "tags": ["B-X"]}', "line 1: there are 2 words and 1 tags"),
        (
            '{"question": "a", "context": "b", "answers": {"text": ["c"]}}',
            "line 1: .* not in the context",
        ),
        ('{"data": [{"paragraphs": [{"context": "a", "qas": [', "is not whole JSON"),
        ('{"data": [{"paragraphs": [{"context": "a"}]}]}', "question 1: .* not laid out"),
        ("text;score\na b c;3,5\nd e f;4,2\ng h i;1\n", "may be numbers with a decimal comma"),
        ("text;score\na b c;3,5\nd e f;4,5\ng h i;5\nj k l;1,25\n", "decimal comma"),
        ("text,score\na,3.5\nb,n/a\nc,1\nd,2.5\n", 'line 3: "n/a" is not a number'),
        ("text,target\n" + "".join(f'a b c,"{n},780"\n' for n in range(30)), "numbers such as"),
        ("text,score\n" + "".join(f"a b c,{n}%\n" for n in range(30)), "numbers such as"),
        (
            "Word,Tag\nBo,B-per\nran,O\noff,O\nfar,O\n",
            "one tag in each row",
        ),
        (b"PAR1\x15\x00", "Check that the file is whole"),
    ],
)
def test_bad_files_are_named_with_the_place_and_the_cause(save, content, message):
    with pytest.raises(UserError, match=f"data.txt(.|\n)*{message}"):
        labelled(save(content, "data.txt"))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=60), st.floats(0, 0.9))
def test_rows_with_one_input_are_held_out_together(inputs, share):
    rows = labelled([{"source": f"a b {n}", "summary": "c"} for n in inputs])
    kept, held = rows.split(share)
    assert sorted([*kept, *held]) == sorted(rows)
    assert (len(kept), len(held)) == (len(list(kept)), len(list(held)))
    assert kept
    assert not {row.texts for row in kept} & {row.texts for row in held}
    assert abs(len(held) - share * len(inputs)) <= max(map(inputs.count, inputs)) + 1
    assert len(held) <= 2 * share * len(inputs) + 2


@pytest.mark.parametrize(
    ("files", "train", "dev"),
    [
        ("train.tsv dev.tsv dev_ids.tsv test.tsv msr_train.txt", "train.tsv", "dev.tsv"),
        ("x17train.conll a.dev.conll a.test.annotated", "x17train.conll", "a.dev.conll"),
        (
            "train-0-of-2.parquet train-1-of-2.parquet test.parquet",
            "train-0-of-2.parquet train-1-of-2.parquet",
            "",
        ),
        (
            "train.tsv dev_matched.tsv dev_mismatched.tsv",
            "train.tsv",
            "dev_matched.tsv dev_mismatched.tsv",
        ),
    ],
)
def test_a_folder_is_split_by_its_files_names(save, tmp_path, files, train, dev):
    for name in files.split():
        save("x", name)
    train, dev = ([f"{tmp_path}/{name}" for name in each.split()] for each in (train, dev))
    assert training_split(tmp_path) == (train, dev or None)
    assert scoring_split(tmp_path, "dev", "test") == (dev or [f"{tmp_path}/test.parquet"])


def test_two_different_dev_files_are_not_merged(save, tmp_path):
    for name in ("train-v1.1.json", "dev-v1.1.json", "dev-v2.0.json"):
        save("x", name)
    with pytest.raises(UserError, match="several dev files"):
        training_split(tmp_path)


@pytest.mark.real
@pytest.mark.parametrize(
    ("file", "task", "rows", "columns"),
    [
        ("glue/CoLA/dev.tsv", "classify", 1_043, ("4", "2")),
        ("glue/STS-B/dev.tsv", "regress", 1_500, ("sentence1", "sentence2", "score")),
        ("fewglue/CB/val.jsonl", "classify", 56, ("premise", "hypothesis", "label")),
        ("fewglue/WiC/val.jsonl", "classify", 638, ("word", "sentence1", "sentence2", "label")),
        ("goemotions/dev.tsv", "multilabel", 5_426, ("1", "2")),
        ("wnut17/wnut17train.conll", "tag", 3_394, ("1", "2")),
        ("wnut17/emerging.test.annotated", "tag", 1_287, ("1", "2")),
        ("ud_english_ewt/en_ewt-ud-dev.conllu", "tag", 2_001, ("form", "upos")),
        ("squad/dev-v1.1.json", "qa", 10_570, ("question", "context", "answers")),
        ("squad/dev-v2.0-part.json", "qa", 6_078, ("question", "context", "answers")),
        ("xquad/xquad.en.json", "qa", 1_190, ("question", "context", "answers")),
        ("e2e_nlg/devset.csv", "seq2seq", 4_672, ("mr", "ref")),
        ("e2e_nlg/testset_w_refs.csv", "seq2seq", 4_693, ("mr", "ref")),
        ("dialogsum/dialogsum.dev.jsonl", "seq2seq", 500, ("dialogue", "summary")),
        (
            "dialogsum/dialogsum.test.jsonl",
            "seq2seq",
            500,
            ("dialogue", "summary1", "summary2", "summary3"),
        ),
    ],
)
def test_public_files_need_no_flags(shared, file, task, rows, columns):
    found = labelled(shared / file)
    assert (found.source.task, len(found), found.source.columns.names) == (task, rows, columns)


@pytest.mark.real
@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("wnut17/wnut17train.conll", 62_730),
        ("wnut17/emerging.dev.conll", 15_733),
        ("ud_english_ewt/en_ewt-ud-test.conllu", 25_094),
    ],
)
def test_every_published_word_is_read(shared, file, words):
    assert sum(len(next(iter(row.values()))) for row in read_table(shared / file)) == words
