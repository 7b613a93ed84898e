"""Knowing when not to answer, comparing models, and the report's verdict."""

import csv
import html
import json
import re
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import search_data
import servers
import tiny
import torch
from pyarrow import parquet
from scipy import stats

import snugfit
from snugfit import UserError
from snugfit.engine.device import choose_device
from snugfit.engine.evaluation import outputs_in_order
from snugfit.jobs.inference import against as comparing
from snugfit.jobs.inference import scoring
from snugfit.jobs.inference.trust_file import Trust
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.hub import locate
from snugfit.models.onnx.padded import Padded
from snugfit.tasks.supervised.states import WithStates

RELEASED = Path(__file__).parent / "released"
USUAL = [row["text"] for row in tiny.rows(60, seed=5)]
FOREIGN = ["rare1 rare2 " * 9, "rare7 " * 20]


def noisy(count, seed):
    """Rows of which every fifth names no topic, so that a model can only guess."""
    rows = tiny.rows(count, seed)
    for row in rows[::5]:
        row["text"] = " ".join(word for word in row["text"].split() if word in tiny.FILLER)
    return rows


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder, quick = tmp_path_factory.mktemp("trust"), {"lr": 5e-3, "epochs": 3, "precision": "fp32"}
    snugfit.train(noisy(300, 0), folder, eval=noisy(200, 1), model=base, device="cpu", **quick)
    return folder


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Two random checkpoints for each task."""
    folder, found = tmp_path_factory.mktemp("stock"), {}
    topics, pooled = list(tiny.TOPICS), "ForSequenceClassification"
    heads = {
        "classify": (pooled, topics, {}),
        "multilabel": (pooled, topics, {"problem_type": "multi_label_classification"}),
        "regress": (pooled, ["price"], {}),
        "tag": ("ForTokenClassification", ["O", *(f"B-{x}" for x in topics)], {}),
        "qa": ("ForQuestionAnswering", ["start", "end"], {}),
        "embed": ("", ["none"], {}),
    }
    for task, (head, labels, config) in heads.items():
        found[task] = [
            tiny.save_pretrained(
                folder / f"{task}{depth}",
                kind=f"AutoModel{head}",
                id2label=dict(enumerate(labels[:: 1 if depth == 1 else -1])),
                num_hidden_layers=depth,
                **config,
            )
            for depth in (1, 2)
        ]
    writers = [made_up.save_writer(folder / family, family) for family in made_up.WRITERS]
    return found | {"rank": found["regress"], "seq2seq": writers}


def verdict_in(page):
    table = page.read_text("utf-8").partition('id="verdict">')[2].partition("</table>")[0]
    return html.unescape(re.sub("<.*?>", "", table))


def test_top_k_and_min_score_only_add_and_hold_back(run):
    texts = [row["text"] for row in noisy(20, 2)]
    plain = snugfit.load(run).predict(texts)
    middle = sorted(each["score"] for each in plain)[10]
    found = snugfit.load(run, top_k=9, min_score=middle).predict([*texts, None])
    assert found.pop() == {"label": None, "score": None, "top": None}
    for each, usual in zip(found, plain, strict=True):
        assert each["top"][0] == pytest.approx(usual)
        assert each["label"] == (usual["label"] if each["score"] >= middle else None)
        scores = [x["score"] for x in each["top"]]
        assert (sorted(scores, reverse=True), sum(scores)) == (scores, pytest.approx(1, 1e-5))
    assert 0 < sum(each["label"] is None for each in found) < 20


def test_min_accuracy_gives_what_it_says_on_the_validation_rows(run, said):
    rows = noisy(200, 1)
    found = snugfit.predict(run, rows, min_accuracy=0.95)
    right = [x["label"] == row["label"] for x, row in zip(found, rows, strict=True) if x["label"]]
    assert np.mean(right) > 0.95
    assert 100 < len(right) < 200
    assert f"{len(right) / 200:.0%} of the 200 validation rows, and {np.mean(right):.1%}" in said()
    assert f"Gave no label to {200 - len(right)} of 200 rows" in said()
    with pytest.raises(
        UserError, match=r"(?s)too few rows to tell.* 2,302 .*ask for 0.9\d or less"
    ):
        snugfit.load(run, min_accuracy=0.999)


def test_texts_unlike_the_training_texts_are_marked_and_keep_their_label(run):
    texts = [*FOREIGN, " ".join(USUAL), *USUAL]  # the third takes several windows
    found = snugfit.load(run, off_topic=True).predict(texts)
    marks = [each.pop("off_topic") for each in found]
    assert marks[:2] == [True, True]
    assert sum(marks[3:]) <= 4
    assert found == [pytest.approx(x, abs=1e-5) for x in snugfit.load(run).predict(texts)]


@pytest.mark.parametrize("family", ["bert", "albert", "deberta-v3", "modernbert"])
def test_the_states_are_the_stock_models_in_an_export_too(family):
    shared = {"inner_group_num": 1} if family == "albert" else {"num_hidden_layers": 3}
    model = wrap_classifier(tiny.classifier(family, **shared))
    examples, layer = tiny.examples([9, 3, 5], segments=False), model.topic_layer
    task, device = (
        WithStates(tuple("abc"), layer=layer),
        choose_device("cpu", "fp32", None, training=False),
    )
    found = outputs_in_order(model, task, device, examples).values
    for row, ids in zip(found, map(torch.tensor, tiny.as_lists(examples["tokens"])), strict=True):
        with torch.no_grad():
            output = model.hf_model(ids[None], output_hidden_states=True)
            _, states = Padded(model, layer)(ids[None], torch.ones_like(ids)[None])
        expected = torch.cat([output.logits[0].log_softmax(0), output.hidden_states[2][0].mean(0)])
        np.testing.assert_allclose(row, expected, atol=1e-4)
        np.testing.assert_allclose(states, output.hidden_states[2], atol=1e-4)


def test_null_labels_and_lists_reach_every_kind_of_file(run, cli, save, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_CHUNK_SHARE", 1e-9)  # so that the first chunk shows no type
    data = save("\n".join(json.dumps({"text": x}) for x in (None, "the", USUAL[0])), "new.jsonl")
    flags = "--top-k", 2, "--min-score", 0.9, "--off-topic"
    for name in "a.jsonl", "a.parquet", "a.csv":
        assert cli("predict", run, data, *flags, "--out", tmp_path / name).exit_code == 0
    rows = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [row["label"] for row in rows] == [None, None, "fruit"]
    assert parquet.read_table(tmp_path / "a.parquet").to_pylist() == rows
    cells = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert (cells[1]["label"], json.loads(cells[1]["top"])) == ("", rows[1]["top"])


def test_a_server_holds_back_on_each_route(run):
    options, texts = {"top_k": 2, "min_accuracy": 0.95, "off_topic": True}, ["the", USUAL[0]]
    expected = snugfit.load(run, **options).predict(texts)
    with servers.serving(run, **options) as client:
        found = client.post("/predictions", inputs=texts)
        unsure, sure = client.post("/predict", inputs=[[text] for text in texts])
        config = '<View><Text name="t" value="$text"/><Choices name="c" toName="t">'
        config += "".join(f'<Choice value="{x}"/>' for x in tiny.TOPICS) + "</Choices></View>"
        tasks = [{"data": {"text": text}} for text in texts]
        guesses = client.post("/label-studio/predict", tasks=tasks, label_config=config)["results"]
    for ours, theirs in zip(found, expected, strict=True):
        assert len(ours["top"]) == 2
        assert ours | {"top": 0} == pytest.approx(theirs | {"top": 0}, abs=1e-5)
    assert [each["label"] for each in unsure] == [None]
    assert (len(sure), sure[0]["label"], sure[0]["off_topic"]) == (2, "fruit", False)
    assert [len(each["result"]) for each in guesses] == [0, 1]


def test_a_student_and_a_few_shot_run_store_the_same(run, base, tmp_path):
    quick = {"model": base, "max_steps": 1, "device": "cpu", "eval": tiny.rows(30)}
    snugfit.train(tiny.rows(30), tmp_path / "student", teacher=run, **quick)
    snugfit.fewshot(tiny.rows(18), tmp_path / "few", method="setfit", **quick)
    for name in "student", "few":
        coverage, topic = Trust.read(locate(str(tmp_path / name)))
        assert (coverage.rows, topic.whitening.shape) == (30, (24, 24))
    assert "Its teacher scores" in verdict_in(tmp_path / "student/report.html")


def test_a_flag_that_cannot_work_is_refused(run, trained, stock, tmp_path):
    damaged = shutil.copytree(run, tmp_path / "damaged")
    (damaged / "trust.npz").write_bytes((run / "trust.npz").read_bytes()[:900])
    cases = [
        (RELEASED / "format-1/train-finished", {"off_topic": True}, "an earlier version made it"),
        (RELEASED / "format-1/export", {"min_accuracy": 0.9}, "and export that"),
        (stock["classify"][0], {"min_accuracy": 0.9}, "snugfit did not train it"),
        (trained, {"min_accuracy": 0.9}, "had no validation rows"),
        (damaged, {"off_topic": True}, "cannot read trust.npz"),
        (run, {"min_accuracy": 0.9, "min_score": 0.5}, "Pass only one"),
        (run, {"min_accuracy": 98}, "below 1"),
        (run, {"min_score": 80}, "at most 1"),
        (
            stock["tag"][0],
            {"min_score": 0},
            "--min-score is for classify, but the task here is tag",
        ),
        (stock["regress"][0], {"top_k": 2}, "--top-k is for classify and embed"),
        (stock["embed"][0], {"top_k": 2, "task": "embed"}, "--corpus"),
    ]
    for model, options, message in cases:
        with pytest.raises(UserError, match=message):
            snugfit.load(model, **options)
    (found,) = snugfit.load(RELEASED / "format-1/export", top_k=2, min_score=1).predict("fig")
    assert (found["label"], len(found["top"])) == (None, 2)


def test_two_classifiers_are_compared_row_by_row(run, stock, cli, tmp_path):
    rows, other = noisy(90, 3), stock["classify"][1]
    data = tiny.write_csv(tmp_path / "test.csv", [{"text": "no\nlabel", "label": ""}, *rows])
    result = snugfit.evaluate(run, data, against=other, report=tmp_path / "page.html")
    against, true = result["against"], np.array([row["label"] for row in rows])
    ours, theirs = (np.array([x["label"] for x in snugfit.predict(m, rows)]) for m in (run, other))
    better, worse = (ours == true) & (theirs != true), (ours != true) & (theirs == true)
    assert against["metrics"] == snugfit.evaluate(other, rows)["metrics"]
    assert (against["better"], against["worse"]) == (better.sum(), worse.sum())
    assert against["difference"] == pytest.approx((better.sum() - worse.sum()) / 90)
    assert against["p_value"] == pytest.approx(
        stats.binomtest(worse.sum(), (better | worse).sum()).pvalue
    )
    for each in against["rows"]:
        n = each["row"] - 2  # from 1, and after the row without a label
        shown = each["text"], each["label"], each["predicted"], each["other"]
        assert shown == (rows[n]["text"], true[n], ours[n], theirs[n])
    assert {each["label"] for each in against["labels"]} == set(tiny.TOPICS)
    assert "more than noise" in against["verdict"]
    assert against["verdict"] in verdict_in(tmp_path / "page.html")
    assert against["verdict"] in cli("evaluate", run, data, "--against", other).stdout
    same = snugfit.evaluate(run, rows, against=run)["against"]
    assert (same["difference"], same["p_value"], same["rows"], same["labels"]) == (0, 1, [], [])
    with pytest.raises(UserError, match="a model for the same task"):
        snugfit.evaluate(run, rows, against=stock["tag"][0])


CASES = {
    **{task: (task, made_up.rows(task, 16)) for task in made_up.TASKS[1:]},
    "embed": ("embed", search_data.rows("pairs", 16)),
    "rank": ("rank", search_data.rows("judged", 16)),
    "similar": ("embed", search_data.rows("scored", 16)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_task_has_an_interval_and_a_comparison(case, stock, tmp_path, monkeypatch):
    (task, rows), values = CASES[case], []
    monkeypatch.setattr(comparing, "in_words", lambda scores, *_: values.append(scores.value) or "")
    options = {"task": task, "against": stock[task][1]}
    options |= {"max_new_tokens": 4} if task == "seq2seq" else {}
    result = snugfit.evaluate(stock[task][0], rows, report=tmp_path / "page.html", **options)
    (low, high), other, metric = result["interval"], result["against"], result["metric"]
    assert (metric == "spearman") == (case == "similar")
    assert low <= result["metrics"][metric] <= high
    assert low < high
    assert values == [pytest.approx(result["metrics"][metric])]  # the rows' parts add up to it
    assert other["difference"] == result["metrics"][metric] - other["metrics"][metric]
    assert len(other["rows"]) == other["better"] + other["worse"] > 0
    assert all(1 <= each["row"] <= len(rows) for each in other["rows"])
    assert "95% interval" in verdict_in(tmp_path / "page.html")
    json.dumps(result)


def test_the_report_opens_with_what_was_measured(run):
    accuracy = json.loads((run / "snugfit.json").read_text())["result"]["metrics"]["accuracy"]
    low, high = stats.binomtest(round(200 * accuracy), 200).proportion_ci()
    verdict = verdict_in(run / "report.html")
    assert f"accuracy is {accuracy:.3f} on 200 validation rows" in verdict
    assert 'clearly better than always answering "fruit": 0.335' in verdict
    assert f"{low:.3f} to {high:.3f}" in verdict
    assert "--min-accuracy 0.9" in verdict


def test_a_resumed_run_keeps_its_learning_curve(train, stop_at, tmp_path):
    with stop_at(3):
        train(checkpoint_every=1, epochs=1)
    assert train(checkpoint_every=1, epochs=1)["resumed_from_step"] == 2
    assert "Going from 36 to 72 rows" in (tmp_path / "run/report.html").read_text("utf-8")
