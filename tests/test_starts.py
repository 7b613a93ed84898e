"""--model auto and --budget, with tiny models standing in for those of the hub."""

import json
import shutil

import made_up
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import snugfit
from snugfit import UserError
from snugfit.data.dataset.language import is_english
from snugfit.data.schema.rows import Row
from snugfit.data.schema.task_schemas import SCHEMAS
from snugfit.jobs import defaults
from snugfit.jobs.finetune import budget, trials
from snugfit.jobs.finetune.starts import Need
from snugfit.jobs.options import TrainOptions
from snugfit.models import hub
from snugfit.models.starts import STARTS

FAST, MULTILINGUAL = hub.PRESETS["fast"], hub.PRESETS["multilingual"]
NLI, SQUAD = "cross-encoder/nli-deberta-v3-xsmall", "deepset/tinyroberta-squad2"
LARGE = "FacebookAI/roberta-base"
QUICK = {"lr": 5e-3, "epochs": 2, "device": "cpu", "precision": "fp32"}
PAIRS = [row | {"text_pair": "a fig"} for row in tiny.rows(30)]
GERMAN = [row | {"text": f"{row['text']} und das ist nicht"} for row in tiny.rows(30)]


@pytest.fixture(scope="module")
def blind(base, tmp_path_factory):
    """A model that sees no difference between texts, and that a few steps cannot mend."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("blind") / "model")
    weights = tiny.weights(folder)
    silent = {name: torch.zeros_like(x) for name, x in weights.items() if "LayerNorm" in name}
    save_file(weights | silent, folder / "model.safetensors")
    return folder


@pytest.fixture
def cache(base, monkeypatch):
    """The hub's cache, by name. What is not in it cannot be downloaded."""

    def download(repo, *_):
        asked.append(repo)
        raise hub.OfflineError("no network") if cached.get("offline") else UserError("refused")

    asked = []
    cached = dict.fromkeys((start.name for start in STARTS), base) | {"asked": asked}
    monkeypatch.setattr(hub, "_in_cache", lambda repo, *_, **__: cached.get(repo))
    monkeypatch.setattr(hub, "_download", download)
    return cached


def manifest(folder):
    return json.loads((folder / "snugfit.json").read_text("utf-8"))


@pytest.mark.parametrize(
    ("need", "expected"),
    [
        (Need("single texts", True, 10_000, False), FAST),
        (Need("single texts", True, 10_000, True), "sentence-transformers/all-mpnet-base-v2"),
        (Need("single texts", True, 5_000_000, True), FAST),
        (Need("single texts", False, 500, False), MULTILINGUAL),
        (Need("pairs", True, 500, False), NLI),
        (Need("pairs", True, 500, True), "cross-encoder/nli-deberta-v3-base"),
        (Need("pairs", False, 500, False), MULTILINGUAL),
        (Need("answers", True, 500, False), SQUAD),
        (Need("answers", False, 500, False), "distilbert/distilbert-base-multilingual-cased"),
        (Need("tags", True, 500, False), "distilbert/distilroberta-base"),
        (Need("tags", False, 500, True), "FacebookAI/xlm-roberta-base"),
        (Need("written text", True, 500, False), "google-t5/t5-small"),
    ],
)
def test_the_start_follows_the_task_the_language_the_size_and_the_device(need, expected):
    assert need.ranking[0].name == expected
    assert need.kind != "tags" or need.ranking[0].is_cased


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("where is the café that I paid for", True),
        ("red running shoes size 9", True),
        ("dónde está mi tarjeta", False),
        ("saya tidak bisa masuk", False),
        ("где моя карта", False),
        ("我的卡在哪里", False),
    ],
)
def test_english_is_told_from_other_languages(text, expected):
    assert is_english([Row((text,), None, 0, 0)] * 20) == expected


@pytest.mark.parametrize(
    ("rows", "start"), [(tiny.rows(30), FAST), (PAIRS, NLI), (GERMAN, MULTILINGUAL)]
)
def test_the_choice_is_printed_and_reported(cache, rows, start, tmp_path, said):
    result = snugfit.train(rows, tmp_path, max_steps=1, device="cpu")
    assert (result["model"], result["candidates"]) == (start, [])
    assert f"Starting from {start}" in said()
    assert "Warm start" in said()
    assert f'base_model: "{start}"' in (tmp_path / "README.md").read_text("utf-8")
    layers = transformers.AutoConfig.from_pretrained(tmp_path).num_hidden_layers
    assert layers == 2 + (start == MULTILINGUAL)  # the layer that takes the mean


def test_a_head_for_answers_is_kept(cache, tmp_path):
    cache[SQUAD] = tiny.save_pretrained(tmp_path / "qa", kind="AutoModelForQuestionAnswering")
    snugfit.train(made_up.rows("qa", 12), tmp_path / "run", **QUICK | {"lr": 0})
    tiny.assert_same_weights(tmp_path / "run", cache[SQUAD])


@pytest.mark.parametrize("model", [None, NLI])
def test_an_inference_head_is_kept_only_for_its_own_labels(cache, model, trained, tmp_path):
    cache[NLI], options = trained, QUICK | {"model": model, "lr": 0}
    snugfit.train(PAIRS, tmp_path / "same", **options)
    tiny.assert_same_weights(tmp_path / "same", trained)
    two = [row | {"label": "fruit" if row["label"] == "fruit" else "other"} for row in PAIRS]
    snugfit.train(two, tmp_path / "other", **options)
    assert snugfit.load(tmp_path / "other").labels == ("fruit", "other")


@pytest.mark.parametrize("offline", [False, True])
def test_it_goes_on_with_the_best_start_at_hand(cache, offline, tmp_path, said):
    del cache[NLI], cache[FAST]
    cache["offline"] = offline
    result = snugfit.train(PAIRS, tmp_path, max_steps=1, device="cpu")
    assert result["model"] == "distilbert/distilroberta-base"
    assert cache["asked"] == ([NLI] if offline else [NLI, FAST])
    assert any(NLI in warning for warning in result["warnings"])
    assert "the best at hand" in said()


def test_with_no_start_at_hand_it_says_what_to_do(cache, tmp_path):
    for start in STARTS:
        del cache[start.name]
    with pytest.raises(UserError, match=r"cannot be downloaded(.|\n)*--model"):
        snugfit.train(PAIRS, tmp_path / "run", device="cpu")


@pytest.mark.parametrize("began", ["with a fallback", "before auto"])
def test_a_run_resumes_with_its_own_start(cache, began, blind, stop_at, tmp_path):
    del cache[NLI]
    options = QUICK | {"checkpoint_every": 1}
    first = options | {"model": "fast" if began == "before auto" else None}
    snugfit.train(PAIRS, tmp_path / "whole", **first)
    with stop_at(3):
        snugfit.train(PAIRS, tmp_path / "run", **first)
    if began == "before auto":
        old = {k: v for k, v in manifest(tmp_path / "run").items() if k not in ("auto", "starts")}
        (tmp_path / "run/snugfit.json").write_text(json.dumps(old))
    cache[NLI] = blind
    result = snugfit.train(PAIRS, tmp_path / "run", **options)
    assert (result["model"], result["resumed_from_step"]) == (FAST, 2)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.fixture
def race(cache, base, blind, data, tmp_path):
    """A run with ample time, in which only one start can learn, and not the first."""
    cache |= dict.fromkeys((start.name for start in STARTS), blind) | {LARGE: base}
    return lambda out, **more: snugfit.train(data, tmp_path / out, budget=600, **QUICK | more)


def test_a_budget_finds_the_best_start_and_resumes_without_repeating_a_trial(
    race, stop_at, monkeypatch, tmp_path
):
    lines = []
    whole = race("whole", on_log=lines.append)
    scores = {each["model"]: each["score"] for each in whole["candidates"]}
    assert whole["model"] == max(scores, key=scores.get) == LARGE
    assert len(scores) == 5
    assert scores[FAST] < 0.5 < scores[LARGE]
    assert manifest(tmp_path / "whole")["settings"]["model"] == LARGE
    assert f"<b>{LARGE}</b> (chosen)" in (tmp_path / "whole/report.html").read_text("utf-8")
    assert not list((tmp_path / "whole").glob("checkpoints/stage-*"))
    assert {line["step"] for line in lines} == {10, whole["steps"]}  # none of the trials'

    with stop_at(15):  # in the second start's trial
        race("run")
    tried, run = [], trials.Trials._try
    monkeypatch.setattr(trials.Trials, "_try", lambda *args: (tried.append(args[1]), run(*args))[1])
    with stop_at(15):  # in the winner's own run
        race("run", checkpoint_every=1)
    assert race("run")["resumed_from_step"] == 2
    assert [name.split("-")[0] for name in tried] == ["tuned"]
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_small_lead_is_not_enough_and_rates_are_tried(cache, monkeypatch, tmp_path, said):
    def scored(_, __, start, ___):
        return trials.Outcome("f1", 0.5 if start.model[0] == usual else 0.52, 0, (0, 1e-3, 0), 0)

    usual = "distilbert/distilroberta-base"
    monkeypatch.setattr(trials.Trials, "_try", scored)
    result = snugfit.train(made_up.rows("tag", 24), tmp_path, budget=600, epochs=1, device="cpu")
    assert len(result["candidates"]) > 1
    assert result["model"] == usual
    assert said().count(f"Trial of {result['model']}") == 3


def test_a_budget_that_is_too_short_downloads_no_other_start(cache, data, base, tmp_path):
    for start in STARTS[1:]:
        del cache[start.name]
    result = snugfit.train(data, tmp_path, budget=1e-4, device="cpu")
    assert cache["asked"] == []
    assert result["steps"] == 0
    assert result["metrics"]["accuracy"] > 0.5
    assert any("longer than the --budget" in warning for warning in result["warnings"])


def test_a_loop_that_is_slower_than_its_trial_stops_and_validates(train, monkeypatch, said):
    monkeypatch.setattr("snugfit.jobs.finetune.race._OVERTIME", -2)
    result = train(budget=600)
    assert result["steps"] == 1
    assert "Step 1: validation" in said()
    assert "the time is up" in said()


@given(
    st.floats(60, 1e5),
    st.integers(10, 10**6),
    st.integers(0, 2000),
    st.floats(1e-4, 0.02),
    st.sampled_from([None, 1.0]),
    st.sampled_from([0, 6]),
)
def test_the_final_plan_fits_its_time(seconds, examples, eval_rows, example, epochs, layers):
    options, pace = TrainOptions(epochs=epochs), budget.Pace(1, example, example / 3, layers, 1 / 6)
    sizes = defaults.DataSizes(examples, 2, held_out_rows=eval_rows)
    usual = defaults.choose_hyperparameters(options, tiny.config("bert"), 9, sizes)
    plan = budget.Planner(usual, pace, examples, eval_rows, options).plan(seconds)
    trained, frozen = plan.steps * min(plan.batch_size, examples), plan.freeze_layers / 6
    unread = min(trained, examples) * (1 - plan.warm_start_rows / examples)
    rows = (1 - frozen) * trained + budget.FORWARD * (plan.warm_start_rows + frozen * unread)
    scored = eval_rows * max(-(-plan.steps // plan.eval_every), 1)
    assert rows * example + scored * pace.scored_row <= seconds
    assert plan.steps <= usual.steps * (1 if epochs else 2)
    assert plan.steps >= usual.steps or seconds < 4 * example * usual.steps * 32 + 200


@pytest.mark.parametrize(
    ("seconds", "given", "frozen"),
    [(10, {}, 5), (50, {}, 5), (100, {}, 3), (300, {}, 0), (50, {"freeze_layers": 0}, 0)],
)
def test_less_time_freezes_more_layers(seconds, given, frozen):
    options, pace = TrainOptions(**given), budget.Pace(0.3, 0.008, 0.0025, 6, 1 / 5.3)
    config, sizes = tiny.config("bert", hidden_size=384, num_hidden_layers=6), (10_000, 77)
    usual = defaults.choose_hyperparameters(options, config, 9, defaults.DataSizes(*sizes))
    plan = budget.Planner(usual, pace, 10_000, 500, options).plan(seconds)
    assert (plan.freeze_layers, plan.lr) == (frozen, pytest.approx(6e-4 / (6 - frozen)))
    assert plan.eval_every >= plan.steps or not frozen


def test_a_short_budget_stores_the_layers_that_it_freezes(train, monkeypatch, tmp_path, said):
    slow = trials._with_layers
    monkeypatch.setattr(trials, "_with_layers", lambda *x: slow(*x)._replace(example=200))
    result = train(budget=600)
    assert "with 1 layer frozen" in said()
    settings = manifest(tmp_path / "run")["settings"]
    assert (settings["freeze_layers"], settings["steps"]) == (1, result["steps"])


def test_a_short_budget_freezes_nothing_where_layers_share_weights(train, monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "fit", lambda *_: 30.0)  # seconds for each token
    result = train(model=tiny.save_pretrained(tmp_path / "albert", "albert"), budget=600)
    assert 0 < result["steps"] < 12
    assert manifest(tmp_path / "run")["settings"]["freeze_layers"] == 0


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from("xy")), min_size=2))
def test_folds_hold_every_row_once_and_share_no_context(cells):
    rows = [Row((question, context), (), 0, n) for n, (context, question) in enumerate(cells)]
    first, second = trials.halves(rows, SCHEMAS["qa"])
    assert first
    assert second
    assert sorted(row.number for row in first + second) == list(range(len(rows)))
    if len({context for context, _ in cells}) > 1:
        assert not {row.texts[1] for row in first} & {row.texts[1] for row in second}
