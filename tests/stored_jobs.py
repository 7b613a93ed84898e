"""Stopped runs of every other task and method, a half-built store, and each reader's fingerprint.

`python tests/stored_jobs.py FOLDER` stores them in released/FOLDER. Through them, a test pins all
that a resumed run must find unchanged: keys, stage names, hashed names and what seeds derive from.
A FOLDER named new-models-N gets stopped runs of `pretrain --arch` instead, at that day's defaults.
"""

import datetime
import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import fsspec
import made_up
import pandas
import promises
import tiny

import snugfit
from snugfit.data.corpus import gatherer
from snugfit.data.corpus.ledger import Ledger
from snugfit.data.raw import blocks
from snugfit.engine.learner import Learner
from snugfit.models.architectures import describe

_SAME = {"model": "base", "dropout": 0, "lr": 5e-3, "max_steps": 4, "checkpoint_every": 2}
_SAME |= {"device": "cpu", "precision": "fp32", "batch_size": 8, "adam_epsilon": 1e-4}
_IPET = {"method": "ipet", "pattern": ["{mask} of {text}", "{text} a {mask}"], "generations": 2}
_IPET |= {"repetitions": 1, "student_steps": 4, "adapt": 2, "growth": 2}
_IPET |= {"verbalizer": {label: words[0] for label, words in tiny.TOPICS.items()}}
_PHASES = {"phase": ["16:2", "24:2"], "objective": "mlm+nsp", "optimizer": "lamb"}


def _train(task, out, **options):
    return snugfit.train(f"{task}.jsonl", out, **_SAME | options)


def _fewshot(out, **options):
    return snugfit.fewshot("classify.jsonl", out, unlabeled="text", **_SAME | options)


JOBS = {  # each takes its folder, and stops in the step of this number
    **{task: (partial(_train, task), 3) for task in ("multilabel", "regress", "tag", "qa")},
    "seq2seq": (partial(_train, "seq2seq", model="t5"), 3),
    "lora": (partial(_train, "classify", lora=2), 3),
    "phases": (lambda out: snugfit.pretrain("text", out, **_SAME | _PHASES), 3),
    "setfit": (partial(_fewshot, method="setfit"), 3),
    "ipet": (partial(_fewshot, **_IPET), 13),
    "auto": (partial(_fewshot, cloze_model="base", pool_rows=40), 3),
}


NEW_MODELS = {"defaults": {"arch": "bert"}, "recipe": {"config": "roberta"}}


def new_model(name, out):
    """Pre-train a model small enough to store, whose config has no dropout."""
    small = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 32}
    small |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_hidden_layers": 1}
    options = {key: _SAME[key] for key in _SAME.keys() - {"model", "dropout", "lr"}}
    options |= {"size": "tiny", "max_length": 16} | NEW_MODELS[name]
    with patch("snugfit.jobs.pretrain.inputs.describe", lambda *args: describe(*args) | small):
        return snugfit.pretrain(promises.RELEASED / "format-1/store", out, **options)


def fingerprint_of(file, out):
    """That of the data, as a run's manifest has it."""
    snugfit.train(file, out, model="base", max_steps=0, warm_start=False, eval_share=0)
    return json.loads((Path(out) / "snugfit.json").read_text())["fingerprints"]["data"]


@contextmanager
def text_in_small_shards():
    """The address of a file whose date is fixed, as that of no file in a clone is."""
    memory = fsspec.filesystem("memory")
    memory.pipe("/released/text", Path("text").read_bytes())
    file = memory.store["/released/text"]
    file.created = file.modified = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    with (
        patch.multiple(blocks, BLOCK_BYTES=500, _HEAD_BYTES=500),
        patch.object(gatherer, "SHARD_TOKENS", 100),
    ):
        yield "memory://released/text"


def _write_inputs():
    small = {"hidden_size": 6, "intermediate_size": 8, "max_position_embeddings": 32}
    tiny.save_pretrained("base", kind="AutoModelForPreTraining", num_hidden_layers=1, **small)
    shape = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 1}
    made_up.save_writer("t5")
    made_up.writer(**shape, feed_forward_proj="gated-gelu").save_pretrained("t5")
    for task in made_up.TASKS:
        Path(f"{task}.jsonl").write_text("\n".join(map(json.dumps, made_up.rows(task, 24))))
    Path("text").write_text("".join(f"{row['text']}.\n" for row in tiny.rows(60, seed=1)))


def _write_tables(folder):
    folder.mkdir()
    rows, frame = tiny.rows(6), pandas.DataFrame(tiny.rows(6))
    frame.to_csv(folder / "rows.csv", index=False)
    frame.to_csv(folder / "rows.tsv", sep="\t", index=False, encoding="utf-16")
    frame.assign(text=frame.text + " caf\xe9").to_csv(
        folder / "windows.csv", sep=";", index=False, encoding="cp1252"
    )
    frame.to_json(folder / "rows.json", orient="records")
    frame.to_json(folder / "rows.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "rows.parquet")
    frame.to_feather(folder / "rows.arrow")
    frame.to_excel(folder / "rows.xlsx", index=False)
    tagged = [list(zip(*row.values(), strict=True)) for row in made_up.rows("tag", 6)]
    universal = "{0}\t{1}\t_\t{2}\t_\t_\t0\t_\t_\t_".format
    asked = {"id": "1", "question": "with a", "answers": [{"text": "tin", "answer_start": 2}]}
    lines = {
        "fasttext.txt": [f"__label__{row['label']} {row['text']}" for row in rows],
        "labelled.txt": [f"{row['label']} {row['text']}" for row in tiny.rows(30)],
        "tags.conll": ["".join(f"{word} {tag}\n" for word, tag in row) for row in tagged],
        "tags.conllu": [
            "".join(
                universal(n, word, "NOUN" if tag == "O" else "X") + "\n"
                for n, (word, tag) in enumerate(row, 1)
            )
            for row in tagged
        ],
        "squad.json": [
            json.dumps({"data": [{"paragraphs": [{"context": "a tin", "qas": [asked]}]}]})
        ],
        **{f"folders/{row['label']}/{n}.txt": [row["text"]] for n, row in enumerate(rows)},
    }
    for name, content in lines.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(content) + "\n")


def _stopping(owner, name, calls):
    method, left = getattr(owner, name), iter(range(calls))
    return patch.object(owner, name, lambda *args: (next(left), method(*args))[1])


def _store(folder):
    folder.mkdir()
    os.chdir(folder)  # so that no manifest names this machine's paths
    _write_inputs()
    _write_tables(Path("tables"))
    with tempfile.TemporaryDirectory() as runs:
        found = {x.name: fingerprint_of(x, Path(runs, x.name)) for x in Path("tables").iterdir()}
    Path("fingerprints.json").write_text(json.dumps(found, indent=2, sort_keys=True) + "\n")
    for name, (job, stop) in JOBS.items():
        job(f"{name}-finished")
        with _stopping(Learner, "step", stop - 1), suppress(StopIteration):
            job(f"{name}-stopped")
    with text_in_small_shards() as text, _stopping(Ledger, "commit", 2), suppress(StopIteration):
        snugfit.prepare(text, "store-stopped", tokenizer="base")
    for pattern in ("*-finished/checkpoints", "*/report.html", "*/README.md", "*/.lock"):
        for path in Path().glob(pattern):  # a run does without them
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _store_new_models(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as runs:
        metrics = {name: new_model(name, Path(runs, name))["metrics"] for name in NEW_MODELS}
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    for name in NEW_MODELS:
        with _stopping(Learner, "step", 2), suppress(StopIteration):
            new_model(name, folder / name)
        (folder / name / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["SNUGFIT_CACHE"]:
        store = _store_new_models if sys.argv[1].startswith("new-models") else _store
        store(promises.RELEASED / sys.argv[1])
