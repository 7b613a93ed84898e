"""--freeze-layers, and the stored outputs of those layers."""

import made_up
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit import UserError
from snugfit.core.cache import cache_folder
from snugfit.engine.device import choose_device
from snugfit.models.backbones.hidden_states import HiddenStates
from snugfit.models.freezing import freeze_layers, storing_states
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.tasks.supervised.classify import Classify

CPU = choose_device("cpu", "fp32", None, training=False)
TASK = Classify(("a", "b", "c"))
LENGTHS = [150, 9, 9, 8, 3, 70, 2, 1]


def logits(model, examples):
    return model(CPU.put(TASK.collate(examples)).inputs)


def changed(run, start):
    before, after = tiny.weights(start), tiny.weights(run)
    inner = {name.removeprefix("bert."): x for name, x in after.items()}
    return {name for name, x in before.items() if not torch.equal(x, inner[name])}


@pytest.fixture
def computed(monkeypatch):
    """The number of sequences in each pass through the frozen layers."""
    counts, compute = [], HiddenStates._compute
    monkeypatch.setattr(
        HiddenStates, "_compute", lambda *x: (counts.append(len(x[1][0])), compute(*x))[1]
    )
    return counts


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in sorted(tiny.PACKED.keys() - {"albert"})),
        ("deberta-v3", {"conv_kernel_size": 3}),
        ("modernbert", {"classifier_pooling": "mean"}),
    ],
)
def test_stored_states_give_the_stock_outputs_and_gradients(family, changes, computed):
    depth = "n_layers" if family == "distilbert" else "num_hidden_layers"
    stock = tiny.classifier(family, **{depth: 3}, **changes).float()
    examples = tiny.examples(LENGTHS, segments=family in tiny.WITH_SEGMENTS)
    freeze_layers(stock, 1)
    model = wrap_classifier(stock)
    with storing_states(model, 1, family):
        logits(model, examples.take(torch.tensor([5, 2, 2]).numpy()))
        outputs = logits(model, examples), tiny.stock_logits(stock, examples)
    assert computed == [3, len(LENGTHS) - 2]
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    ours, plain = ([x, *torch.autograd.grad(x.sin().sum(), trained)] for x in outputs)
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=2e-4)


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), min_size=1, max_size=4))
def test_rows_that_differ_only_in_their_segments_keep_their_own_states(batches):
    examples = tiny.examples([4, 4, 4, 7, 1, 2])
    examples["tokens"].values[4:12] = [*examples["tokens"].values[:4]] * 2
    examples["segments"].values[4:8] = 1
    model = wrap_classifier(tiny.classifier("bert").float())
    plain = logits(model, examples)
    with storing_states(model, 2, "segments"):
        for rows in map(torch.tensor, batches):
            torch.testing.assert_close(logits(model, examples.take(rows.numpy())), plain[rows])


@pytest.mark.parametrize("lora", [None, 2])
def test_only_the_layers_above_train_and_each_row_passes_the_others_once(
    lora, train, base, computed, tmp_path
):
    result = train(freeze_layers=1, epochs=3, eval_every=4, lora=lora)
    moved = changed(tmp_path / "run", base)
    assert {name.partition(".layer.")[2][:1] or name[:6] for name in moved} == {"1", "pooler"}
    assert sum(computed) <= result["rows"] + result["eval_rows"]
    assert result["metrics"]["accuracy"] > 0.8
    assert not list(cache_folder().glob("states/*"))


def test_a_full_cache_changes_only_the_time(train, computed, monkeypatch, said, tmp_path):
    train(freeze_layers=1, out="stored")
    once = sum(computed)
    monkeypatch.setattr("snugfit.models.freezing.bound", lambda _: 70_000)
    train(freeze_layers=1)
    assert "no room" in said()
    assert sum(computed) > 3 * once
    outputs = [snugfit.load(tmp_path / run).predict(["a fig", "tin"]) for run in ("stored", "run")]
    assert [x["score"] for x in outputs[0]] == pytest.approx([x["score"] for x in outputs[1]], 1e-2)


def test_a_stopped_run_finds_its_states_again(train, stop_at, computed, tmp_path):
    options = {"freeze_layers": 1, "warm_start": False, "checkpoint_every": 2}
    train(out="whole", **options)
    once = sum(computed)
    with stop_at(4):
        train(**options)
    assert train(**options)["resumed_from_step"] == 2
    assert sum(computed) == 2 * once
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("task", ["tag", "qa", "regress"])
def test_other_tasks_train_as_they_would_without_the_store(task, train, monkeypatch, tmp_path):
    rows, options = made_up.rows(task, 24), {"freeze_layers": 1, "dropout": 0, "lr": 1e-3}
    stored = train(rows, "stored", **options)
    monkeypatch.setattr("snugfit.jobs.finetune.parts.can_store_states", lambda _: False)
    assert train(rows, **options)["metrics"] == pytest.approx(stored["metrics"], 1e-4, 1e-4)


def test_t5_freezes_its_encoders_lower_layers(train, tmp_path):
    start = made_up.save_writer(tmp_path / "t5")
    train(made_up.rows("seq2seq", 16), model=start, freeze_layers=1, epochs=1, eval_share=0)
    blocks = {name.partition(".layer.")[0] for name in changed(tmp_path / "run", start)}
    assert {"encoder.block.1", "decoder.block.0"} <= blocks
    assert not blocks & {"encoder.block.0", "shared.weight"}


def test_an_architecture_that_runs_its_own_module_is_frozen_too(train, tmp_path):
    start = tiny.save_pretrained(tmp_path / "xlnet", "xlnet", "AutoModelForSequenceClassification")
    train(model=start, new_head=True, freeze_layers=1, epochs=1)
    after = tiny.weights(tmp_path / "run")
    inner = {n: x for n, x in tiny.weights(start).items() if n.startswith("transformer.")}
    moved = {name[:19] for name, x in inner.items() if not torch.equal(x, after[name])}
    assert moved == {"transformer.layer.1"}


def test_too_many_layers_and_shared_layers_are_refused(train, tmp_path):
    with pytest.raises(UserError, match="Choose at most 2"):
        train(freeze_layers=3)
    with pytest.raises(UserError, match="no separate layers"):
        train(model=tiny.save_pretrained(tmp_path / "albert", "albert"), freeze_layers=1)
