import csv
import gzip
import json
from unittest.mock import Mock

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import UserError, read_table
from snugfit.data.dataset.labelled import held_out_counts
from snugfit.data.dataset.source import open_source
from snugfit.data.schema import tag_columns
from snugfit.data.schema.columns import Columns
from snugfit.jobs.finetune.rows import checked_rows
from snugfit.jobs.options import EvaluateOptions


def read(data, text=(), label=None, **options):
    rows = open_source(data, Columns(text, label), **options).rows()
    return [(*row.texts, row.label) for row in rows]


awkward = st.sampled_from(["null", "NA", "007", '"', '""', "a,b", "a\tb", "a;b", "\n", "\r\n", " "])
cell = st.lists(awkward | st.text(st.characters(exclude_categories=["Cs", "Cc"])), max_size=4)


@given(
    texts=st.lists(cell.map("".join), min_size=1, max_size=8),
    form=st.sampled_from([(",", ".csv"), ("\t", ".tsv"), (";", ".csv"), ("|", ".txt"), ("\t", "")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_cells_come_back_unchanged(tmp_path_factory, texts, form, quoting, encoding):
    records = [{"text": text, "label": "x"} for text in texts]
    path = tmp_path_factory.mktemp("table") / f"data{form[1]}"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, ["text", "label"], delimiter=form[0], quoting=quoting)
        writer.writeheader()
        writer.writerows(records)
    assert list(read_table(path)) == records


@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop," he said', "plain"],
        ['"never closed', "plain", "more"],
        ['"opens here', "plain", 'and closes here"'],
        ["plain"] * 3000 + ['"late" quote'],
    ],
)
def test_bare_quotes_in_a_tsv_are_text(save, texts):
    path = save("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts), "data.tsv")
    assert [row["text"] for row in read_table(path)] == texts


ROWS = [("the card is late", "card"), ("a fee, and why?", "fee"), ("where is my card", "card")]
ROWS += [("what is this fee", "fee")]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("text,label", '"{0}",{1}'),
        (" Review , Sentiment ", '"{0}",{1}'),
        ("Kind of thing;What the customer wrote to us today", "{1};{0}"),
        (",id,body,tag", '{2},{2},"{0}",{1}'),
        ("text,label,,", '"{0}",{1},,'),
        (None, '"{0}",{1}'),
        (None, "{1}\t{0}"),
        (None, '{{"id": {2}, "message": "{0}", "intent": "{1}"}}'),
    ],
)
def test_columns_are_inferred_and_named(save, said, header, line):
    lines = [line.format(*row, number) for number, row in enumerate(ROWS)]
    assert read(save("\r".join([header, *lines] if header else lines) + "\r\r", "data")) == ROWS
    assert ', label "' in said()


def test_pairs_are_inferred_or_chosen(save):
    path = save("id,hypothesis,premise,label\n1,b,a,yes\n")
    assert read(path) == [("a", "b", "yes")]
    assert read(path, ("Hypothesis", "3"), "id") == [("b", "a", "1")]


def test_every_form_of_data_gives_the_same_rows(save, tmp_path):
    records = [{"text": text, "label": label} for text, label in ROWS]
    frame = pd.DataFrame(records)
    whole = save(gzip.compress(frame.to_csv(index=False).encode()), "whole.csv.gz")
    (tmp_path / "parts").mkdir()
    parts = [
        save(frame[:1].to_csv(index=False), "parts/0.csv"),
        save(frame[1:3][["label", "text"]].to_csv(index=False, sep="\t"), "parts/1.tsv"),
        save(json.dumps(records[3]), "parts/2.jsonl"),
    ]
    forms = [records, frame, whole, whole.as_uri(), parts, tmp_path / "parts", tmp_path / "parts/*"]
    assert [read(form) for form in forms] == [ROWS] * len(forms)


def test_a_dataset_gives_its_class_names():
    data = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    assert read(data) == [("a", "yes"), ("b", "no"), ("c", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("text,label\n", "has no rows"),
        ('text,label\n"two\nlines",x\none, two,y\n', "line 4: found 3 cells"),
        ('text,label\nfine,x\n"open,y\nmore,x\n', "line 3: a quoted cell"),
        ("text,label\na,x\ntext,label\nb,y\n", "line 3: the header comes again"),
        ("text,text,label\na,b,x\n", "more than one column"),
        (b"text,label\nna\xc3\xafve,x\ncaf\xe9,y\n", "line 3: this is not UTF-8"),
        ("text,label\nдлинный шпиль,x\n".encode("cp1251"), "neither UTF-8 nor Western"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old or locked workbook"),
        ('[{"text": "a", "label": "x"}, 7]', "item 2: this is not a JSON object"),
        ('[{"text": "a", "label": "x"}, {"te', "not whole JSON after item 1"),
        ('{"text": "a", "label": %s}' % ("[" * 200 + "]" * 200), "nested too deeply"),
        ('[{"text": ' + "[" * 9000, "nested thousands deep"),
        (b"PK\x03\x04\x00\x00", "not a zip file"),
        ('{"text": "a", "label": "x"}\n{"text": "b"', "line 2: .* not a JSON object"),
        ('{"text": "a", "label": "x"}\n{"label": "y"}', 'line 2: there is no "text"'),
        ('{"text": "a", "label": {"x": "y"}}', "line 1: expected one text or label"),
        ('{"text": "\\ud83d", "label": "x"}', "line 1: .*surrogate"),
        ("text,category,sentiment\na,x,y\n", 'label could be any of "category", "sentiment"'),
        ("title,body,label\na b c,d e f,x\n", r"text could be any of(.|\n)*--text \(twice"),
        ("text\nonly text\n", "found no label column"),
    ],
)
def test_bad_files_are_named_with_the_line_and_the_cause(save, content, message):
    with pytest.raises(UserError, match=f"data.csv.*{message}"):
        read(save(content))


def test_bad_sets_of_files_are_refused(save, tmp_path):
    save("text,label\na,x\n", "train.csv")
    save("", "test.csv")
    with pytest.raises(UserError, match=r"test\.csv is empty"):
        read(tmp_path / "*.csv")
    with pytest.raises(UserError, match="both training and test files"):
        read(tmp_path)
    with pytest.raises(UserError, match=r"Cannot read .*cut\.csv\.gz"):
        read(save(gzip.compress(b"text,label\na,x\n")[:-9], "cut.csv.gz"))


def classes(labels):
    data = [{"text": "a", "label": label} for label in labels]
    rows = checked_rows(open_source(data, Columns(), task="classify"), None, EvaluateOptions())
    return rows.labels, rows


def test_labels_are_merged_ordered_and_reported(said):
    names, rows = classes([10, "2", 2.0, None, " ", float("nan")])
    assert (names, rows.counts) == (("2", "10"), [2, 1])
    assert "Left out 3 rows with no label; the first is the data, row 4" in said()
    names, rows = classes(["Yes", "yes ", "yes", "NA", "007", "7", True])
    assert (names, rows.counts) == (("007", "7", "NA", "true", "yes"), [1, 1, 1, 1, 3])
    assert '"Yes" as "yes"' in said()


@pytest.mark.parametrize("labels", [[n % 30 / 7 for n in range(300)], list(range(300))])
def test_measurements_and_ids_are_not_taken_for_classes(labels):
    with pytest.raises(UserError, match="does not look like classes"):
        classes(labels)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.floats(0, 0.99))
def test_a_split_keeps_each_class_and_its_share(counts, share):
    _, rows = classes([f"c{index}" for index, count in enumerate(counts) for _ in range(count)])
    kept, held = rows.split(share)
    assert sorted([*kept, *held]) == sorted(rows)
    for index, count in enumerate(counts):
        taken = sum(row.label == f"c{index}" for row in held)
        assert taken == held.counts[index] < count
        assert abs(taken - share * count) <= 1


def test_the_held_out_rows_add_up_to_the_share():
    assert sum(held_out_counts([7] * 77, 0.1)) == 54
    assert held_out_counts([5, 5], 0) == [0, 0]


def wide(columns):
    cells = {f"c{n}": f"w{n} x" for n in range(columns)}
    return [{"text": "a b c", "label": label} | cells for label in "xy"]


def test_the_work_on_a_wide_table_grows_in_line_with_it(monkeypatch):
    compare = Mock(return_value=False)
    monkeypatch.setattr(tag_columns._Column, "lines_up_with", compare)
    calls = []
    for columns in (100, 400):
        with pytest.raises(UserError, match="no words with a tag"):
            read(wide(columns), task="tag")
        calls.append(compare.call_count)
    assert 0 < calls[1] == 2 * calls[0]


def test_too_many_columns_are_refused(save):
    rows = wide(20_000)
    scattered = [{f"{n}.{m}": 1 for m in range(100)} for n in range(201)]
    table = "\n".join(map(",".join, [rows[0], rows[0].values()]))
    for data in rows, scattered, save(table), save(json.dumps(rows[0]), "a.jsonl"):
        with pytest.raises(UserError, match="has over 20,000 columns"):
            read(data)


def test_kept_columns_are_not_called_unused(said):
    rows = [{"id": 1, "text": "a b c", "note": "d"}]
    open_source(rows, Columns(), labelled=False, kept=["ID"])
    assert said().endswith('not using "note"\n')
