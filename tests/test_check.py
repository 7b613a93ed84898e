"""`check` and `convert`."""

import json
import multiprocessing
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

import made_up
import pytest
import tiny

import snugfit
from snugfit.core import pool
from snugfit.data.dataset import audit


def test_check_counts_what_train_then_uses(base, data, train):
    found, result = snugfit.check(data, model=base, epochs=2), train()
    assert (found["task"], found["rows"], found["steps"]) == ("classify", 100, result["steps"])
    assert found["labels"] == {"fruit": 34, "metal": 33, "river": 33}
    assert (found["eval_rows"], found["cut_share"]) == (result["eval_rows"], 0)
    assert found["tokens"]["longest"] == 2 + max(len(r["text"].split()) for r in tiny.rows(100))


def test_check_and_train_give_the_same_warnings(base, train, said):
    rows = [{"text": f"the rare{n % 13} rare{n // 13} of old", "label": "a"} for n in range(40)]
    rows += [rows[0], {"text": "The  RARE1 rare0 of old", "label": "b"}, {"text": "a", "label": ""}]
    options = {"eval": [rows[5], {"text": "new", "label": "b"}], "max_length": 6}
    warnings = snugfit.check(rows, model=base, **options)["warnings"]
    expected = (
        "Left out 1 row with no label",
        "1 row with the text and label of another, such as the data, row 41",
        "2 rows whose text also comes with another label, such as the data, row 2",
        "also has the text of 1 row to validate on",
        'Only one row has "b"',
        "42 of 42",
    )
    assert len(warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))
    before = len(said())
    train(rows, epochs=0, **options)
    assert all(part in said()[before:] for part in expected)


@pytest.mark.parametrize("helper", ["works", "fails", "is absent"])
@pytest.mark.slow
def test_many_rows_are_compared_on_another_core(helper, base, save, monkeypatch, tmp_path):
    path = save("text,label\n" + "".join(f"the rare{n % 29},{n % 2}\n" for n in range(60)))
    expected = snugfit.check(path, model=base)["warnings"]
    assert len(expected) >= 2

    @contextmanager
    def in_background(work):
        with pool.in_background(partial(int, "x") if helper == "fails" else work):
            for child in set(multiprocessing.active_children()) - others:
                child.join()
            yield

    others, examine = set(multiprocessing.active_children()), Mock(wraps=audit._examine)
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "new"))
    monkeypatch.setattr(pool, "cores", lambda: 1 if helper == "is absent" else 2)
    for name, value in ("_MANY_ROWS", 10), ("in_background", in_background), ("_examine", examine):
        monkeypatch.setattr(audit, name, value)
    assert snugfit.check(path, model=base)["warnings"] == expected
    assert examine.called == (helper != "works")


def test_a_helper_does_not_outlast_a_failure():
    others = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt), pool.in_background(partial(time.sleep, 600)):
        raise KeyboardInterrupt
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 40, "b": 20, "#N/A": 1, "80": 1}, ['Only one row has each of "#N/A", "80"']),
        ({"a": 40, "b": 2}, ['"b" has 2 rows, and "a" 40']),
        ({"a": 3, "b": 2, "c": 1}, []),
        ({"a": 1, "b": 1}, []),
    ],
)
def test_a_slip_is_told_from_a_rare_class(counts, expected, base):
    rows = [{"text": f"the {x} of {n}", "label": x} for x in counts for n in range(counts[x])]
    warnings = snugfit.check(rows, model=base)["warnings"]
    assert [warning.split(". ")[0] for warning in warnings] == expected


@pytest.mark.parametrize(
    ("text", "is_foreign"),
    [
        ("where is the café that I paid", False),
        ("wo ist die Karte und das Geld", True),
        ("我的卡", True),
    ],
)
def test_other_languages_get_advice(text, is_foreign, base, monkeypatch):
    monkeypatch.setattr("snugfit.models.hub._in_cache", lambda *_: base)
    rows = [{"text": f"{text} {n}", "label": n % 2} for n in range(20)]
    warnings = snugfit.check(rows, model="fast")["warnings"]
    assert any("multilingual" in each for each in warnings) == is_foreign


def test_a_spreadsheets_sum_is_pointed_out(base, save):
    rows = save("text,score\na b c,1.5\nd e f,2.25\ng h i,1\nTotal,4.75\n")
    assert 'line 5 has the text "Total"' in snugfit.check(rows, model=base)["warnings"][0]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("task", made_up.TASKS)
def test_what_convert_writes_reads_back_the_same(task, suffix, cli, save, tmp_path):
    source = save("\n".join(map(json.dumps, made_up.rows(task, 30))), "rows.jsonl")
    lines, copy = cli("convert", source).stdout, tmp_path / f"copy{suffix}"
    assert cli("convert", source, "--out", copy).exit_code == 0
    assert (cli("convert", copy).stdout, lines.count("\n")) == (lines, 30)


@pytest.mark.parametrize("task", made_up.TASKS)
def test_each_task_is_checked(task, base, cli, save, tmp_path):
    model = made_up.save_writer(tmp_path / "t5") if task == "seq2seq" else base
    source = save("\n".join(map(json.dumps, made_up.rows(task, 30))), "rows.jsonl")
    assert f"Task      {task}\n" in cli("check", source, "--model", model).stdout


def test_a_label_cannot_drive_the_terminal_and_the_input_is_kept(base, cli, save):
    source = save("text,label\na b c,\x1b[2J\nd e f,\x9b1m\n")
    shown = cli("check", source, "--model", base)
    assert (shown.exit_code, {"\x1b", "\x9b"} & set(shown.output)) == (0, set())
    assert "is the input" in cli("convert", source, "--out", source, "--overwrite").stderr


@pytest.mark.real
@pytest.mark.parametrize(
    ("file", "classes", "flags", "first"),
    [
        ("ag_news/test.csv", "ag_news/classes.txt", ["--text=2", "--text=3"], "Business"),
        ("goemotions/dev.tsv", "goemotions/emotions.txt", [], ["neutral"]),
    ],
)
def test_public_lists_of_classes(file, classes, flags, first, shared, cli):
    lines = cli("convert", shared / file, "--classes", shared / classes, *flags).stdout
    assert list(json.loads(lines.partition("\n")[0]).values())[-1] == first


@pytest.mark.parametrize(("long", "word"), [("source", "input"), ("summary", "answer")])
def test_the_warning_says_which_side_is_cut(long, word, tmp_path):
    rows = [{"source": f"the rare{n}", "summary": "old"} for n in range(4)]
    rows[0][long] = "old " * 20
    found = snugfit.check(rows, model=made_up.save_writer(tmp_path), max_length=8, eval_share=0)
    (warning,) = found["warnings"]
    assert [side for side in ("input", "answer") if side in warning] == [word]
    assert ("1 of 4" in warning, found["cut_share"]) == (True, 0.25)
