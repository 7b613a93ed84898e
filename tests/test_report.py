"""The report, the model card and the temperature."""

import json
import os
import re
import shutil
import subprocess

import made_up
import numpy as np
import pytest
import tiny
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss

import snugfit
from snugfit.jobs.report.card import write_card
from snugfit.jobs.report.charts import Axis
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.metrics import calibration

HOSTILE = "</title></svg><script>document.title='x'</script><img/src=x>"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
SECTIONS = {
    "classify": ["Each label", "Confusion", "Calibration", "Labels to check"],
    "multilabel": ["Each label", "Examples"],
    "regress": ["Predicted against labelled"],
    "tag": ["Each label", "Examples"],
    "qa": ["Examples"],
    "seq2seq": ["Examples"],
    "mlm+nsp": ["Examples"],
    "span": ["Examples"],
}


def hostile(task):
    rows = made_up.rows(task, 24)
    for row in rows:
        if task == "tag":
            row["tokens"][0] = HOSTILE
        else:
            row[next(iter(row))] += f" {HOSTILE}\x1b"
    if task == "classify":
        return [row | {"label": f"{n % 3}{HOSTILE}"} for n, row in enumerate(rows[::-1] + rows[:1])]
    return rows


@pytest.fixture(scope="module")
def runs(base, store, tmp_path_factory):
    folder, writer = tmp_path_factory.mktemp("reports"), None
    for task in SECTIONS:
        quick = {"max_steps": 2, "eval_every": 1, "device": "cpu", "precision": "fp32"}
        if task in made_up.TASKS:
            writer = made_up.save_writer(folder / "t5") if task == "seq2seq" else base
            snugfit.train(
                hostile(task), folder / task, eval=hostile(task), model=writer, task=task, **quick
            )
        else:
            shape = {"arch": "t5" if task == "span" else "bert", "size": "tiny", "max_length": 24}
            snugfit.pretrain(store, folder / task, objective=task, batch_size=4, **shape, **quick)
    return folder


def headings(page):
    return re.findall("<h2>(.*?)</h2>", page)


@pytest.mark.parametrize("task", SECTIONS)
def test_each_run_has_its_findings_and_a_card(task, runs, tmp_path):
    page = (runs / task / "report.html").read_text(encoding="utf-8")
    first = ["When not to answer"] * (task == "classify")
    assert headings(page) == [*first, "Learning curves", *SECTIONS[task], "Settings"]
    assert ('id="verdict"' in page) == (task in made_up.TASKS)
    assert not re.search(r"<(script|img|link)|href=|\x1b", page)
    assert ("&lt;script&gt;" in page) == (task in made_up.TASKS and task != "regress")
    card = ModelCard.load(runs / task / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    assert "script" not in card.content
    if task in made_up.TASKS:
        snugfit.evaluate(runs / task, hostile(task), report=tmp_path / "new.html")
        expected = [heading for heading in headings(page) if heading != "Learning curves"]
        assert headings((tmp_path / "new.html").read_text("utf-8")) == expected


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.slow
def test_a_browser_shows_users_text_as_text(runs, tmp_path):
    quiet = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
    command = [BROWSER, "--headless", "--no-first-run", *(f"--disable-{x}" for x in quiet)]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    # Without its policy, so that the escaping alone is tested.
    pages = [(runs / task / "report.html").read_text("utf-8") for task in SECTIONS]
    (tmp_path / "all.html").write_text("".join(pages).replace("Content-Security", "No"), "utf-8")
    command += [
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "all.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    assert re.search("<title>(.*?)</title>", shown)[1] == "classify"
    assert not re.search("<(script|img)", shown)
    assert headings(shown) == headings("".join(pages))


def test_a_card_names_a_base_model_of_the_hub(runs, tmp_path):
    manifest = json.loads((runs / "tag/snugfit.json").read_text())
    manifest |= {"model_revision": "abc", "options": {"model": "fast"}}
    write_card(tmp_path / "README.md", manifest, manifest["result"])
    data = ModelCard.load(tmp_path / "README.md").data
    assert data.base_model == "sentence-transformers/all-MiniLM-L6-v2"
    assert data.pipeline_tag == "token-classification"


def test_the_temperature_of_logits_that_are_twice_too_large_is_two():
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.normal(size=(8000, 4))
    true = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    found = calibration.tempered(calibration.metric_state(2 * logits, true))
    assert found["temperature"] == 2
    assert found["loss"] / 8000 == pytest.approx(log_loss(true, softmax(logits)))
    assert all(abs(b.score - b.accuracy) < 0.05 for b in calibration.bins_of(found) if b.rows > 300)


def test_the_saved_model_has_the_temperature_and_wrong_labels_come_first(train, tmp_path, said):
    rows = tiny.rows(120, seed=1)
    for row in rows[:36:3]:
        row["label"] = "metal"
    result = train(eval=rows, epochs=8)
    assert "Divided the logits by" in said()
    assert snugfit.evaluate(tmp_path / "run", rows)["metrics"] == pytest.approx(
        result["metrics"], 1e-5
    )
    page = (tmp_path / "run/report.html").read_text("utf-8").partition('id="mistakes"')[2]
    assert {int(n) for n in re.findall(r'<tr><td class="number">(\d+)', page)[:8]} < set(
        range(1, 36, 3)
    )
    (tmp_path / "run/report.html").unlink()
    assert train(eval=rows, epochs=8) == result


@given(st.lists(st.floats(-1e12, 1e12).map(lambda x: round(x, 9)), min_size=1))
def test_an_axis_takes_in_its_values(values):
    axis = Axis.over("", values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(-1e-5 <= axis.share(value) <= 1 + 1e-5 for value in values)
