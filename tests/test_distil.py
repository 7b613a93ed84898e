"""`train --teacher`: the soft labels against stock models, and whole runs for each task."""

import json
from unittest import mock

import made_up
import numpy as np
import pytest
import search_data
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.cli.overview import format_check
from snugfit.core.examples import Examples, Ragged, offsets_of
from snugfit.data.schema.rows import Row
from snugfit.data.schema.spans import Span
from snugfit.data.schema.tags import entities, tags_of
from snugfit.data.tokens.store import Store, write_store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.distil.comparison import agreement
from snugfit.jobs.finetune.starts import Need
from snugfit.jobs.training import stages
from snugfit.jobs.training.soft_labels import with_soft_labels
from snugfit.models.hub import ModelFolder
from snugfit.models.loading import load_config, load_for_task
from snugfit.tasks.supervised.distil import Distil, Teacher, softened
from snugfit.tasks.supervised.distil_tags import DistilTags
from snugfit.tasks.supervised.tag import Tag
from snugfit.tasks.supervised.tag_units import covering, units_of

POOL = [row["text"] for row in tiny.rows(120, seed=3)]
QUICK = {"lr": 5e-3, "dropout": 0, "device": "cpu", "precision": "fp32"}


@pytest.fixture
def taught(train, trained):
    return lambda *args, **options: train(*args, **{"teacher": trained} | QUICK | options)


@pytest.fixture
def soft_labels(monkeypatch):
    """Every part that the teacher has been asked for."""
    parts, make = [], Distil.soft_labels
    monkeypatch.setattr(Distil, "soft_labels", lambda *x: parts.append(make(*x)) or parts[-1])
    return parts


def test_a_student_learns_from_texts_alone(cli, base, trained, save, tmp_path):
    pool, out, test = save("\n".join(POOL), "pool.txt"), tmp_path / "run", tiny.rows(60, seed=4)
    flags = "--model", base, "--teacher", trained, "--epochs=8", "--lr=5e-3", "--out", out
    shown = cli("train", pool, *flags).stdout
    result = json.loads(cli("train", pool, *flags, "--json").stdout)
    assert (result["rows"], result["unlabeled_rows"], result["metrics"]) == (114, 114, {})
    assert result["agreement"] == 1
    assert result["teacher"]["megabytes"] == result["student"]["megabytes"]
    assert [line[:20].strip() for line in shown.splitlines()][1:3] == ["agreement", "megabytes"]
    assert 'id="teacher"' in (out / "report.html").read_text("utf-8")
    assert str(trained) not in (out / "README.md").read_text("utf-8")
    stock = transformers.pipeline("text-classification", str(out), device="cpu")
    labels = [each["label"] for each in stock([row["text"] for row in test])]
    assert np.mean([x == row["label"] for x, row in zip(labels, test, strict=True)]) > 0.9


def test_soft_labels_are_the_stock_teachers_and_half_of_any_label(taught, trained, soft_labels):
    data = tiny.rows(9, seed=5)
    data[4]["label"] = None
    result = taught(data, unlabeled=POOL[:3], max_steps=1, eval_share=0)
    assert (result["rows"], result["unlabeled_rows"]) == (12, 4)
    assert not [warning for warning in result["warnings"] if "no label" in warning]
    labelled = [row for row in data if row["label"]]
    texts = [row["text"] for row in [*labelled, data[4]]] + POOL[:3]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained)
    inputs = transformers.AutoTokenizer.from_pretrained(trained)(texts, padding=True)
    wanted = (model(**inputs.convert_to_tensors("pt")).logits / 2).softmax(1).detach().numpy()
    wanted[:8] = (wanted[:8] + np.eye(3)[[model.config.label2id[r["label"]] for r in labelled]]) / 2
    np.testing.assert_allclose(softened(soft_labels[0], 2), wanted, atol=1e-5)


def test_the_teacher_reads_each_row_once_across_stops(
    taught, soft_labels, stop_at, monkeypatch, tmp_path
):
    monkeypatch.setattr(stages, "PART_ROWS", 64)
    options = {"unlabeled": POOL, "max_steps": 6, "checkpoint_every": 2}
    whole = taught(out="unbroken", **options)
    soft_labels.clear()
    stopping = mock.patch.object(stages.Stages, "_stop_if_asked", side_effect=[None, EOFError])
    with stopping, pytest.raises(EOFError):
        taught(**options)
    with stop_at(4):
        taught(**options)
    with pytest.raises(snugfit.UserError, match="--unlabeled data is not the same"):
        taught(**options | {"unlabeled": POOL[1:]})
    assert taught(**options)["resumed_from_step"] == 2
    assert sum(map(len, soft_labels)) == whole["rows"]
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert not list((tmp_path / "run/checkpoints").glob("stage-*"))


@pytest.mark.parametrize("task", ["multilabel", "regress", "tag"])
def test_a_layer_of_the_teacher_learns_its_task(task, train, tmp_path):
    rows, test = made_up.rows(task, 160), made_up.rows(task, 40, seed=1)
    theirs = train(rows, "teacher", task=task, eval=test, epochs=7, eval_every=999, **QUICK)
    texts = [dict([next(iter(row.items()))]) for row in rows]
    options = {"teacher": tmp_path / "teacher", "model": None, "keep_layers": 1, "eval": test}
    result = train(rows[:8], unlabeled=texts, epochs=9, eval_every=999, **options | QUICK)
    assert result["teacher"]["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)
    assert result["agreement"] > 0.8
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run").num_hidden_layers == 1
    metrics = snugfit.evaluate(tmp_path / "run", test)["metrics"]
    assert metrics == pytest.approx(result["student"]["metrics"], rel=1e-3)


def test_a_rerankers_student_follows_its_scores(train, tmp_path):
    pairs, options = search_data.rows("pairs", 160), {"task": "rank", "eval_every": 999} | QUICK
    judged = [row | {"label": int(n % 12 < 4)} for n, row in enumerate(pairs)]  # on fruit
    train(judged, "teacher", epochs=8, eval_share=0, **options)
    options |= {"teacher": tmp_path / "teacher", "model": None, "keep_layers": 1}
    result = train(judged[:20], unlabeled=pairs, epochs=6, eval_share=0, **options)
    assert (result["rows"], result["unlabeled_rows"]) == (180, 160)
    test = [(row["query"], row["passage"]) for row in search_data.rows("pairs", 40, seed=1)]
    ours, theirs = (snugfit.load(tmp_path / x).score(test, raw=True) for x in ("run", "teacher"))
    assert np.abs(ours - theirs).mean() < theirs.std() / 3


def test_an_embedder_teaches_one_of_another_width_or_its_own_layers(train, tmp_path):
    teacher = tiny.save_pretrained(tmp_path / "wide", hidden_size=36)
    options = {"task": "embed", "teacher": teacher, "eval_every": 999} | QUICK
    pairs = search_data.rows("triplets", 20)
    before = train(pairs, "before", unlabeled=POOL, max_steps=0, **options)["agreement"]
    assert train(pairs, unlabeled=POOL, epochs=5, **options)["agreement"] > before + 0.15
    train(POOL, "cut", model=None, keep_layers=1, epochs=5, **options)
    ours, theirs = (
        snugfit.load(folder, task="embed").embed(POOL, normalize=True)
        for folder in (tmp_path / "cut", teacher)
    )
    assert (ours * theirs).sum(1).mean() > 0.95


def test_a_budget_samples_the_pool_and_check_counts_it(taught, trained, base, data, said):
    pool = [row["text"] for row in tiny.rows(300, seed=6)]
    result = taught(unlabeled=pool, budget=1e-4, epochs=None)
    assert "has time for 200 of the 300 unlabelled rows" in said()
    assert result["unlabeled_rows"] == 190
    checked = snugfit.check(data, teacher=trained, model=base, unlabeled=pool, epochs=1)
    assert checked["steps"] == -(-(90 + 285) // 16)
    assert "100 labelled and 300 not, with 10 to validate on" in format_check(checked)


def test_a_student_gets_only_advice_that_it_can_take(taught, said):
    taught(lr=5.0, max_steps=4)
    assert "or more --unlabeled texts" in said()
    assert "--class-weights" not in said()
    assert "measured on 10 rows" in said()


@pytest.mark.parametrize(
    "later", ["row,text,label,suggested\n1,{},fruit,metal", "text,label\n{},fruit"]
)
def test_labels_after_a_file_of_bare_texts_are_not_passed_over(later, taught, save):
    files = [save("\n".join(POOL), "pool.txt"), save(later.format(POOL[0]), "next.csv")]
    with pytest.raises(snugfit.UserError, match=r"next\.csv has labels, but .*pool\.txt has none"):
        taught(files)


def test_ids_beside_names_get_the_map_that_joins_them(base, tmp_path):
    labels = {0: "bad", 1: "good"}
    kind = "AutoModelForSequenceClassification"
    stock = tiny.save_pretrained(tmp_path / "stock", kind=kind, id2label=labels)
    rows = [{"text": x, "label": ("0", "1", "good")[n % 3]} for n, x in enumerate(POOL[:9])]
    with pytest.raises(snugfit.UserError, match="--label-map 0=bad,1=good"):
        snugfit.check(rows, teacher=stock, model=base)
    checked = snugfit.check(rows, teacher=stock, model=base, label_map="0=bad,1=good")
    assert checked["labels"] == {"bad": 3, "good": 6}


def test_a_column_that_holds_no_labels_is_not_taken_for_them(taught):
    rows = [{"text": text, "author": "ab"[n % 2]} for n, text in enumerate(POOL[:9])]
    result = taught(rows, max_steps=1)
    assert result["unlabeled_rows"] == 9
    assert any('"author" of the data does not hold' in each for each in result["warnings"])
    assert taught([{"text": x, "label": ""} for x in POOL[:9]], "b", max_steps=1)["rows"] == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": None, "unlabeled": POOL}, "--unlabeled is for a student"),
        ({"teacher": None, "keep_layers": 1}, "--keep-layers is for a student"),
        ({"keep_layers": 1}, "both say what the student is"),
        ({"keep_layers": 2, "model": None}, "has 2 layers"),
        ({"task": "tag"}, "is trained for classify, not tag"),
        ({"class_weights": "balanced"}, "follows its teacher"),
        ({"data": [{"text": "a fig", "label": "tree"}]}, '"tree" is not one of those of'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_mistakes_are_refused(options, message, taught, tmp_path):
    with pytest.raises(snugfit.UserError, match=message):
        taught(**options)
    assert not (tmp_path / "run/snugfit.json").exists()


def test_a_teacher_must_be_trained_for_a_task_that_can_be_taught(taught, base, tmp_path):
    with pytest.raises(snugfit.UserError, match="has no trained head"):
        taught(teacher=base)
    reader = tiny.save_pretrained(tmp_path / "qa", kind="AutoModelForQuestionAnswering")
    with pytest.raises(snugfit.UserError, match="is trained for qa, and --teacher takes"):
        taught(teacher=reader)


@pytest.mark.parametrize(
    ("kind", "is_english", "teacher", "student"),
    [
        ("tags", True, 12 * 768**2, "all-MiniLM-L6-v2"),
        ("tags", True, 24 * 1024**2, "distilroberta-base"),
        ("pairs", True, 6 * 384**2, "all-MiniLM-L6-v2"),
        ("reranking", True, 12 * 768**2, "ms-marco-MiniLM-L6-v2"),
        ("tags", False, 12 * 768**2, "paraphrase-multilingual-MiniLM-L12-v2"),
    ],
)
def test_auto_takes_a_student_that_is_much_smaller(kind, is_english, teacher, student):
    assert Need(kind, is_english, 1000, False, teacher / 5).ranking[0].name.endswith(student)


@pytest.mark.parametrize("family", ["distilbert", "modernbert", "deberta-v3"])
def test_kept_layers_compute_the_teachers_hidden_states(family, tmp_path):
    folder = ModelFolder("teacher", tiny.save_pretrained(tmp_path, family))
    student = load_for_task(folder, load_config(folder, layers=1), "embed").hf_model
    student.save_pretrained(tmp_path / "student")
    tokens, states = torch.tensor([[2, 16, 20, 3]]), []
    for path in (tmp_path, tmp_path / "student"):
        model = transformers.AutoModel.from_pretrained(path)
        model.final_norm = torch.nn.Identity()  # ModernBERT's
        states.append(model(tokens, output_hidden_states=True).hidden_states)
    assert len(states[1]) == 2
    torch.testing.assert_close(states[1][1], states[0][1])


KINDS = st.sampled_from(["wordpiece", "bpe", "unigram"])
WORDS = st.tuples(st.sampled_from(made_up.PLAIN_WORDS + made_up.ODD_WORDS[:2]), st.booleans())


@given(st.lists(WORDS, min_size=1, max_size=12), KINDS, KINDS, st.booleans(), st.data())
def test_tags_keep_their_place_across_tokenizers(words, ours, theirs, by_token, data):
    """A teacher that knows the entities passes on just those, whatever the units."""
    labels = data.draw(st.sampled_from([("O", "B-x", "I-x"), ("O", "B-x", "I-x", "E-x", "S-x")]))
    words, flags = zip(*words, strict=True)
    text, starts = " ".join(words), offsets_of(np.array([len(word) + 1 for word in words]))
    marked = entities(["I-x" if flag else "O" for flag in flags])
    spans = [Span(starts[a], starts[b] - 1, "x") for _, a, b in marked]
    row = Row((text,), None, 0, 1, words=data.draw(st.sampled_from([None, words])))
    teacher = Tag(labels, by_token=by_token)
    student = DistilTags(labels, by_token=by_token or data.draw(st.booleans()))
    ours, theirs = (Tokenizer(made_up.tokenizer(kind), 16) for kind in (ours, theirs))

    (units,) = units_of([row], theirs, by_token)
    ids = teacher._ids(tags_of(covering(spans, units.offsets), len(units.offsets)))
    logs = np.log(np.eye(len(labels))[ids].clip(1e-9))
    soft = student.soft_labels([row], ours, Teacher(teacher, theirs, made_up.giving(logs)))

    (units,) = units_of([row], ours, student.by_token)
    found, count = covering(spans, units.offsets), len(units.offsets)
    if student.by_token and row.words:
        edges, count = [*units.firsts, len(units.tokens)], len(units.tokens)
        found = [(kind, edges[a], edges[b]) for kind, a, b in found]
    assert entities([labels[id] for id in soft.argmax(1)]) == found
    assert len(soft) == student.target_counts(student.encode([row], ours)).sum() == count


def test_soft_labels_reach_their_examples_however_they_are_cut(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 4, 2500)
    positions = Ragged(np.zeros(sizes.sum(), np.int32), offsets_of(sizes))
    write_store(tmp_path / "s", [Examples({"tokens": positions, "positions": positions})], "")
    values, task = np.arange(2.0 * sizes.sum()).reshape(-1, 2), DistilTags(("O", "B-x"))
    with with_soft_labels(Store.at(tmp_path / "s"), task, np.split(values, [1, 1, 4000])) as store:
        stored = store.take(np.arange(len(sizes)))
        assert np.array_equal(task.stored(stored), values)
        assert np.array_equal(stored["logits"].lengths, 2 * sizes)


def test_agreement_by_worked_examples():
    assert agreement("classify", ["a", "b", "b", "a"], ["a", "b", "a", "a"]) == 0.75
    assert agreement("tag", [["x"], ["y", "z"]], [["x"], []]) == 0.5
    assert agreement("multilabel", [[]], [[]]) == 1
    assert agreement("regress", [1, 2, 30], [-5, 0, 1]) == pytest.approx(1)
