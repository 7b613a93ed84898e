"""`review`, `--corrections` and `suggest`, and the ways in which their sheets come back."""

import csv
import json
import shlex
from functools import partial
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import made_up
import numpy as np
import openpyxl
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression

import snugfit
from snugfit import UserError
from snugfit.data.dataset.near_duplicates import conflicting_pairs, similarity
from snugfit.data.readers.sheet import joined_labels, sheet_records, split_labels
from snugfit.data.readers.tables import open_tables
from snugfit.data.schema.markup import marked_spans, marked_up
from snugfit.data.schema.spans import Span
from snugfit.jobs.api.convert import convert
from snugfit.jobs.labelling import doubts
from snugfit.jobs.labelling.coverage import covering
from snugfit.jobs.labelling.sheets import write_sheet
from snugfit.jobs.options import ConvertOptions
from snugfit.jobs.parsing import parse
from snugfit.jobs.serving.label_studio import Control
from snugfit.tasks import out_of_fold, warm_start

COLUMNS = ["row", "text", "label", "suggested", "score"]
ODD_TEXTS = [
    "=1+1",
    "'=a",
    "-x",
    "one\r\ntwo",
    'a "b"; c',
    "caf\xe9 😀",
    "a\x0bb",
    "_x0041_",
    "007",
]
WRONG = {5: "river", 18: "fruit", 40: "metal"}  # by row


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A model in whose states a word outweighs its place and its neighbours."""
    folder = tiny.save_pretrained(tmp_path_factory.mktemp("encoder"), num_hidden_layers=1)
    weights = tiny.weights(folder)
    weights["embeddings.word_embeddings.weight"] *= 20
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def lines(name, records):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in records))
    return name


def table(name, rows, encoding="utf-8", **dialect):
    with Path(name).open("w", encoding=encoding, errors="replace", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return name


def cells(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def workbook(name, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)
    return name


def read(*data, **options):
    """The rows as `train` would take them."""
    return [row for chunk in convert(list(data), parse(ConvertOptions, options)) for row in chunk]


def labels(*data, **options):
    return [list(row.values())[-1] for row in read(*data, **options)]


def noisy(count=60):
    return [x | {"label": WRONG.get(n, x["label"])} for n, x in enumerate(tiny.rows(count), 1)]


def test_review_finds_changed_labels_and_their_corrections_apply(cli, encoder):
    data = tiny.write_csv(Path("data.csv"), noisy())
    before, run = (
        data.read_bytes(),
        cli("review", data, "--model", encoder, "--out=r.csv", "--json"),
    )
    found, (header, *rows) = json.loads(run.stdout), cells("r.csv")
    assert header == list(found["rows"][0]) == COLUMNS
    assert {row["row"] for row in found["rows"][:3]} == set(WRONG)
    scores = [row["score"] for row in found["rows"]]
    assert scores == sorted(scores, reverse=True)
    assert len(scores) == found["doubtful"]
    for row in rows:
        row[2] = tiny.rows(60)[int(row[0]) - 1]["label"]
    table("r.csv", [header, *rows])
    assert read(data, corrections="r.csv") == tiny.rows(60)
    assert data.read_bytes() == before
    shown = cli("review", data, "--model", encoder, "--corrections=r.csv", "--count=12").stdout
    assert shown.count("->") == 12


def test_the_advised_command_reads_the_data_as_review_did(cli, base, said):
    rows = [[x["label"], x["text"], "a note on it"] for x in noisy()]
    table("my data.csv", [["kind", "the body", "text"], *rows])
    Path("c.toml").write_text(f'label_map = {{{rows[0][0]} = "new"}}\ncount = 3')
    reading = "--text=the body", "--label=kind", "--header", "--config=c.toml"
    cli("review", "my data.csv", *reading, "--model", base, "--out=r.csv")
    advised = shlex.split(said().rpartition("Then: snugfit train ")[2].partition(" --out")[0])
    cli("convert", *advised, "--out=read.jsonl")
    found = [json.loads(line) for line in Path("read.jsonl").read_text().splitlines()]
    assert found == [
        {"text": text, "label": "new" if label == rows[0][0] else label} for label, text, _ in rows
    ]


def test_rows_count_through_files_and_past_those_without_a_label(base):
    rows = noisy()
    rows[1]["label"] = ""
    rows[2]["text"] += "\nthe"
    files = [
        tiny.write_csv(Path(x), part) for x, part in (("a.csv", rows[:30]), ("b.csv", rows[30:]))
    ]
    found = {x["row"]: x["place"] for x in snugfit.review(files, model=base, count=3)["rows"]}
    assert found == {5: "a.csv, line 7", 18: "a.csv, line 20", 40: "b.csv, line 11"}


@pytest.mark.parametrize("limit", ["rows", "labels"])
def test_review_reaches_every_row_beyond_its_limits(limit, base, monkeypatch):
    fit, sizes = out_of_fold.OutOfFold.fit, []
    spy = lambda sample, *rest: (sizes.append(len(sample.keys)), fit(sample, *rest))[1]  # noqa: E731
    monkeypatch.setattr(doubts.OutOfFold, "fit", spy)
    if limit == "rows":
        monkeypatch.setattr(doubts, "_SAMPLE_ITEMS", 40)
    else:
        monkeypatch.setattr(warm_start, "_MOST_NUMBERS", 0)
        monkeypatch.delattr(out_of_fold, "minimise")
    rows = sorted(tiny.rows(300), key=lambda row: row["label"])
    rows[250]["label"] = "fruit"
    found = snugfit.review(rows, model=base, count=300)["rows"]
    assert sorted(row["row"] for row in found) == list(range(1, 301))
    assert (found[0]["row"], found[0]["suggested"]) == (251, "river")
    assert sizes[0] < 100 if limit == "rows" else sizes == [300]


def test_a_head_is_a_regression_that_never_saw_the_fold(monkeypatch):
    monkeypatch.setattr(out_of_fold, "PENALTIES", [3.0])
    monkeypatch.setattr(out_of_fold, "ROUGH_TOLERANCE", 1e-9)
    classes, folds = torch.arange(90) % 3, torch.arange(90) % 5
    vectors = torch.randn(90, 4) + torch.eye(4)[classes]
    items = out_of_fold.Items(vectors, classes[:, None], folds, torch.arange(90))
    judge = out_of_fold.OutOfFold.fit(items, 3, "classify")
    inputs = out_of_fold._inputs(vectors, judge.mean, judge.spread)
    for fold, head in enumerate(judge.heads):
        plain = LogisticRegression(C=1 / 3, fit_intercept=False, tol=1e-8)
        expected = plain.fit(inputs[folds != fold], classes[folds != fold]).predict_proba(inputs)
        np.testing.assert_allclose((inputs @ head.T).softmax(1), expected, atol=2e-3)


def test_copies_of_a_wrong_row_do_not_vouch_for_each_other(base):
    rows = noisy() + [noisy()[4]] * 4
    assert {5, 61, 62, 63, 64} <= {x["row"] for x in snugfit.review(rows, model=base)["rows"]}


def test_near_duplicates_and_classes_that_are_one_are_named(base, cli):
    rows = [x | {"label": "ore"} if n % 6 == 1 else x for n, x in enumerate(tiny.rows(120))]
    text = "the very old apple and some new pear near a fig with plum"
    rows += [{"text": text, "label": "fruit"}, {"text": f"{text.upper()} a", "label": "river"}]
    found = snugfit.review(rows, model=base)
    assert [each["labels"] for each in found["confusions"]] == [["metal", "ore"]]
    assert [121, 122] in [[row["row"] for row in x["rows"]] for x in found["duplicates"]]
    shown = cli("review", lines("data.jsonl", rows), "--model", base).stdout
    assert '"metal" and "ore"' in shown
    assert "122  river" in shown


def test_hashing_finds_the_pairs_that_comparing_all_would():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(tiny.WORDS[5:], 20)) for _ in range(30)]
    rows = [(text, "a") for text in texts] + [(f"{x} a", "ab"[n % 2]) for n, x in enumerate(texts)]
    expected = {
        (n, m)
        for (n, one), (m, other) in combinations(enumerate(rows), 2)
        if one[1] != other[1] and similarity(one[0], other[0]) >= 0.8
    }
    found, count = conflicting_pairs(((n, (x,), label) for n, (x, label) in enumerate(rows)), 99)
    assert ({pair[1:] for pair in found}, count) == (expected, 15)
    pairs = [(1, (texts[0], "yes"), "a"), (2, (texts[0], "no"), "b")]
    assert conflicting_pairs(pairs, 9) == ([], 0)


@pytest.mark.parametrize("kind", ["multilabel", "words", "spans", "pairs"])
def test_taking_the_suggestion_undoes_a_change(kind, encoder):
    clean = made_up.rows({"multilabel": kind, "pairs": "classify"}.get(kind, "tag"), 150)
    if kind == "multilabel":
        clean = [x | {"labels": sorted(x["labels"])} for x in clean]
        clean[7] = {"text": "tin tin iron", "labels": ["metal"]}
        wrong = {"labels": ["river"]}
    elif kind == "pairs":
        clean = [{"text": x["text"], "text_pair": x["text"], "label": x["label"]} for x in clean]
        wrong = {"label": "river"}
    else:
        clean[7], wrong = {"tokens": ["a", "tin"], "tags": ["O", "B-metal"]}, {"tags": ["O", "O"]}
    if kind == "spans":
        clean, wrong = list(map(with_spans, clean)), {"entities": []}
    data = lines("data.jsonl", [*clean[:7], clean[7] | wrong, *clean[8:]])
    found = snugfit.review(data, model=encoder, count=150, out="r.xlsx")["rows"]
    assert 8 in [row["row"] for row in found[:3]]
    assert read(data, corrections="r.xlsx") == read(data)
    header, *rows = map(list, openpyxl.load_workbook("r.xlsx").active.values)
    (row,) = (row for row in rows if row[0] == 8)
    row[-3] = row[-2]
    assert read(data, corrections=table("r.csv", [header, row])) == read(lines("c.jsonl", clean))


def with_spans(row):
    starts = np.cumsum([0, *(len(word) + 1 for word in row["tokens"])]).tolist()
    spans = [[starts[n], starts[n + 1] - 1, x[2:]] for n, x in enumerate(row["tags"]) if x != "O"]
    return {"text": " ".join(row["tokens"]), "entities": spans}


@pytest.mark.parametrize(
    ("tags", "cell", "expected"),
    [
        ("B-X I-X O", "a [b c](x)", "O B-X I-X"),
        ("B-X L-X U-X", "[a](X) [b c](X)", "U-X B-X L-X"),
        ("B I O", "[a](entity)  b\n[c](entity)", "B O B"),
        ("N V N", "[a](V) [b](V) [c](N)", "V V N"),
        ("B-X I-X O", "O O B-X", "O O B-X"),
    ],
)
def test_corrected_tags_keep_the_scheme_of_the_data(tags, cell, expected):
    data = lines("d.jsonl", [{"tokens": list("abc"), "tags": tags.split()}] * 2)
    sheet = table("r.csv", [COLUMNS[:3], [2, "a b c", cell]])
    assert labels(data, corrections=sheet, task="tag") == [tags.split(), expected.split()]


@given(st.text("a []()\\", min_size=1), st.text("X()\\]", min_size=1), st.data())
def test_marks_come_back(text, kind, data):
    edges = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    spans = [Span(a, b, kind) for a, b in zip(edges[::2], edges[1::2], strict=False)]
    spans = [x for x in spans if " " not in (text[x.start], text[x.end - 1])]
    assert marked_spans(marked_up(text, spans), text) == spans


@given(st.lists(st.text("a|,;[]\"'", min_size=1), unique=True))
def test_several_labels_come_back(names):
    assert split_labels(joined_labels(names)) == names


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl"])
def test_texts_come_back_from_a_sheet_and_none_is_a_formula(suffix):
    rows = [dict(zip(COLUMNS, (1, x, x, "=a", 0.5), strict=True)) for x in ODD_TEXTS]
    write_sheet(path := Path(f"s{suffix}"), COLUMNS, rows, ["=a"], True)
    back = [row for _, row in sheet_records(open_tables(path)[0])]
    assert [row["text"] for row in back] == [row["label"] for row in back] == ODD_TEXTS
    if suffix == ".csv":
        assert path.read_bytes().startswith(b"\xef\xbb\xbfrow,")
        assert not any(cell.startswith(("=", "-")) for row in cells(path) for cell in row)
    elif suffix == ".xlsx":
        book = openpyxl.load_workbook(path)
        assert {cell.data_type for sheet in book for row in sheet for cell in row} == {"s", "n"}


def misread(rows):
    path = Path(table("r.csv", rows, "utf-8-sig"))
    path.write_bytes(path.read_bytes().decode("cp1252").encode())
    return path


SAVED = {
    "semicolons": partial(table, "r.csv", encoding="utf-8-sig", delimiter=";"),
    "code page": partial(table, "r.csv", encoding="cp1252"),
    "unicode text": partial(table, "r.txt", encoding="utf-16", delimiter="\t"),
    "workbook": partial(workbook, "r.xlsx"),
    "opened as cp1252": misread,
}


@pytest.mark.parametrize("form", SAVED)
def test_corrections_outlast_a_spreadsheet(form):
    texts = [text for text in ODD_TEXTS if "_x" not in text and "\x0b" not in text]
    data = lines("d.jsonl", [{"text": x, "label": ("01", "b")[n % 2]} for n, x in enumerate(texts)])
    rows = [{"row": n, **x, "suggested": "b", "score": 0.5} for n, x in enumerate(read(data), 1)]
    write_sheet(Path("s.csv"), COLUMNS, rows, [], True)
    header, *rows = cells("s.csv")
    for row in rows:
        row[1:3] = (x.replace("\r", "").lstrip("0") for x in row[1:3])
    rows[0][2], rows[1][2], rows[3][2] = " B", "1", ""
    sheet = SAVED[form](
        [[*map(str.title, header), "note"], *([*row, ""] for row in reversed(rows)), [""] * 6]
    )
    assert labels(data, corrections=sheet) == ["b", "01", "01", "01", "b", "01"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [[2, "one", "a"]],
            r'r.csv, line 2: row 2 \(d.csv, line 3\) has the text "two", not "one"',
        ),
        ([[9, "one", "a"]], "there is no row 9, since d.csv has only 5"),
        ([["x", "one", "a"]], '"x" is not the number of a row'),
        ([[1, "one", "a"], [1, "one", ""]], "row 1 also has another label, in r.csv, line 2"),
        ([[1, "one", "biling"]], 'Did you mean "billing"'),
        ([[3, "three", "02-Jan"]], 'conversion of a label such as "1-2"'),
        ([[5, "five", "1.1"]], 'conversion of a label such as "1.10"'),
    ],
)
def test_corrections_that_do_not_fit_are_refused(rows, message):
    given = {"text": "label", "one": "a", "two": "billing", "three": "1-2"}
    data = table("d.csv", (given | {"four": "1.1", "five": "1.10"}).items())
    with pytest.raises(UserError, match=message):
        read(data, corrections=table("r.csv", [COLUMNS[:3], *rows]))


def test_corrections_use_the_names_that_review_shows_and_the_last_sheet_wins(said):
    data = table("d.csv", [["text", "label"], *zip("abcdef", "001101", strict=True)])
    first = table("1.csv", [COLUMNS[:3], [1, "a", "0"], [2, "b", "0"], [3, "c", "0"]])
    second = table(
        "2.csv", [COLUMNS[:3], [2, "b", "1"], *([n + 4, "def"[n], "x"] for n in range(3))]
    )
    assert labels(data, corrections=[first, second], label_map="0=1,1=0") == list("010xxx")
    assert 'add labels that the data lacks: "x"' in said()


def test_a_run_resumes_only_with_the_same_corrections(train, data, base, trained, stop_at):
    rows = [[n, x["text"], label] for n, x, label in zip((1, 2), tiny.rows(2), ("metal", ""))]  # noqa: B905
    sheet = table("r.csv", [COLUMNS[:3], *rows])
    quick = {"max_steps": 2, "checkpoint_every": 1, "report": False, "eval_share": 0}
    counts = snugfit.check(data, model=base, corrections=sheet)["labels"]
    assert counts == {"fruit": 33, "metal": 33, "river": 33}
    with stop_at(2):
        train(corrections=sheet, **quick)
    for other in ([], table("other.csv", [COLUMNS[:3], rows[0]])):
        with pytest.raises(UserError, match=r"differently: the effect of --corrections is not"):
            train(corrections=other, **quick)
    result = train(corrections=workbook("again.xlsx", [COLUMNS[:3], *rows[::-1]]), **quick)
    assert (result["resumed_from_step"], result["rows"]) == (1, 99)
    assert snugfit.check(data, model=base, teacher=trained, corrections=sheet)["labels"] == counts


def test_picks_are_those_of_plain_greedy_search():
    rng = np.random.default_rng(0)
    vectors, weights = rng.normal(size=(60, 5)), rng.random(60)
    units = vectors - vectors.mean(0)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    cosines, picks = np.maximum(units @ units.T, 0), []
    for _ in range(12):
        picks.append(max(range(60), key=lambda n: cosines[[*picks, n]].max(0) @ weights))
    assert covering(vectors, weights, 12) == picks


def test_suggest_picks_uncertain_rows_that_are_new(trained, data, cli):
    mixed = ["apple tin", "nile fig", "iron volga"]
    pool = [x | {"label": ""} for x in tiny.rows(100)[:5] + tiny.rows(30, seed=1)]
    pool += [{"text": x, "label": ""} for x in (*mixed, "APPLE  tin", " ")]
    pool += [{"text": "pear zinc", "label": x} for x in ("", "fruit")]
    name = lines("pool.jsonl", pool)
    run = cli("suggest", trained, name, "--exclude", data, "--count=99", "--json")
    found = json.loads(run.stdout)["rows"]
    assert sorted(row["row"] for row in found) == list(range(6, 39))
    assert all(pool[row["row"] - 1]["text"] == row["text"] and not row["label"] for row in found)
    expected = snugfit.load(trained).predict([row["text"] for row in found])
    assert [row["suggested"] for row in found] == [each["label"] for each in expected]
    scores = [row["score"] for row in found]
    assert scores == pytest.approx([each["score"] for each in expected], abs=1e-5)
    assert np.mean(scores[:3]) < np.mean(scores)
    texts = [row["text"] for row in pool]
    assert snugfit.suggest(trained, texts, exclude=texts[1:])["rows"][0]["row"] == 1
    assert "->" in cli("suggest", trained, data, "--count=1").stdout  # though all have labels


@pytest.mark.parametrize(
    ("header", "options"),
    [
        (["message", "topic"], {}),
        (["row", "score"], {"text": "row", "label": "score"}),
        ([], {"header": False, "separator": "tab"}),
    ],
)
@pytest.mark.parametrize("sheet", ["next.csv", "next.xlsx"])
def test_train_reads_a_sheet_that_is_partly_filled_in(header, options, sheet):
    first = table("first.tsv", [header, *(x.values() for x in tiny.rows(9))], delimiter="\t")
    rows = [[7, "=fig", "Fruit", "metal", 0.5], [9, "tin", None, "river", 0.4]]
    write_sheet(Path(sheet), COLUMNS, [dict(zip(COLUMNS, x, strict=True)) for x in rows], [], True)
    expected = [*tiny.rows(9), {"text": "=fig", "label": "fruit"}]
    assert read(first, sheet, **options) == read(sheet, first, **options) == expected


def test_labels_that_only_a_sheet_has_are_checked(said):
    first = table("a.csv", [["text", "label"], ["a", "007"], ["b", "1-2"], ["c", "billing"]])
    sheet = table("n.csv", [COLUMNS, [1, "d", "7", "", ""], [2, "e", "biling", "", ""]])
    assert labels(first, sheet)[3:] == ["007", "biling"]
    assert 'n.csv, line 3: "biling" is a new label, used 1 time. Did you mean "billing"' in said()
    with pytest.raises(UserError, match=r"n.csv, line 2: .* conversion"):
        read(first, table("n.csv", [COLUMNS, [1, "d", "2026-01-02", "", ""]]))


@pytest.mark.parametrize("task", ["classify", "multilabel", "tag"])
def test_suggestions_come_back_from_a_sheet_and_from_label_studio(task, train, tmp_path):
    first, pool = lines("first.jsonl", made_up.rows(task, 40)), ["a tin", "old fig", "the nile a"]
    train(first, report=False, eval_share=0, lr=2e-2, epochs=6)
    found = snugfit.suggest("run", pool, out="tasks.json")["rows"]
    snugfit.suggest("run", pool, out="next.csv")
    header, *rows = cells("next.csv")
    table("next.csv", [header, rows[0], *([n, text, x, x, p] for n, text, _, x, p in rows[1:])])
    filled = read(first, "next.csv")[40:]
    assert [row["text"] for row in filled] == [row["text"] for row in found[1:]]

    model, tasks = snugfit.load("run"), json.loads(Path("tasks.json").read_text())
    served = SimpleNamespace(task=task, labels=model.labels, trained=model._trained)
    control = Control.find(Path("tasks.xml").read_text(), served)
    for each, prediction in zip(tasks, model.predict([x["text"] for x in found]), strict=True):
        regions = [{k: x[k] for k in x if k != "score"} for x in control.regions(prediction)]
        assert each["predictions"][0]["result"] == regions
    with pytest.raises(UserError, match="no accepted annotation"):
        read(first, "tasks.json")
    for number, each in enumerate(tasks[1:]):
        each |= {"id": number, "annotations": each["predictions"]}
    Path("export.json").write_text(json.dumps(tasks))
    assert read(first, "export.json")[40:] == filled
    assert train([first, "next.csv"], "more", report=False, eval_share=0, epochs=1)["rows"] == 42
    assert snugfit.check("next.csv", model=tmp_path / "run")["task"] == task


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("review d.csv --out d.csv --overwrite", "is the input"),
        ("review d.csv --corrections r.csv --out r.csv --overwrite", "is the input"),
        ("review d.csv --out r.csv", "already exists"),
        ("review d.csv --out r.html", "ends in .csv, .xlsx, .jsonl"),
        ("review n.jsonl", "the task of n.jsonl is regress"),
        ("check n.jsonl --corrections r.csv", "--corrections is for classes"),
        ("check d.csv --corrections d.csv", "both in the data"),
        ("check d.csv --corrections n.jsonl", 'needs the columns "row" and "label"'),
        ("suggest RUN d.csv --exclude d.csv", "no row left to label: 9 in --exclude"),
        ("suggest RUN d.csv --exclude r.csv --out r.csv --overwrite", "is the input"),
        ("suggest RUN d.csv --count 10001", "below 10001"),
        ("suggest EXPORT d.csv", "is an export"),
    ],
)
def test_mistakes_are_refused(command, message, cli, trained):
    tiny.write_csv(Path("d.csv"), tiny.rows(9))
    lines("n.jsonl", made_up.rows("regress", 30))
    table("r.csv", [COLUMNS[:3], [1, *tiny.rows(1)[0].values()]])
    models = {"RUN": trained, "EXPORT": Path(__file__).parent / "released/format-1/export"}
    result = cli(*(models.get(word, word) for word in command.split()))
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
