"""Whole runs, through the Python API."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers

import snugfit
from snugfit import UserError
from snugfit.engine.learner import Learner
from snugfit.jobs import defaults
from snugfit.jobs.options import TrainOptions
from snugfit.tasks.supervised.classify import Classify

UNSEEN = tiny.rows(60, seed=1)
TEXTS = [row["text"] for row in UNSEEN] + ["rare3 rare7 unknown", "", "iron " * 300]


def log_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_as_pipeline(folder, texts):
    inputs = [t if isinstance(t, str) else {"text": t[0], "text_pair": t[1]} for t in texts]
    stock = transformers.pipeline("text-classification", str(folder), device="cpu")
    expected = stock(inputs, truncation=True)
    model = snugfit.load(folder, max_length=stock.tokenizer.model_max_length)  # so that it cuts too
    assert model.predict(texts) == [pytest.approx(p, abs=1e-5) for p in expected]


def test_a_model_learns_and_is_a_stock_model(trained):
    assert snugfit.evaluate(trained, UNSEEN)["metrics"]["accuracy"] > 0.95
    assert_same_as_pipeline(trained, TEXTS)
    assert {path.name for path in trained.iterdir()} - {".lock"} == {
        "README.md",
        "report.html",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "snugfit.json",
        "trust.npz",
        "metrics.jsonl",
    }


@pytest.mark.parametrize("family", [*tiny.PACKED, *tiny.STOCK])
def test_every_family_trains_on_pairs_into_a_stock_model(family, train, tmp_path):
    base = tiny.save_pretrained(tmp_path / "base", family)
    pairs = [{"premise": "the old", "hypothesis": r["text"], "label": r["label"]} for r in UNSEEN]
    result = train(pairs, model=base, max_length=12, eval=pairs, warm_start=True)
    assert result["metrics"] == pytest.approx(snugfit.evaluate(tmp_path / "run", pairs)["metrics"])
    assert_same_as_pipeline(tmp_path / "run", [("fig and tin", text) for text in TEXTS if text])


def test_the_result_counts_what_happened(train, tmp_path, data):
    result = train(batch_size=30, eval=UNSEEN)
    tokens = sum(len(row["text"].split()) + 2 for row in snugfit.read_table(data))
    expected = {"steps": 8, "rows": 100, "eval_rows": 60, "train_tokens": 2 * tokens, "workers": 1}
    assert {name: result[name] for name in expected} == expected
    assert [line["step"] for line in log_of(tmp_path / "run") if "validation" in line] == [4, 8]
    held = train(out="held", epochs=None, max_steps=13, eval_share=0.2)
    assert (held["steps"], held["rows"], held["eval_rows"]) == (13, 80, 20)


def test_two_rows_are_enough(train, tmp_path):
    assert train(UNSEEN[:2])["eval_rows"] == 0
    assert snugfit.load(tmp_path / "run").labels == ("fruit", "metal")


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra", "modernbert"])
def test_the_warm_start_fits_the_head_and_nothing_else(family, train, tmp_path):
    base = tiny.save_pretrained(tmp_path / "base", family)
    result = train(tiny.rows(600), model=base, epochs=0, eval=UNSEEN)
    assert result["steps"] == 0
    assert result["metrics"]["accuracy"] > 0.6
    after = {name.split(".", 1)[1]: w for name, w in tiny.weights(tmp_path / "run").items()}
    for name, before in tiny.weights(base).items():
        assert "pooler" in name or torch.equal(after[name], before), name


def test_the_warm_start_reads_a_bounded_sample(train, said):
    train(tiny.rows(2500), max_steps=1, eval_share=0)
    assert "fitting the head on 2,000 rows" in said()


def test_class_weights_raise_the_recall_of_a_rare_class(train, tmp_path):
    # "tin" is a good sign of the rare class, but most rows that have it are still common.
    rows = [{"text": "the tin", "label": "rare"}] * 10 + [
        {"text": "the tin", "label": "usual"}
    ] * 40
    rows += [{"text": "the fig", "label": "usual"}] * 450
    for warm_start in (True, False):
        for weights, label in (("none", "usual"), ("balanced", "rare")):
            options = {
                "warm_start": warm_start,
                "epochs": 0 if warm_start else 12,
                "batch_size": 100,
            }
            train(rows, lr=3e-3, class_weights=weights, eval_share=0, overwrite=True, **options)
            predictions = snugfit.load(tmp_path / "run").predict(["the tin", "the fig"])
            assert [p["label"] for p in predictions] == [label, "usual"]


def test_a_fine_tuned_model_is_continued_with_its_head_and_labels(train, trained, tmp_path, said):
    part = tiny.rows(20, labels=("river",))  # a part may lack classes
    train(part, model=trained, lr=0, eval_share=0)
    tiny.assert_same_weights(tmp_path / "run", trained)
    assert snugfit.load(tmp_path / "run").labels == tuple(tiny.TOPICS)
    assert "Warm start" not in said()
    train(UNSEEN, out="next", model=tmp_path / "run", lr=1e-3)
    assert snugfit.evaluate(tmp_path / "next", UNSEEN)["metrics"]["accuracy"] > 0.95


def test_a_new_head_forgets_the_old_labels(train, trained, tmp_path):
    rows = [row | {"label": row["label"][:2]} for row in UNSEEN]
    train(rows, model=trained, new_head=True, warm_start=False, epochs=0)
    assert snugfit.load(tmp_path / "run").labels == ("fr", "me", "ri")
    heads = [tiny.weights(folder)["classifier.weight"] for folder in (trained, tmp_path / "run")]
    assert not torch.equal(*heads)


def test_parts_given_by_a_glob_train_as_the_whole_does(train, tmp_path):
    rows = tiny.rows(100)
    tiny.write_csv(tmp_path / "part-1.csv", rows[:7])
    tiny.write_csv(tmp_path / "part-2.csv", rows[7:])
    train(out="whole")
    train(tmp_path / "part-*.csv", out="parts")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_the_best_model_is_kept_and_patience_stops_the_run(train, tmp_path):
    # The better it learns the training labels, the worse it does on these.
    wrong = {"fruit": "metal", "metal": "river", "river": "fruit"}
    contrary = [row | {"label": wrong[row["label"]]} for row in UNSEEN]
    result = train(epochs=30, eval=contrary, eval_every=7, patience=3, warm_start=False)
    scores = [line["validation"] for line in log_of(tmp_path / "run") if "validation" in line]
    assert result["steps"] == 7 * len(scores) < 30 * 7
    assert (
        result["metrics"]["accuracy"] == max(s["accuracy"] for s in scores) > scores[-1]["accuracy"]
    )
    assert snugfit.evaluate(tmp_path / "run", contrary)["metrics"] == pytest.approx(
        result["metrics"]
    )


def poison_steps(monkeypatch, bad):
    steps, losses = iter(range(1, 1000)), Classify.losses

    def poisoned(self, model, batch):
        return {
            "class": losses(self, model, batch)["class"] * (torch.nan if next(steps) in bad else 1)
        }

    monkeypatch.setattr(Classify, "losses", poisoned)


def test_a_rare_non_finite_step_is_skipped(train, tmp_path, monkeypatch, said):
    poison_steps(monkeypatch, {3})
    train()
    assert "Skipped step 3" in said()
    assert all(weight.isfinite().all() for weight in tiny.weights(tmp_path / "run").values())
    assert all(line.get("train_loss", 1) > 0 for line in log_of(tmp_path / "run"))


@pytest.mark.parametrize("steps", [3, 200])
def test_repeated_non_finite_steps_stop_the_run(train, tmp_path, monkeypatch, steps):
    poison_steps(monkeypatch, range(2, 1000))
    with pytest.raises(UserError, match=r"diverged(.|\n)*lower --lr"):
        train(epochs=None, max_steps=steps)
    assert not (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize("eval_share", [0, 0.2])
def test_a_collapse_is_reported(train, said, eval_share):
    result = train(lr=5.0, eval_share=eval_share)
    assert "collapsed to one class" in result["warnings"][0]
    assert "collapsed to one class" in said()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_validation_runs_on_the_training_device_and_says_so(train, device, said, monkeypatch):
    outputs, seen = Classify.outputs, set()

    def watched(task, model, batch):
        seen.update({str(next(model.parameters()).device), str(batch.inputs.tokens.device)})
        return outputs(task, model, batch)

    monkeypatch.setattr(Classify, "outputs", watched)
    train(device=device, epochs=1)
    assert seen == {device}
    assert re.search(rf"Scored \d+ rows on {device} in fp32, [\d,]+ a second", said())


def test_cut_rows_are_reported(train, trained, said):
    train([*UNSEEN, {"text": "tin " * 40, "label": "metal"}], max_length=20, eval_share=0)
    assert "Cut 1 of 61 training rows (1.6%) to 20 tokens" in said()
    snugfit.load(trained, max_length=200).predict(TEXTS)
    assert "Cut 1 of 63 rows" in said()


def test_a_step_gets_the_options(train, tmp_path, monkeypatch):
    seen, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *args: seen.append(args) or step(*args))
    config = tmp_path / "options.toml"
    config.write_text('lr = 9\nbatch-size = 25\nweight_decay = 0.5\nschedule = "constant"')
    train(
        config=config,
        lr=0.004,
        warmup=3,
        max_steps=5,
        adam_epsilon=1e-6,
        max_grad_norm=2,
        dropout=0.25,
    )
    learner = seen[0][0]
    assert [lr for _, _, lr, _ in seen] == pytest.approx([0.001, 0.002, 0.003, 0.004, 0.004])
    assert len(seen[0][1]) == 25
    settings = learner.optimizer.settings
    assert (settings.weight_decay, settings.epsilon, settings.max_grad_norm) == (0.5, 1e-6, 2)
    assert learner.model.head.dropout == 0.25


def test_scores_do_not_move_with_the_batching_or_a_missing_class(trained):
    rows = [row for row in UNSEEN if row["label"] != "fruit"]
    one, other = (snugfit.evaluate(trained, rows, micro_batch_tokens=n) for n in (9, 900))
    assert one["metrics"] == pytest.approx(other["metrics"], abs=1e-6)
    assert (one["rows"], one["metrics"]["accuracy"] > 0.95) == (40, True)


def test_any_stock_classifier_predicts_from_several_threads(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "stock", ignore=shutil.ignore_patterns("snugfit.json"))
    model = snugfit.load(tmp_path / "stock")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, TEXTS)) == [model.predict([text]) for text in TEXTS]
    assert model.predict([]) == []


@pytest.mark.parametrize(
    ("rows", "width", "depth", "expected"),
    [
        (460, 384, 6, (16, 6, 1e-4)),
        (10_000, 768, 12, (32, 3, 3.5e-5)),
        (67_000, 768, 6, (32, 2, 5e-5)),
        (2_000_000, 1024, 24, (32, 1, 1.9e-5)),
    ],
)
def test_defaults_follow_the_model_and_the_data(rows, width, depth, expected):
    config = transformers.BertConfig(hidden_size=width, num_hidden_layers=depth)
    data = defaults.DataSizes(rows, 2)
    recipe = defaults.choose_hyperparameters(TrainOptions(), config, 512, data)
    assert (recipe.batch_size, recipe.epochs, recipe.lr) == expected


@pytest.mark.parametrize(
    ("options", "shape", "warm_start_rows", "eval_every"),
    [
        ({}, {}, 800, 50),
        ({}, {"pairs": True}, 0, 50),
        ({"warm_start": True}, {"pairs": True}, 800, 50),
        ({"epochs": 0}, {"pairs": True}, 800, 50),
        ({}, {"held_out_rows": 40}, 800, 150),
        ({"patience": 2}, {"held_out_rows": 40}, 800, 50),
    ],
)
def test_defaults_for_pairs_and_tiny_validation_sets(options, shape, warm_start_rows, eval_every):
    data = defaults.DataSizes(800, 2, **shape)
    recipe = defaults.choose_hyperparameters(TrainOptions(**options), tiny.config("bert"), 9, data)
    assert (recipe.warm_start_rows, recipe.eval_every) == (warm_start_rows, eval_every)


def test_a_long_context_model_gets_the_length_that_its_data_needs(train, tmp_path):
    base = tiny.save_pretrained(tmp_path / "base", max_position_embeddings=4096)
    for words, length in ((5, 512), (700, 1024)):
        rows = [row | {"text": "tin " * words} for row in UNSEEN[:4]]
        train(rows, model=base, epochs=0, overwrite=True)
        manifest = json.loads((tmp_path / "run" / "snugfit.json").read_text())
        assert manifest["settings"]["max_length"] == length


def test_a_model_whose_outputs_are_not_finite_is_refused_by_the_warm_start(train, base, tmp_path):
    broken = shutil.copytree(base, tmp_path / "broken")
    model = transformers.AutoModel.from_pretrained(base)
    model.embeddings.LayerNorm.bias.data[0] = torch.nan
    model.save_pretrained(broken)
    with pytest.raises(UserError, match=r"outputs are not finite(.|\n)*another --model"):
        train(model=broken)
