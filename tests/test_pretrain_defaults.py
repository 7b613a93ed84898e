"""What `pretrain` chooses for a new model, and how it fits a run into a budget."""

import json
import shutil

import promises
import pytest
import stored_jobs
import texts
import tiny
import torch
import transformers

import snugfit
from snugfit import UserError
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.parsing import RECIPES, parse, with_config
from snugfit.jobs.pretrain import budget, defaults
from snugfit.models.architectures import describe
from snugfit.models.initialization import initialize
from snugfit.models.loading import new_config, new_language_model

NEW = {"arch": "bert", "size": "tiny", "max_length": 16, "device": "cpu", "precision": "fp32"}


@pytest.fixture
def pretrain(store, tmp_path):
    return lambda out="run", **options: snugfit.pretrain(store, tmp_path / out, **NEW | options)


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("arch", ["bert", "roberta", "t5"])
def test_the_first_layer_looks_at_the_neighbours_and_berts_cls_ends_up_seeing_the_whole_text(arch):
    tokenizer = texts.tokenizer()
    config = new_config(describe(arch, "tiny", tokenizer, 3, 64) | {"attn_implementation": "eager"})
    torch.manual_seed(0)
    model = new_language_model(config, pairs=False).hf_model
    initialize(model, torch.ones(len(tokenizer)))
    encoder = model.encoder if arch == "t5" else model.base_model
    tokens = torch.randint(5, len(tokenizer), (1, 300))
    (first,), (last,) = encoder(tokens, output_attentions=True).attentions
    assert min(first[0].diagonal(-1).mean(), first[1].diagonal(1).mean()) > 0.5
    assert arch == "t5" or last[:, 0, 150:].sum(1).min() > 0.4


def test_a_new_model_starts_at_the_frequencies_and_keeps_dropout_for_fine_tuning(
    pretrain, tmp_path
):
    untrained, started = pretrain("none", max_steps=0), pretrain(max_steps=1, lr=0)
    assert started["metrics"]["loss"] < untrained["metrics"]["loss"] - 0.4
    settings = read(tmp_path / "run/snugfit.json")["settings"]
    assert (settings["optimizer"], settings["dropout"]) == ("muon", 0)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run").hidden_dropout_prob == 0.1
    assert pretrain(max_steps=1, lr=0, optimizer="muon") == started
    with pytest.raises(UserError, match='--optimizer was "muon" and is now "adamw"'):
        pretrain(max_steps=1, lr=0, optimizer="adamw")


@pytest.mark.parametrize("arch", ["bert", "t5"])
def test_the_held_out_masks_do_not_follow_the_masking_rate(arch, pretrain):
    usual, more = (pretrain(str(x), arch=arch, max_steps=0, mask_rate=x) for x in (0.15, 0.4))
    assert usual["metrics"] == more["metrics"]


def test_after_many_epochs_the_model_with_the_lowest_loss_is_kept(pretrain, tmp_path):
    result = pretrain(eval_share=0.98, epochs=12, batch_size=64, lr=0.3, eval_every=1, warmup=0.99)
    log = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    losses = [line["validation"]["loss"] for line in log if "validation" in line]
    assert result["metrics"]["loss"] == min(losses) < losses[-1]


@pytest.mark.parametrize("given", [*(with_config({}, name) for name in RECIPES), {"model": "a"}])
def test_recipes_and_trained_models_get_none_of_the_tuned_defaults(given):
    options = parse(PretrainOptions, given)
    assert not defaults.is_tuned(options)
    assert defaults.with_defaults(options, given, None) == options


@pytest.mark.parametrize("name", stored_jobs.NEW_MODELS)
def test_a_new_model_that_was_begun_with_other_defaults_keeps_them(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(promises.RELEASED / "new-models-1", tmp_path / "stored"))
    manifest = tmp_path / "stored" / name / "snugfit.json"
    settings, result = read(manifest)["settings"], stored_jobs.new_model(name, name)
    assert read(manifest)["settings"].items() >= settings.items()
    assert result["resumed_from_step"] == 2
    assert result["metrics"] == pytest.approx(
        read(tmp_path / "stored/metrics.json")[name], rel=1e-4
    )


@pytest.fixture
def pace(monkeypatch):
    """A machine whose trials take no time, and measure a second for every row."""

    def time_plan(_stages, _parts, plan, _seconds):
        return budget.Pace(0, [phase.batch_size for phase in plan.phases], 0)

    monkeypatch.setattr(budget, "_time_plan", time_plan)
    monkeypatch.setattr(budget, "_END_SECONDS", 0)


@pytest.mark.usefixtures("pace")
def test_a_budget_sets_the_steps_and_the_decay_and_a_resumed_run_keeps_them(
    pretrain, tmp_path, stop_at, monkeypatch
):
    options = {"budget": 0.79, "checkpoint_every": 2}  # 47 seconds, so 5 steps of 8 rows
    whole = pretrain("whole", max_steps=5, batch_size=8)
    with stop_at(4):
        pretrain(**options)
    monkeypatch.delattr(budget, "_time_plan")
    result = pretrain(**options)
    assert (result["resumed_from_step"], result["metrics"]) == (2, whole["metrics"])
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert read(tmp_path / "run/snugfit.json")["settings"]["batch_size"] == 8


@pytest.mark.usefixtures("pace")
def test_a_budget_shortens_all_phases_alike(pretrain, tmp_path):
    pretrain(budget=0.79, max_length=None, phase=["16:40,batch-size=8", "24:20,batch-size=4"])
    phases = read(tmp_path / "run/snugfit.json")["settings"]["phases"]
    assert [phase["examples"] for phase in phases] == [4 * 8, 2 * 4]


def test_a_budget_never_lengthens_a_run_and_always_leaves_a_step(pretrain, tmp_path, said):
    pretrain("plain", max_steps=2, batch_size=2)
    pretrain(max_steps=2, batch_size=2, budget=60)
    tiny.assert_same_weights(tmp_path / "plain", tmp_path / "run")
    assert pretrain("late", budget=1e-6)["steps"] == 1
    assert "longer than the --budget" in said()
