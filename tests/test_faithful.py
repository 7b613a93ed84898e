"""No wrong result without a word: extreme numbers, guarded cells, odd labels and missing texts."""

import json

import numpy as np
import pandas
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit import UserError
from snugfit.core.errors import figure
from snugfit.jobs.inference.writers import write_rows


def numbers(offset, step):
    places = {label: index for index, label in enumerate(tiny.TOPICS)}
    return [row | {"label": offset + step * places[row["label"]]} for row in tiny.rows(60)]


@pytest.mark.parametrize(("offset", "step"), [(1.7e9, 100), (0, 1e40), (0, 1e-40), (1000, 1)])
def test_the_score_is_that_of_the_saved_model(offset, step, train, tmp_path):
    rows = numbers(offset, step)
    result = train(rows, task="regress", eval=rows, epochs=15)
    json.dumps(result, allow_nan=False)
    assert result["metrics"]["pearson"] > 0.95
    scored = snugfit.evaluate(tmp_path / "run", rows)["metrics"]
    assert scored == pytest.approx(result["metrics"], rel=0.02, abs=0)
    assert any("float32" in text for text in result["warnings"]) == (offset != 1000)
    errors = [
        x["score"] - row["label"]
        for x, row in zip(snugfit.predict(tmp_path / "run", rows), rows, strict=True)
    ]
    assert np.abs(errors).mean() == pytest.approx(scored["mae"], rel=0.02, abs=0)

    again = train(rows[:30], "next", model=tmp_path / "run", task="regress", eval=rows, epochs=0)
    assert again["metrics"] == pytest.approx(scored, rel=0.02, abs=0)


def test_a_number_whose_square_overflows_is_refused(train):
    with pytest.raises(UserError, match=r"row 2: .*1e\+200.* is over 1e\+100"):
        train(numbers(0, 1e200), task="regress")


def test_figures_keep_their_digits():
    shown = list(map(figure, [-0.0, 0.93471, 2.5e-7, 3e18, 12.0]))
    assert shown == ["0.0000", "0.9347", "2.500e-07", "3.000e+18", "12.0000"]


@given(st.lists(st.text("'+-=@1a,\"\t", min_size=1, max_size=4), min_size=1, max_size=5))
def test_guarded_cells_come_back_unchanged(tmp_path_factory, texts):
    rows = [{"text": text, "label": "x"} for text in texts]
    path = tmp_path_factory.mktemp("guarded") / "rows.csv"
    write_rows(path, [rows], overwrite=False)
    assert list(snugfit.read_table(path)) == rows
    cells = pandas.read_csv(path, dtype=str)["text"]
    assert not cells.str.match(r"[=@\t]|[-+](?!\d+$)").any()


def test_an_apostrophe_in_another_programs_file_stays(save):
    path = save("text,label\r\n'-ish' is a suffix,a\r\n")
    assert next(snugfit.read_table(path))["text"] == "'-ish' is a suffix"


def tagged(tags):
    return [{"tokens": ["a", "b", "c"], "tags": each} for each in tags]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*tiny.rows(9), {"text": "a", "label": -100}], "row 10: the label -100 .* on 1 row"),
        (tagged([[0, 1, -100]] * 4), "row 1: the label -100 .* on 4 words"),
        (tagged([["B-PER", "O", "O"]] * 4 + [["B-PER", "0", "O"]]), 'tag "0".* mean "O"'),
        ([{"text": f"/data/upload/3/{n}.txt", "label": n % 2} for n in range(6)], "paths of"),
    ],
)
def test_marks_and_paths_are_not_taken_for_data(rows, message, train):
    with pytest.raises(UserError, match=message):
        train(rows)


def test_minus_100_may_be_a_class(base):
    rows = [row | {"label": [-100, -50, 50][n % 3]} for n, row in enumerate(tiny.rows(9))]
    assert "-100" in snugfit.check(rows, model=base)["labels"]
    rows = [row | {"label": [-100, 100][n % 2]} for n, row in enumerate(tiny.rows(9))]
    assert "low" in snugfit.check(rows, model=base, label_map="-100=low")["labels"]


def test_a_result_lists_the_warnings_that_were_given(train):
    rows = [*tiny.rows(30), {"text": "a", "label": None}]
    result = train(rows, max_length=5)
    assert {"Left", "Cut"} <= {text.split()[0] for text in result["warnings"]}
    assert train(rows, max_length=5) == result


def test_a_folder_to_share_quotes_no_row_and_anyone_may_read_it(base, cli, tmp_path):
    data = tiny.write_csv(tmp_path / "rows.csv", [x | {"text": "xyzzy"} for x in tiny.rows(30)])
    command = "train", data, "--model", base, "--max-steps=1", "--out", (run := tmp_path / "run")

    def quoting():
        return [x.name for x in run.rglob("*") if x.is_file() and b"xyzzy" in x.read_bytes()]

    assert "It quotes your data" in cli(*command).stderr
    assert quoting() == ["report.html"]
    assert "report" not in cli(*command, "--no-report").stderr.replace(str(tmp_path), "")
    assert quoting() == []
    assert len({(run / x).stat().st_mode for x in ("model.safetensors", "config.json")}) == 1


def test_tables_are_predicted_and_a_missing_text_gets_no_label(trained, said):
    texts, model = [row["text"] for row in tiny.rows(2)], snugfit.load(trained)
    first, second = (pytest.approx(each, abs=1e-5) for each in model.predict(texts))
    expected = [first, {"label": None, "score": None}, second]
    for missing in (None, float("nan"), pandas.NA):
        column = [texts[0], missing, texts[1]]
        frame = pandas.DataFrame({"id": [1, 2, 3], "text": column})
        assert model.predict(column) == model.predict(frame) == expected
        assert snugfit.predict(trained, frame) == expected
    assert "Predicted null for 1 row with no text" in said()


def test_the_trainers_names_get_a_hint(train):
    with pytest.raises(UserError, match=r"(?s)calls it lr\..*calls it epochs\."):
        train(learning_rate=1e-4, num_train_epochs=2)
