"""Which teachers `fewshot` takes, and how it uses an inference model. Nothing is downloaded."""

import json
import random

import numpy as np
import pytest
import tiny
import torch
import transformers
from sklearn.linear_model import LogisticRegression

import snugfit
from snugfit import UserError
from snugfit.engine.speed import Speed
from snugfit.jobs.fewshot import spec
from snugfit.jobs.fewshot.trial import Trial
from snugfit.models import hub, starts
from snugfit.tasks.fewshot import experts, inference
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.fewshot.inference import RELATIONS

LARGE, SMALL = (start.name for start in starts.ranked((starts.INFERENCE,), True, True))
FAST, MASKED_LM = hub.PRESETS["fast"], "distilbert/distilroberta-base"
TOPICS, POOL = tiny.rows(24), [row["text"] for row in tiny.rows(40, seed=2)]
BRIEF = {"pool_rows": 24, "max_steps": 0}
PAIRS = [
    {"premise": a["text"], "hypothesis": b["text"]}
    for a, b in zip(tiny.rows(90), random.Random(0).sample(tiny.rows(90, seed=1), 90), strict=True)
]


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    """A random inference model, whose head is scaled to give each of its classes to some pairs."""
    folder, kind = tmp_path_factory.mktemp("nli"), "AutoModelForSequenceClassification"
    tiny.save_pretrained(folder, kind=kind, id2label=dict(enumerate(RELATIONS)))
    model, logits = getattr(transformers, kind).from_pretrained(folder), logits_of(folder, PAIRS)
    gain = 4 / logits.std(0)
    model.classifier.weight.data *= gain[:, None]
    model.classifier.bias.data = -gain * logits.mean(0)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def logits_of(folder, pairs):
    sides = ([pair[side] for pair in pairs] for side in ("premise", "hypothesis"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**tokenizer(*sides, padding=True, return_tensors="pt")).logits


def labelled(nli, names):
    classes = logits_of(nli, PAIRS).argmax(1)
    return [pair | {"label": names[n]} for pair, n in zip(PAIRS, classes, strict=True)]


class Hub:
    """Tiny stand-ins for the default models."""

    def __init__(self, folders):
        self.folders, self.asked, self.refused = folders, set(), set()

    def download(self, repo, *_):
        self.asked.add(repo)
        if repo in self.refused:
            raise UserError(f"The model {repo} cannot be downloaded.")
        return self.folders[next(x.trained_on for x in starts.STARTS if x.name == repo)]


@pytest.fixture(autouse=True)
def remote(base, masked_lm, nli, monkeypatch):
    made = Hub({starts.SIMILARITY: base, starts.MASKED_LM: masked_lm, starts.INFERENCE: nli})
    monkeypatch.setattr(hub, "_in_cache", lambda *_: None)
    monkeypatch.setattr(hub, "_download", made.download)
    monkeypatch.setattr(spec, "training_speed", lambda _: Speed(5e10, 2e8))
    return made


@pytest.fixture
def fewshot(tmp_path):
    def run(data, out="run", **options):
        usual = {"precision": "fp32", "device": "cpu", "dropout": 0}
        result = snugfit.fewshot(data, tmp_path / out, **usual | options)
        return result, json.loads((tmp_path / out / "snugfit.json").read_text())

    return run


@pytest.fixture
def skills(monkeypatch):
    """Set the outcome of the trial."""

    def fix(inferred, embedded):
        monkeypatch.setattr(Trial, "of_inference", lambda *_: inferred)
        monkeypatch.setattr(Trial, "of_embeddings", lambda _: embedded)

    return fix


def test_pairs_keep_the_trained_head_whatever_the_labels_are_called(fewshot, nli, said, tmp_path):
    rows = labelled(nli, "cab")
    result, manifest = fewshot(rows[:32], eval=rows[32:], max_steps=0)
    assert result["metrics"]["accuracy"] > 0.8
    assert (manifest["options"]["student"], manifest["plan"]["keeps_head"]) == (LARGE, True)
    assert "0 steps" not in said()
    theirs, classes = logits_of(nli, PAIRS).numpy(), ["abc".index(x["label"]) for x in rows[:32]]
    slopes, biases = inference.regress_on_logits(theirs[:32], np.array(classes), np.zeros((3, 3)))
    ours = logits_of(tmp_path / "run", PAIRS)
    np.testing.assert_allclose(ours, theirs @ slopes.T + biases, atol=1e-3)


def test_the_names_of_relations_need_no_rows(fewshot, nli):
    rows = labelled(nli, RELATIONS)
    result, _ = fewshot(None, labels=RELATIONS[::-1], unlabeled=PAIRS, eval=rows, model=nli)
    assert result["metrics"]["accuracy"] == 1


def test_pairs_that_differ_in_similarity_are_taught_it(fewshot, said):
    same = [pair | {"hypothesis": pair["premise"], "label": 1} for pair in PAIRS[:12]]
    rows = same + [pair | {"label": 0} for pair in PAIRS[12:24]]
    _, manifest = fewshot(rows, unlabeled=PAIRS, max_steps=1)
    assert (manifest["plan"]["keeps_head"], manifest["plan"]["pool_rows"]) == (False, 90)
    assert "similarity" in said()


def test_a_title_and_a_body_are_classified_by_topic(fewshot, monkeypatch, skills):
    skills(0.2, 0.8)
    monkeypatch.setattr(Trial, "of_similarity", lambda _: 0.2)
    _, manifest = fewshot(
        [{"title": "the old"} | row for row in TOPICS], **BRIEF, text=["title", "text"]
    )
    assert (manifest["options"]["nli_model"], manifest["plan"]["compares"]) == (None, False)


def test_an_opinion_that_fits_numbered_labels_replaces_the_masked_lm(fewshot, nli, remote):
    asked = [{"premise": x["premise"], "hypothesis": inference.OPINION[0]} for x in PAIRS]
    logits = logits_of(nli, asked)
    order = (logits[:, 1] - logits[:, 0]).argsort().tolist()
    rows = [{"text": PAIRS[n]["premise"], "label": int(n in order[:8])} for n in order]
    _, manifest = fewshot(rows[:8] + rows[-8:], unlabeled=POOL, max_steps=1)
    assert manifest["plan"]["hypotheses"] == list(inference.OPINION)
    assert remote.asked == {FAST, LARGE}


def test_an_inference_model_that_loses_its_trial_changes_nothing(fewshot, skills, tmp_path):
    skills(0.4, 0.8)
    fewshot(TOPICS, unlabeled=POOL, max_steps=2)
    fewshot(TOPICS, "without", unlabeled=POOL, max_steps=2, nli_model="none")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "without")


@pytest.mark.parametrize(
    ("budget", "labels", "wanted"),
    [(10, 3, {LARGE}), (0.6, 3, {SMALL}), (0.1, 3, set()), (10, 12, {MASKED_LM})],
)
def test_only_what_the_plan_uses_is_downloaded(budget, labels, wanted, fewshot, remote, skills):
    skills(0.9, 0.5)
    rows = [row | {"label": n % labels} for n, row in enumerate(TOPICS)]
    fewshot(rows, unlabeled=POOL * 25, budget=budget, max_steps=0)
    assert remote.asked - {FAST} == wanted


def test_a_default_that_cannot_be_had_is_left_out(fewshot, remote, said):
    remote.refused = {LARGE, SMALL, MASKED_LM}
    result, manifest = fewshot(TOPICS, unlabeled=POOL, max_steps=0)
    assert sum("Leaving out a default teacher" in text for text in result["warnings"]) == 3
    assert manifest["plan"]["patterns"] == 0
    assert "0 steps" not in said()
    with pytest.raises(UserError, match="cannot be downloaded"):
        fewshot(TOPICS, "named", nli_model=SMALL)


@pytest.mark.parametrize("is_pair", [False, True])
def test_a_run_resumes_with_its_teachers(is_pair, fewshot, nli, remote, skills, stop_at, tmp_path):
    rows, pool = (labelled(nli, "abc")[:16], None) if is_pair else (TOPICS, POOL)
    options = {"unlabeled": pool, "max_steps": 4, "checkpoint_every": 2}
    skills(0.9, 0.5)
    remote.refused = {LARGE}
    fewshot(rows, "whole", **options)
    with stop_at(3):
        fewshot(rows, **options)
    skills(0.0, 0.9)
    remote.refused, remote.asked = set(), set()
    with pytest.raises(UserError, match="--nli-model was"):
        fewshot(rows, **options, nli_model="none")
    assert fewshot(rows, **options)[0]["resumed_from_step"] == 2
    assert remote.asked == {FAST, SMALL}
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_a_named_model_stays_the_student(fewshot, base, nli, remote, said):
    rows = labelled(nli, "abc")[:16]
    _, manifest = fewshot(rows, model=base, cloze_model="none", nli_model=nli, max_steps=1)
    assert (manifest["options"]["student"], remote.asked) == (None, set())
    assert "inference" in said().partition("Weights:")[2]
    with pytest.raises(UserError, match="not an inference model"):
        fewshot(rows, "other", nli_model=base)


def test_another_language_gets_multilingual_models(fewshot, remote):
    rows = [row | {"text": f"das ist nicht ein {row['text']}"} for row in TOPICS]
    fewshot(rows, **BRIEF)
    assert remote.asked
    assert all(start.is_multilingual for start in starts.STARTS if start.name in remote.asked)


def test_the_regression_on_logits_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits, classes = 4 * rng.normal(size=(32, 3)), rng.integers(0, 4, 32)
    slopes, biases = inference.regress_on_logits(logits, classes, np.zeros((4, 3)))
    inputs = np.column_stack([(logits - logits.mean(1, keepdims=True)) / 4, np.full(32, 3)])
    plain = LogisticRegression(fit_intercept=False, tol=1e-8).fit(inputs, classes)
    ours = softmax(logits @ slopes.T + biases)
    np.testing.assert_allclose(ours, plain.predict_proba(inputs), atol=1e-4)


def test_one_other_label_stands_for_the_remaining_relations():
    weights = inference.name_weights(["not_entailment", "ENTAILS"], RELATIONS)
    assert weights.tolist() == [[0.5, 0, 0.5], [0, 1, 0]]
    assert not inference.name_weights(["entailment", "a", "b"], RELATIONS).any()


def test_a_skewed_pool_does_not_move_the_boundary():
    values = np.array([[-1.0], [1.0], [1.0], *[[1.0]] * 50])
    assert experts.anchored(values, np.array([0, 1, 1]))[:2, 0].tolist() == pytest.approx([-1, 1])
