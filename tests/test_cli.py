import csv
import json
import re
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from pyarrow import parquet
from typer.main import get_command

import snugfit
from snugfit.cli.main import app
from snugfit.jobs.finetune import parts
from snugfit.jobs.inference.writers import write_rows

TEXTS = ["fig plum pear", "the old iron and very new zinc tin", "", "nile, rhine"]


def lines(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_train_evaluate_and_predict(cli, base, data, tmp_path):
    command = ["train", data, "--out", tmp_path, "--model", base, "--lr", 5e-3, "--no-warm-start"]
    first = cli(*command, "--json")
    assert 'text "text", label "label"' in first.stderr
    assert "Warm start" not in first.stderr
    assert lines(first) == lines(cli(*command, "--json"))
    (scores,) = lines(cli("evaluate", tmp_path, data, "--json"))
    assert (scores["task"], scores["rows"]) == ("classify", 100)
    assert (
        f"accuracy  {scores['metrics']['accuracy']:.4f}" in cli("evaluate", tmp_path, data).stdout
    )
    assert lines(cli("predict", tmp_path, "--input", "tin zinc lead"))[0]["label"] == "metal"


def test_predict_takes_every_input_and_keeps_its_order(cli, trained, tmp_path):
    model = snugfit.load(trained)
    expected = [pytest.approx(model.predict(text)[0], abs=1e-5) for text in TEXTS]
    records = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
    table = tiny.write_csv(tmp_path / "texts.csv", records)
    plain, jsonl = "\n".join(TEXTS), "\n".join(map(json.dumps, records))
    (tmp_path / "texts.txt").write_text(plain)
    assert lines(cli("predict", trained, *(f"--input={text}" for text in TEXTS))) == expected
    column = tiny.write_csv(tmp_path / "column.csv", [{"sentence": text} for text in TEXTS])
    for path in (table, column, tmp_path / "texts.txt"):
        assert lines(cli("predict", trained, path)) == expected
    for stdin in (plain, jsonl, table.read_text(), column.read_text()):
        assert lines(cli("predict", trained, "-", stdin=stdin)) == expected


def test_predict_says_when_its_lines_may_not_match_the_rows(cli, trained, tmp_path):
    (tmp_path / "gaps.csv").write_text("Old iron\nfig\n\n\ntin\n\n")
    result = cli("predict", trained, tmp_path / "gaps.csv")
    assert len(lines(result)) == 2
    assert "pass --no-header" in result.stderr
    assert "has 2 empty rows" in result.stderr


def test_a_text_in_place_of_a_file_is_recognised(cli, trained):
    assert "put --input before it" in cli("predict", trained, "my card is lost").stderr


def test_predict_takes_a_pair_as_two_inputs(cli, train, tmp_path):
    train([{"text1": "a", "text2": r["text"], "label": r["label"]} for r in tiny.rows(9)])
    expected = snugfit.load(tmp_path / "run").predict([("a", "fig")])
    assert lines(cli("predict", tmp_path / "run", "--input=a", "--input=fig")) == expected
    assert "the model takes 2 texts" in cli("predict", tmp_path / "run", "--input=a").stderr


def test_predict_keeps_columns_beside_its_own(cli, trained, save, tmp_path):
    path = save("Nr;text;label\n007;=the rain;a\n8;of old;\n")
    flags = "--keep", "nr", "--keep", "text", "--keep", "label"
    kept = [("007", "=the rain", "a"), ("8", "of old", "")]
    expected = [
        dict(zip(("Nr", "text", "input_label"), cells, strict=True)) | plain
        for cells, plain in zip(kept, lines(cli("predict", trained, path)), strict=True)
    ]
    assert lines(cli("predict", trained, path, *flags)) == expected
    cli("predict", trained, path, *flags, "--out", tmp_path / "out.csv")
    assert "'=the rain" in (tmp_path / "out.csv").read_text()
    assert next(snugfit.read_table(tmp_path / "out.csv"))["text"] == "=the rain"
    assert 'no column "id"' in cli("predict", trained, path, "--keep", "id").stderr
    assert "--keep copies" in cli("predict", trained, "--input", "a", *flags).stderr


def test_one_column_with_bare_commas_can_be_read_as_lines(cli, trained, save):
    path = save("Text\nthe rain, of old\nof old\n")
    assert "--layout lines" in cli("predict", trained, path).stderr
    for flags, count in ((), 2), (("--no-header",), 3):
        assert len(lines(cli("predict", trained, path, "--layout", "lines", *flags))) == count


def test_sentences_that_pass_for_a_table_are_pointed_out(cli, trained, save):
    text = "".join(f"well, the rain of old number {n}\n" for n in range(9))
    assert "name the file .txt" in cli("predict", trained, save(text, "cut.csv")).stderr
    for path in save(text, "whole.txt"), save(text.replace(", ", ","), "table.csv"):
        assert "Warning" not in cli("predict", trained, path).stderr


def test_predict_writes_each_format(cli, trained, data, tmp_path):
    expected = lines(cli("predict", trained, data))
    readers = {
        "jsonl": snugfit.read_table,
        "csv": lambda path: (r | {"score": float(r["score"])} for r in snugfit.read_table(path)),
        "parquet": lambda path: parquet.read_table(path).to_pylist(),
    }
    for suffix, read in readers.items():
        command = ["predict", trained, data, "--out", tmp_path / f"out.{suffix}", "--json"]
        assert lines(cli(*command)) == [{"rows": 100}]
        assert list(read(tmp_path / f"out.{suffix}")) == expected
        assert "already exists" in cli(*command).stderr
        assert cli(*command, "--overwrite").exit_code == 0


def test_labels_stay_text_in_a_spreadsheet_and_a_terminal(cli, tmp_path):
    write_rows(tmp_path / "out.csv", [[{"label": x} for x in ("=1+1", "@a", "-1", "b")]], False)
    with (tmp_path / "out.csv").open() as file:
        assert [row[0] for row in csv.reader(file)] == ["label", "'=1+1", "'@a", "-1", "b"]
    data = tiny.write_csv(tmp_path / "one.csv", [{"text": "a", "label": "\x1b[2J\x9b"}])
    message = cli("train", data, "--out", tmp_path / "run").stderr
    assert "every row has the label" in message
    assert not {"\x1b", "\x9b"} & set(message)


@pytest.fixture
def mistakes(base, data, tmp_path, monkeypatch):
    """A working folder full of things that users get wrong."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(data, "good.csv")
    shutil.copytree(base, "base")
    (tmp_path / "empty.csv").touch()
    (tmp_path / "typo.toml").write_text("batchsize = 4\nlr = 'high'")
    tiny.write_csv(tmp_path / "one.csv", tiny.rows(9, labels=["fruit"]))
    tiny.write_csv(tmp_path / "odd.csv", [*tiny.rows(2), {"text": "a", "label": "fruits"}])
    for folder, file in (("tf", "tf_model.h5"), ("pickled", "pytorch_model.bin")):
        shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        torch.save(tiny.weights(base), tmp_path / folder / file)
    shutil.copytree(base, "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    tiny.save_pretrained(tmp_path / "small", vocab_size=9)
    for folder in ("torn", "deep"):
        shutil.copytree(base, folder)
    (tmp_path / "torn/model.safetensors").write_bytes(b"\0" * 99)
    tiny.config("bert", num_hidden_layers=3).save_pretrained("deep")


@pytest.mark.parametrize(
    ("arguments", "cause", "way_out"),
    [
        ("god.csv", "god.csv: no such file", 'Did you mean "good.csv"'),
        ("empty.csv", "empty.csv is empty", "Add rows"),
        ("good.csv --text txt", 'no column "txt"', 'columns are "text", "label"'),
        ("one.csv", 'every row has the label "fruit"', "Add rows of another class"),
        ("good.csv --eval odd.csv", 'odd.csv, line 4: the label "fruits"', 'mean "fruit"'),
        ("good.csv --eval good.csv --eval-share 0.1", "both say", "only one"),
        ("good.csv --model ./nowhere", "does not exist", "Name the folder"),
        ("good.csv --model tf", "only TensorFlow weights", "from_tf=True"),
        ("good.csv --model pickled", "only as a pickle", "--allow-pickle"),
        ("good.csv --model bare", "no tokenizer files", "--tokenizer"),
        ("good.csv --model small", "knows only 9", "--tokenizer"),
        ("good.csv --out base", "not a snugfit run", "new or empty"),
        ("good.csv --out base --overwrite", "not a snugfit run", "new or empty"),
        ("good.csv --out good.csv", "is a file", "new or empty"),
        ("good.csv --max-length 201", "at most 200", "Choose a length"),
        ("good.csv --device cuda:99", 'no device "cuda:99"', "--device"),
        ("good.csv --dropout 1 --schedule x", "--dropout must be", "one of linear, poly"),
        ("good.csv --config typo.toml", "--lr must be a number", 'mean "batch_size"'),
    ],
)
def test_a_mistake_gets_its_cause_and_way_out_before_a_model_loads(
    cli, mistakes, monkeypatch, arguments, cause, way_out
):
    monkeypatch.delattr(parts, "load_for_task")
    result = cli("train", "--out", "run", "--model", "base", *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert way_out in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train good.csv --out run --model torn", "Cannot load the weights of torn"),
        ("train good.csv --out run --model deep", "would be left random"),
        ("train good.csv --out {run} --model {run} --overwrite", "a folder of its own"),
        ("evaluate base good.csv", "no trained head"),
        ("evaluate {run} odd.csv", 'line 4: the label "fruits" is not one of the model'),
        ("predict {run} g*.csv --out good.csv --overwrite", "would lose its texts"),
        ("predict {run}", "Give either a file"),
        ("predict {run} good.csv --out x.xlsx", "must name a file that ends in"),
    ],
)
def test_other_mistakes(cli, mistakes, trained, arguments, message):
    result = cli(*(word.format(run=trained) for word in arguments.split()))
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_pickle_and_a_separate_tokenizer_are_used_when_asked_for(cli, mistakes, tmp_path):
    for out, flags in (("a", "pickled --allow-pickle"), ("b", "bare --tokenizer base")):
        lines(
            cli(
                "train", "good.csv", "--epochs=0", "--out", out, "--json", "--model", *flags.split()
            )
        )
    tiny.assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("name", list(get_command(app).commands))
def test_help_shows_every_flag_and_an_example(cli, name):
    command, shown = get_command(app).commands[name], cli(name, "--help").stdout
    assert {flag for each in command.params for flag in each.opts} <= set(
        re.findall(r"[-\w]+", shown)
    )
    assert f"Example: snugfit {name} " in shown
    assert f"  {name:<10}{command.help.splitlines()[0]}" in cli("--help").stdout.splitlines()


def test_help_and_data_errors_do_not_import_torch(tmp_path):
    script = """
import sys
from snugfit.cli.main import app
for line in ("train --help", "train none.csv --out run", "evaluate ./none x", "predict ./none x"):
    app(line.split(), standalone_mode=False)
print("torch" in sys.modules, "transformers" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.stdout.split()[-2:] == [b"False", b"False"]
