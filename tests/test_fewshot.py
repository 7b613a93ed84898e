"""Whole few-shot runs, on tiny models."""

import json
import tracemalloc

import dying
import pytest
import tiny
import torch
import transformers

import snugfit
from snugfit import UserError
from snugfit.engine.speed import Speed
from snugfit.jobs.fewshot import spec
from snugfit.jobs.fewshot.methods import student
from snugfit.jobs.fewshot.prompts import builtins
from snugfit.jobs.training import heads, stages
from snugfit.tasks.warm_start import fit_head

SHOTS, TEST = tiny.rows(48), tiny.rows(60, seed=1)
POOL = [{"text": row["text"]} for row in tiny.rows(150, seed=2)]
WORDS = {label: words[0] for label, words in tiny.TOPICS.items()}
PATTERNS = {"pattern": ["{mask} of {text}", "{text} a {mask}"], "verbalizer": WORDS}
PET = PATTERNS | {"repetitions": 1, "max_steps": 25, "student_steps": 20, "student_lr": 2e-3}
METHODS = {
    "auto": {"epochs": 4},
    "pet": PET | {"mlm_weight": 0.01, "batch_size": 8, "adapt": 3},
    "ipet": PET | {"method": "ipet", "generations": 2, "growth": 2},
    "adapet": PET | {"method": "adapet", "pattern": "{mask} of {text}", "max_steps": 50},
    "setfit": {"method": "setfit", "max_steps": 30},
}
BRIEF = {"max_steps": 2, "student_steps": 2, "repetitions": 1}


@pytest.fixture(autouse=True)
def _steady_machine(monkeypatch):
    monkeypatch.setattr(spec, "training_speed", lambda _: Speed(1e9, 1e8))


@pytest.fixture
def fewshot(masked_lm, tmp_path):
    def run(data=SHOTS, out="run", **options):
        usual = {"model": masked_lm, "unlabeled": POOL, "lr": 5e-3, "precision": "fp32"}
        return snugfit.fewshot(
            data, tmp_path / out, **usual | {"device": "cpu", "dropout": 0} | options
        )

    return run


def manifest(folder):
    return json.loads((folder / "snugfit.json").read_text())


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_and_ends_in_a_stock_classifier(method, fewshot, tmp_path):
    result, run = fewshot(eval=TEST, **METHODS[method]), tmp_path / "run"
    assert result["metrics"]["accuracy"] > 0.65  # where chance is a third
    assert snugfit.evaluate(run, TEST)["metrics"] == pytest.approx(result["metrics"])
    texts = [row["text"] for row in TEST[:9]]
    expected = transformers.pipeline("text-classification", str(run), device="cpu")(texts)
    assert snugfit.load(run).predict(texts) == [pytest.approx(p, abs=1e-4) for p in expected]
    assert not (run / "checkpoints").exists()
    assert fewshot(eval=TEST, **METHODS[method]) == result


@pytest.mark.parametrize(
    ("method", "stops"),
    [("auto", [6]), ("pet", [2, 9, 9, 3]), ("ipet", [9, 9, 9]), ("setfit", [6])],
)
def test_a_run_resumes_inside_and_between_its_stages(method, stops, fewshot, stop_at, tmp_path):
    options = METHODS[method] | {"max_steps": 7, "checkpoint_every": 2}
    options |= {"student_steps": 7} if "pet" in method else {}
    whole = fewshot(out="whole", **options)
    for steps in stops:
        with stop_at(steps):
            fewshot(**options)
    resumed = fewshot(**options)
    assert 0 < resumed["resumed_from_step"] < resumed["steps"] == whole["steps"]
    assert resumed["train_tokens"] == whole["train_tokens"]
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    logs = [(tmp_path / out / "metrics.jsonl").read_text() for out in ("whole", "run")]
    assert logs[0] == logs[1]


def test_labelling_the_pool_resumes_at_the_part_that_it_reached(fewshot, monkeypatch, tmp_path):
    options = PET | BRIEF | {"unlabeled": POOL * 15, "pattern": "{mask} of {text}"}
    fewshot(out="whole", **options)
    save, parts = stages.np.save, iter([1])
    with monkeypatch.context() as patch:
        patch.setattr(stages.np, "save", lambda *args: next(parts) and save(*args))
        with pytest.raises(StopIteration):
            fewshot(**options)
    saved = []
    monkeypatch.setattr(stages.np, "save", lambda file, x: saved.append(len(x)) or save(file, x))
    fewshot(**options)
    assert saved[:2] == [1024, 202]
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_a_run_at_a_url_resumes(fewshot, masked_lm, stop_at, tmp_path):
    options = METHODS["pet"] | BRIEF | {"precision": "fp32", "lr": 5e-3, "dropout": 0}
    fewshot(**options)
    options |= {"model": masked_lm, "unlabeled": POOL, "device": "cpu"}
    with stop_at(7):
        snugfit.fewshot(SHOTS, "memory://few", **options)
    assert snugfit.fewshot(SHOTS, "memory://few", **options)["resumed_from_step"] == 5
    assert snugfit.evaluate("memory://few", TEST) == snugfit.evaluate(tmp_path / "run", TEST)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_same_command_carries_on(masked_lm, data, cli, tmp_path):
    command = "fewshot", data, "--model", masked_lm, "--out", tmp_path, "--max-steps=5", "--json"
    assert dying.run("SIGINT", 2, *command)[0] == 130
    assert json.loads(cli(*command).stdout)["resumed_from_step"] == 2


def test_other_inputs_are_refused_by_name(fewshot):
    fewshot(max_steps=0)
    with pytest.raises(UserError, match=r"--budget was 10.0 and is now 3.0; the --unlabeled data"):
        fewshot(max_steps=0, budget=3, unlabeled=POOL[1:])


@pytest.mark.parametrize("options", [PET | BRIEF, {"pool_rows": 1000, "max_steps": 2}])
@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_pool(options, fewshot, monkeypatch, tmp_path):
    monkeypatch.setattr("snugfit.data.dataset.source._CHUNK_ROWS", 512)
    monkeypatch.setattr("snugfit.data.tokens.store._SHARD_TOKENS", 8192)
    monkeypatch.setattr("snugfit.data.tokens.store.write_store.__defaults__", (8192,))
    monkeypatch.setattr("snugfit.jobs.training.soft_labels._SHARD_VALUES", 8192 * 19)
    options, peaks = options | ({"pattern": "{mask} of {text}"} if "pattern" in options else {}), []
    for size in (20, 1200, 12_000):
        pool = tiny.write_csv(tmp_path / f"{size}.csv", tiny.rows(size, seed=3))
        if peaks:  # the first run only imports
            tracemalloc.start()
        fewshot(out=f"run{size}", unlabeled=pool, **options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert manifest(tmp_path / "run12000")["plan"]["pool_rows"] == options.get("pool_rows", 12_000)
    assert peaks[2] < 2 * peaks[1]  # under 2 MB, and each of these tiny shards adds a little


def test_the_plan_shrinks_to_the_budget_and_comes_first(fewshot, said, monkeypatch, tmp_path):
    monkeypatch.setattr(spec, "training_speed", lambda _: Speed(5e6, 1e6))
    for budget in (10, 0.3, 0.01):
        fewshot(out=str(budget), budget=budget)
    plans = [manifest(tmp_path / name)["plan"] for name in ("10", "0.3", "0.01")]
    assert plans[0]["student_steps"] > plans[1]["student_steps"] >= plans[2]["student_steps"] == 0
    assert said().index("Plan for auto, about") < said().index("Weights:")
    assert said().count("No plan with these settings fits") == 1


def test_auto_needs_neither_names_nor_a_pool_nor_a_masked_lm(fewshot, base, tmp_path):
    def numbered(rows):
        return [row | {"label": list(WORDS).index(row["label"])} for row in rows]

    options = {"unlabeled": None, "model": base, "cloze_model": "none", "eval": numbered(TEST)}
    assert fewshot(numbered(SHOTS), **options)["metrics"]["accuracy"] > 0.85
    assert manifest(tmp_path / "run")["plan"]["patterns"] == 0


def test_one_row_each_of_many_classes_is_enough(fewshot):
    rows = [
        {"text": f"{a} {b}", "label": f"{a}_{b}"}
        for a in tiny.FILLER[:7]
        for b in tiny.WORDS[15:26]
    ]
    result = fewshot(rows, unlabeled=None, eval=rows, max_steps=0)
    assert (result["rows"], result["metrics"]["accuracy"] > 0.8) == (77, True)


@pytest.mark.parametrize("options", [{}, PET | {"method": "ipet", "generations": 3} | BRIEF])
def test_labels_alone_are_enough(options, fewshot, said, tmp_path):
    meanings = {label: " / ".join(words) for label, words in tiny.TOPICS.items()}
    result = fewshot(None, labels=meanings, eval=TEST, **options)
    assert (result["rows"], snugfit.load(tmp_path / "run").labels) == (0, tuple(WORDS))
    if options:
        assert "g1-p0-r0" in said() and "on 10 rows" in said() and "on 50 rows" in said()  # noqa: PT018
    else:
        assert result["metrics"]["accuracy"] > 0.6


def test_a_file_names_numbered_labels(fewshot, save, said):
    rows = [row | {"label": list(WORDS).index(row["label"]) + 1} for row in SHOTS]
    fewshot(rows, labels=save("apple\niron\nnile\n", "classes.txt"), max_steps=0)
    assert '"1=apple", "2=iron", "3=nile"' in said()
    assert "name embedding" in said()


def test_the_patterns_own_model_can_be_kept(fewshot, tmp_path):
    result = fewshot(eval=TEST, unlabeled=None, distill=False, **PATTERNS)
    assert result["metrics"]["accuracy"] > 0.85
    assert snugfit.evaluate(tmp_path / "run", TEST)["metrics"] == pytest.approx(result["metrics"])
    filled = transformers.pipeline("fill-mask", str(tmp_path / "run"), device="cpu")(
        "[MASK] of zinc tin", targets=list(WORDS.values())
    )
    (ours,) = snugfit.load(tmp_path / "run").predict(["zinc tin"])
    assert WORDS[ours["label"]] == filled[0]["token_str"]
    assert ours["score"] == pytest.approx(
        filled[0]["score"] / sum(x["score"] for x in filled), 1e-4
    )


def test_petal_steps_in_for_names_that_the_model_does_not_know(fewshot, said):
    assert fewshot(eval=TEST, **PET | {"verbalizer": None})["metrics"]["accuracy"] > 0.7
    assert 'no tokens for "fruit"' in said()
    assert said().count("PETAL's words for") == 3


def test_a_label_that_no_teacher_gives_is_reported(fewshot):
    options = PET | BRIEF | {"max_steps": 25, "student_steps": 0}
    result = fewshot(unlabeled=[{"text": "apple pear plum"}] * 9, **options)
    assert 'gave no row "metal", "river"' in result["warnings"][0]


def test_a_patterns_fields_choose_the_columns(fewshot, tmp_path):
    rows = [row | {"title": "the old", "note": "a very new"} for row in SHOTS]
    options = PET | BRIEF | {"pattern": "{note} {sep} {mask} {title} {text}", "unlabeled": rows}
    fewshot(rows, **options)
    assert manifest(tmp_path / "run")["settings"]["text"] == ["text", "title", "note"]
    assert snugfit.evaluate(tmp_path / "run", rows)["rows"] == 48


def test_plain_lines_and_listed_words_are_read_as_meant(fewshot, save, tmp_path):
    texts = [row["text"] for row in POOL[:20]]
    words = {"a": tiny.TOPICS["fruit"], "hard": "iron,zinc"}
    options = {"pattern": "{text} a {mask}", "verbalizer": words, "labels": ["a", "b=hard"]}
    for out, pool in (("file", save("\n".join(texts), "pool.txt")), ("list", texts)):
        fewshot(None, out, unlabeled=pool, distill=False, **options)
        assert manifest(tmp_path / out)["decoding"]["words"] == [words["a"], ["iron", "zinc"]]


def test_steps_for_patterns_that_are_not_trained_are_pointed_out(fewshot, said):
    assert fewshot(None, distill=False, max_steps=9, **PATTERNS)["steps"] == 0
    assert "--max-steps and --epochs do nothing" in said()


def test_a_token_store_can_be_the_pool(fewshot, masked_lm, save, tmp_path):
    text = save("\n".join(row["text"] for row in POOL), "pool.txt")
    snugfit.prepare(text, tmp_path / "store", tokenizer=masked_lm)
    for out, pool in (("stored", tmp_path / "store"), ("plain", text)):
        fewshot(out=out, unlabeled=pool, max_steps=2)
    tiny.assert_same_weights(tmp_path / "stored", tmp_path / "plain")


def test_the_paper_preset_has_the_published_settings(fewshot, stop_at, tmp_path):
    with stop_at(1):
        fewshot(SHOTS[:10], **PATTERNS, method="ipet", preset="paper", lr=None)
    plan = manifest(tmp_path / "run")["plan"]
    expected = {"steps": [1000] * 4, "batch_size": 4, "lr": 1e-5, "mlm_weight": 1e-4, "warmup": 0}
    expected |= {"repetitions": 3, "student_steps": 5000, "student_lr": 1e-5, "temperature": 2}
    assert plan == plan | expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "{text}"}, "has no {mask}"),
        ({"pattern": "{txt} {mask}"}, 'Did you mean "text"'),
        (PATTERNS | {"verbalizer": WORDS | {"river": "apple"}}, "are the same"),
        (PATTERNS | {"verbalizer": WORDS | {"river": "thames"}}, 'no tokens for "thames"'),
        ({"builtin": "agnew"}, 'Did you mean "ag-news"'),
        ({"method": "setfit", "pattern": "{text} {mask}"}, "--pattern does nothing"),
        ({"method": "ipet", "unlabeled": None}, "needs unlabelled texts"),
        ({"data": None, "unlabeled": None}, "nothing to learn from"),
        ({"data": None}, "name two labels or more"),
        ({"data": None, "labels": "0,1"}, "Nothing says what"),
        ({"labels": "fruit,metl,river"}, 'Did you mean "metal"'),
        ({"builtin": "yelp-polarity"}, "--label-map OLD=NEW"),
        ({"verbalizer": "fruit=apple,metal=iron"}, "Repeat the flag"),
        ({"model": ["fast"]}, "must be one value"),
        ({"labels": "cat,dog"}, "Say what each means"),
        ({"labels": "fruit,Fruit"}, "twice"),
        ({"labels": "absent.txt"}, "Cannot read --labels"),
        ({"unlabeled": [{"text": " "}]}, "has no text"),
        ({"eval": [{"text": "a", "label": "stone"}]}, "is not one of the labels"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(options, message, fewshot, tmp_path):
    with pytest.raises(UserError, match=message.replace("{", r"\{")):
        fewshot(**options)
    assert not (tmp_path / "run" / "snugfit.json").exists()


def test_patterns_refuse_a_model_without_a_masked_lm_head(fewshot, base):
    with pytest.raises(UserError, match="no trained masked-LM head"):
        fewshot(model=base, **PATTERNS)


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """A tiny masked LM with a real vocabulary."""
    from snugfit.models.hub import locate

    stock = transformers.AutoTokenizer.from_pretrained(locate("fast", weights=False).path)
    folder = tmp_path_factory.mktemp("english")
    tiny.save_pretrained(folder, kind="AutoModelForMaskedLM", vocab_size=len(stock))
    stock.save_pretrained(folder)
    return folder


@pytest.mark.real
@pytest.mark.parametrize("task", ["BoolQ", "CB", "COPA", "MultiRC", "RTE", "ReCoRD", "WSC", "WiC"])
def test_fewglue_needs_no_pattern(task, fewshot, english, shared, said, save, tmp_path):
    lines = (shared / "fewglue" / task / "train.jsonl").read_bytes().splitlines(keepends=True)
    rows = save(b"".join(lines[: 2 if task in ("MultiRC", "ReCoRD") else 32]), "train.jsonl")
    options = {"method": "pet", "model": english, "max_length": 64, "batch_size": 4} | BRIEF
    result = fewshot(rows, unlabeled=rows, eval=rows, pool_rows=8, **options)
    assert f"--builtin {task.lower()}\n" in said()
    assert snugfit.evaluate(tmp_path / "run", rows)["metrics"] == pytest.approx(result["metrics"])


@pytest.mark.real
@pytest.mark.parametrize("name", ["ag-news", "yahoo", "yelp", "yelp-polarity", "mnli"])
def test_pets_own_layouts_are_read(name, fewshot, english, shared, save, tmp_path):
    builtin = builtins()[name]
    cells, labels = ',"Some words, \\n and {0} more"' * len(builtin.text), list(builtin.meanings)
    rows = save("".join(f'"{label}"{cells.format(n)}\n' for n, label in enumerate(labels * 2)))
    rows = shared / "glue/MNLI/dev_matched.tsv" if name == "mnli" else rows
    result = fewshot(rows, unlabeled=rows, eval=rows, builtin=name, model=english, **BRIEF)
    assert manifest(tmp_path / "run")["plan"]["patterns"] == len(builtin.pattern)
    assert snugfit.evaluate(tmp_path / "run", rows)["metrics"] == pytest.approx(result["metrics"])


@pytest.mark.parametrize("method", ["auto", "pet", "setfit"])
def test_the_heads_fit_does_not_magnify_a_rounding(method, fewshot, monkeypatch, tmp_path):
    """Such as another number of workers brings."""

    def fit_rounded_up(model, features, *others, **options):
        fit_head(model, features.nextafter(features + 1), *others, **options)

    options = METHODS[method] | {"epochs": None, "max_steps": 2, "adam_epsilon": 1e-4}
    options |= {} if method == "setfit" else {"student_steps": 2}
    fewshot(out="plain", **options)
    monkeypatch.setattr(heads if method == "setfit" else student, "fit_head", fit_rounded_up)
    fewshot(out="rounded", **options)
    weights = (tiny.weights(tmp_path / name) for name in ("plain", "rounded"))
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)
