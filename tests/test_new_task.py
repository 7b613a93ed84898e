"""A new task is one class and a row in each of two tables. Here is one, through every command."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import transformers

import snugfit
from snugfit.core.examples import Ragged
from snugfit.data.schema.cells import read_number
from snugfit.data.schema.task_schemas import SCHEMAS, Schema
from snugfit.tasks.registry import TASKS, TaskInfo
from snugfit.tasks.supervised.sequence import Batch, encode_texts, outputs_of, pack_for_first_token
from snugfit.tasks.task import Supervised


@dataclass(frozen=True)
class Count(Supervised):
    """Poisson regression: the model gives the logarithm of a rate."""

    labels: tuple[str, ...]
    metric: str = "exact"

    name = "count"
    choices = ("exact", "loss")

    def encode(self, rows, tokenizer):
        counts = np.array([row.label for row in rows], np.float32)
        return encode_texts(rows, tokenizer, count=Ragged.from_scalars(counts))

    def collate(self, examples):
        counts = examples["count"].values if "count" in examples.columns else None
        return Batch(pack_for_first_token(examples), counts)

    def counts(self, examples):
        return {"count": len(examples)}

    def losses(self, model, batch):
        logs = self.outputs(model, batch)
        return {"count": (logs.exp() - batch.targets * logs).sum()}

    def outputs(self, model, batch):
        return model(batch.inputs)[:, 0]

    def predict(self, rows, tokenizer, run):
        return [{"count": round(rate)} for rate in np.exp(outputs_of(rows, tokenizer, run))]

    def metric_state(self, rows, tokenizer, run):
        true, logs = np.array([row.label for row in rows]), outputs_of(rows, tokenizer, run)
        right = np.exp(logs).round() == true
        return {"rows": len(rows), "loss": (np.exp(logs) - true * logs).sum(), "exact": right.sum()}

    def metrics(self, state):
        return {name: float(state[name] / state["rows"]) for name in self.choices}


@pytest.fixture
def counts(monkeypatch, tmp_path):
    for name in snugfit.__all__:  # a function lists the tasks in its docstring when first imported
        getattr(snugfit, name)
    monkeypatch.setitem(SCHEMAS, "count", Schema("number", read_number))
    monkeypatch.setitem(TASKS, "count", TaskInfo(Count, "regress", "Counting"))
    rows = [row | {"label": list(tiny.TOPICS).index(row["label"]) + 1} for row in tiny.rows(200)]
    return tiny.write_csv(tmp_path / "counts.csv", rows), rows


def test_a_registered_task_is_checked_trained_scored_and_served(counts, train, base, cli, tmp_path):
    (data, rows), run = counts, tmp_path / "run"
    assert snugfit.check(data, task="count", model=base)["task"] == "count"
    result = train(data, task="count", epochs=20)
    assert (result["task"], set(result["metrics"])) == ("count", {"exact", "loss"})
    assert snugfit.evaluate(run, data)["metrics"]["exact"] > 0.9
    assert snugfit.load(run).predict(rows[0]["text"]) == [{"count": 1}]
    assert json.loads(cli("predict", run, "--input", rows[1]["text"]).stdout) == {"count": 2}
    converted = cli("convert", data, "--task", "count").stdout.splitlines()
    assert json.loads(converted[0]) == rows[0]
    assert "text-classification" in (run / "README.md").read_text()
    assert "exact" in (run / "report.html").read_text()
    assert transformers.AutoModelForSequenceClassification.from_pretrained(run).num_labels == 1


def test_a_registered_task_refuses_the_options_of_others(counts, train):
    with pytest.raises(
        snugfit.UserError, match="--beams is for seq2seq, but the task here is count"
    ):
        train(counts[0], task="count", beams=2)


def test_both_tables_have_the_same_tasks():
    assert list(SCHEMAS) == list(TASKS) == [info.kind.name for info in TASKS.values()]
