"""Whole runs of each task beyond plain classes."""

import json
import shutil
import tracemalloc

import made_up
import pytest
import tiny
import torch
import transformers
from pyarrow import parquet

import snugfit
from snugfit import UserError

TASKS = made_up.TASKS[1:]
PERFECT = {
    "multilabel": "macro_f1",
    "regress": "pearson",
    "tag": "f1",
    "qa": "f1",
    "seq2seq": "bleu",
}


@pytest.fixture(scope="module")
def fit(base, tmp_path_factory):
    writer = made_up.save_writer(tmp_path_factory.mktemp("t5"))

    def run(name, out, rows=None, **options):
        quick = {"model": writer if name == "seq2seq" else base, "lr": 5e-3, "precision": "fp32"}
        return snugfit.train(rows or made_up.rows(name, 24), out, **quick | options)

    return run


@pytest.fixture(scope="module")
def learnt(fit, tmp_path_factory):
    """The folder and result of a run that has learnt its rows by heart."""
    runs = {}

    def get(name):
        if name not in runs:
            out, rows = tmp_path_factory.mktemp(name), made_up.rows(name, 24)
            runs[name] = out, fit(name, out, eval=rows, epochs=120, eval_every=240, dropout=0)
        return runs[name]

    return get


def lines(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("name", TASKS)
def test_each_task_is_inferred_and_overfits(learnt, name):
    folder, result = learnt(name)
    assert (result["task"], result["rows"]) == (name, 24)
    assert all("flatter" in warning for warning in result["warnings"])
    assert result["metrics"][PERFECT[name]] > 0.99
    scored = snugfit.evaluate(folder, made_up.rows(name, 24), micro_batch_tokens=20)
    assert (scored["task"], scored["rows"]) == (name, 24)
    assert scored["metrics"] == pytest.approx(result["metrics"], rel=1e-3, abs=1e-5)


def stock(folder, head):
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_as_stock(name, folder):
    inputs = made_up.inputs(made_up.rows(name, 6, seed=1))
    heads = {"tag": "TokenClassification", "qa": "QuestionAnswering", "seq2seq": "Seq2SeqLM"}
    model, tokenizer = stock(folder, heads.get(name, "SequenceClassification"))
    for item, ours in zip(inputs, snugfit.load(folder).predict(inputs), strict=True):
        texts = item if name == "qa" else [item]
        encoded = tokenizer(*texts, is_split_into_words=name == "tag", return_tensors="pt")
        if name == "seq2seq":
            written = model.generate(**encoded)[0]
            assert ours["text"] == tokenizer.decode(written, skip_special_tokens=True)
            continue
        outputs = model(**encoded)
        if name == "qa":
            first = encoded.sequence_ids().index(1)
            scores = outputs.start_logits[0, first:-1, None] + outputs.end_logits[0, first:-1]
            scores[~torch.ones_like(scores, dtype=torch.bool).triu()] = -torch.inf
            start, end = divmod(int(scores.argmax()), len(scores))
            assert ours["answer"] == " ".join(item[1].split()[start : end + 1])
        elif name == "tag":
            best = outputs.logits[0, 1:-1].argmax(1).tolist()
            assert ours["tags"] == [model.config.id2label[index] for index in best]
        elif name == "regress":
            assert ours["score"] == pytest.approx(outputs.logits.item(), rel=1e-5)
        else:
            chances = (
                outputs.logits[0].softmax(0) if "label" in ours else outputs.logits[0].sigmoid()
            )
            scores = dict(zip(model.config.id2label.values(), chances.tolist(), strict=True))
            ours = ours.get("scores") or {ours["label"]: ours["score"]}
            assert ours == pytest.approx({label: scores[label] for label in ours}, abs=1e-5)


@pytest.mark.parametrize("name", TASKS)
def test_the_result_is_a_stock_model_and_a_stock_model_is_scored(learnt, name, tmp_path):
    folder, result = learnt(name)
    assert_same_as_stock(name, folder)
    shutil.copytree(folder, tmp_path / "stock", ignore=shutil.ignore_patterns("snugfit.json"))
    scored = snugfit.evaluate(tmp_path / "stock", made_up.rows(name, 24))
    assert scored["metrics"]["loss"] == pytest.approx(result["metrics"]["loss"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize("name", made_up.TASKS)
def test_each_task_resumes_exactly(fit, name, lora, tmp_path, stop_at):
    options = {"epochs": 3, "batch_size": 6, "eval_share": 0.2, "checkpoint_every": 2, "lora": lora}
    expected = fit(name, tmp_path / "unbroken", **options)
    with stop_at(8):
        fit(name, tmp_path / "run", **options)
    result = fit(name, tmp_path / "run", **options)
    assert (result["resumed_from_step"], result["metrics"]) == (6, expected["metrics"])
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    if lora:
        assert_same_as_stock(name, tmp_path / "run")


@pytest.mark.parametrize("name", ["tag", "seq2seq"])
def test_lora_learns(fit, name, tmp_path):
    rows = made_up.rows(name, 24)
    losses = [
        fit(name, tmp_path / str(n), eval=rows, lora=8, max_steps=n, eval_every=60)["metrics"][
            "loss"
        ]
        for n in (0, 60)
    ]
    assert losses[1] < 0.7 * losses[0]


@pytest.mark.parametrize("name", TASKS)
def test_a_model_is_continued_as_it_is(fit, learnt, name, tmp_path):
    folder, rows = learnt(name)[0], made_up.rows(name, 9, seed=2)
    fit(name, tmp_path, rows, model=folder, lr=0, epochs=1, eval_share=0)
    torch.testing.assert_close(tiny.weights(tmp_path), tiny.weights(folder))
    assert snugfit.evaluate(tmp_path, rows)["metrics"] == pytest.approx(
        snugfit.evaluate(folder, rows)["metrics"], rel=1e-3
    )


def test_another_tasks_head_is_replaced(fit, learnt, tmp_path, said):
    fit("qa", tmp_path, model=learnt("tag")[0], max_steps=1)
    assert "is for tag, so it gets a new one" in said()
    assert snugfit.load(tmp_path).task == "qa"


@pytest.mark.parametrize("name", TASKS)
def test_predictions_go_to_each_kind_of_file(cli, learnt, name, tmp_path):
    folder, rows = learnt(name)[0], made_up.rows(name, 5)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = snugfit.load(folder).predict(made_up.inputs(rows))
    for path in (tmp_path / "rows.jsonl", tiny.write_csv(tmp_path / "rows.csv", rows)):
        assert lines(cli("predict", folder, path)) == expected
    for suffix in ("parquet", "csv"):
        lines(cli("predict", folder, tmp_path / "rows.jsonl", "--out", tmp_path / f"out.{suffix}"))
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist() == expected
    assert len(list(snugfit.read_table(tmp_path / "out.csv", header=True))) == 5


def test_thresholds_are_saved_and_used(learnt):
    folder, _ = learnt("multilabel")
    thresholds = json.loads((folder / "snugfit.json").read_text())["decoding"]["thresholds"]
    model = snugfit.load(folder)
    assert len(thresholds) == 3
    for found in model.predict([f"{word} of {word}" for word in tiny.WORDS]):
        pairs = zip(model.labels, thresholds, strict=True)
        assert set(found["labels"]) == {x for x, least in pairs if found["scores"][x] >= least}


def test_raw_text_gives_entities_however_long_it_is(cli, learnt):
    words = [word for row in made_up.rows("tag", 24) for word in row["tokens"]]
    text, folder = "  ".join(words), learnt("tag")[0]
    found, empty = lines(cli("predict", folder, "--input", text, "--input=", "--max-length=9"))
    assert (found["words"], empty["entities"]) == (words, [])
    assert all(text[each["start"] : each["end"]] == each["text"] for each in found["entities"])
    right = [made_up.TOPIC_OF.get(each["text"]) == each["label"] for each in found["entities"]]
    assert sum(right) > 0.8 * sum(word in made_up.TOPIC_OF for word in words)


def test_a_file_in_another_scheme_and_with_other_types_is_scored(learnt):
    rows = [
        row | {"tags": [tag.replace("B-", "S-").replace("fruit", "FOOD") for tag in row["tags"]]}
        for row in made_up.rows("tag", 24)
    ]
    with pytest.raises(UserError, match=r'"S-FOOD" is not one of(.|\n)*--label-map'):
        snugfit.evaluate(learnt("tag")[0], rows)
    scored = snugfit.evaluate(learnt("tag")[0], rows, label_map={"FOOD": "fruit"})
    assert scored["metrics"]["f1"] == 1


def test_questions_without_answers_and_the_official_files(cli, fit, tmp_path):
    rows = made_up.rows("qa", 16)
    rows += [{"question": "with a", "context": f"the {w} of", "answers": []} for w in tiny.FILLER]
    result = fit("qa", tmp_path / "run", rows, eval=rows, epochs=80, eval_every=160, dropout=0)
    assert result["metrics"]["exact_match"] == 1
    (tmp_path / "dev.jsonl").write_text(
        "\n".join(json.dumps(row | {"id": f"q{n}"}) for n, row in enumerate(rows))
    )
    out = tmp_path / "predictions.json"
    lines(cli("predict", tmp_path / "run", tmp_path / "dev.jsonl", "--out", out))
    answers, candidates, odds = (
        json.loads((tmp_path / f"{name}.json").read_text())
        for name in ("predictions", "nbest_predictions", "null_odds")
    )
    assert (answers["q0"], answers["q25"]) == (rows[0]["answers"]["text"][0], "")
    assert odds["q0"] < 0 < odds["q25"]
    assert {id: each[0]["text"] for id, each in candidates.items()} == answers
    assert sum(each["probability"] for each in candidates["q0"]) == pytest.approx(1, abs=1e-5)
    (tmp_path / "twice.jsonl").write_text((json.dumps(rows[0] | {"id": 7}) + "\n") * 2)
    twice = cli("predict", tmp_path / "run", tmp_path / "twice.jsonl", "--out", tmp_path / "x.json")
    assert 'Two questions have the id "7"' in twice.stderr
    forced = snugfit.load(tmp_path / "run", no_answer_threshold=99).predict(rows[-1:])
    assert forced[0]["answer"]


@pytest.mark.parametrize("family", made_up.WRITERS)
@pytest.mark.slow
def test_a_long_target_is_written_whole_after_reloading(fit, family, tmp_path, said):
    words = tiny.WORDS[5:]
    target = " ".join(words + words[::-2] + words[1:21:3])
    rows = [{"source": "the fig", "summary": target}, {"source": "a tin", "summary": "old"}]
    model = made_up.save_writer(tmp_path / "base", family)
    fit("seq2seq", tmp_path / "run", rows, model=model, max_steps=250, dropout=0, eval_share=0)
    assert len(target.split()) == 60
    for beams in (1, 3):
        written = snugfit.load(tmp_path / "run", beams=beams).predict(["the fig", "a tin"])
        assert written == [{"text": row["summary"], "truncated": False} for row in rows]
    assert snugfit.load(tmp_path / "run", max_new_tokens=9).predict("the fig")[0]["truncated"]
    assert "1 of 1 text reached the limit" in said()


def test_all_references_of_an_input_count_wherever_they_are(learnt):
    rows = made_up.rows("seq2seq", 24)
    others = [row | {"summary": "rare1 rare2 rare3 rare4"} for row in rows]
    listed = [row | {"summary": ["rare1 rare2", row["summary"]]} for row in rows]
    numbered = [{"source": r["source"], "summary1": "a", "summary2": r["summary"]} for r in rows]
    for data in (others + rows, listed, numbered):
        assert snugfit.evaluate(learnt("seq2seq")[0], data)["metrics"]["rouge_l"] == 1


@pytest.mark.parametrize("name", ["multilabel", "tag", "qa"])
@pytest.mark.slow
def test_scoring_takes_no_more_memory_for_more_rows(learnt, name, tmp_path, monkeypatch, said):
    monkeypatch.setattr("snugfit.data.dataset.source._CHUNK_ROWS", 400)
    model = learnt(name)[0]

    def peak(count):
        path, rows = tmp_path / f"{count}.json", made_up.rows(name, count)
        path.write_text(
            json.dumps({"data": rows}) if name == "qa" else "\n".join(map(json.dumps, rows))
        )
        tracemalloc.start()
        assert snugfit.evaluate(model, path, device="cpu")["rows"] == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(10)  # imports
    assert peak(4000) < peak(1000) + 700_000  # garbage comes and goes; kept rows would be more
    assert "Scored 4,000 rows on cpu in fp32" in said()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("seq2seq", {"model": "base"}, "has no decoder"),
        ("tag", {"beams": 2}, "--beams is for seq2seq, but the task here is tag"),
        ("regress", {"class_weights": "balanced"}, "--class-weights is for classify"),
        ("classify", {"metric": "f1"}, "Choose one of accuracy, macro_f1, matthews, loss"),
        ("classify", {"task": "qa"}, "needs a question, a context and answers"),
        ("classify", {"task": "regress"}, 'row 1: "fruit" is not a number'),
        ("classify", {"task": "tag"}, "no words with a tag for each"),
        ("tag", {"max_length": 6, "overlap": 4}, "--overlap 4 leaves nothing new"),
    ],
)
def test_mistakes(fit, base, tmp_path, name, options, message):
    with pytest.raises(UserError, match=message):
        fit(name, tmp_path, **options | ({"model": base} if "model" in options else {}))


@pytest.mark.parametrize(
    ("spellings", "label_map", "refusal"),
    [
        (("FRUIT", "Metal", "river"), (), None),
        ((0, 1, 2), (), None),
        ((1, 2, 3), (), "from 1 to 3.* not certain"),
        ((1, 2, 2), (), "from 1 to 2.* not certain"),
        ((1, 2, 3), ("1=fruit,2=metal", "3=river"), None),
        (("fruit", 1, 2), (), 'the label "1" is not one of'),
        (("a", "b", "c"), (), "--label-map"),
        (("a", "b", "c"), "a:fruit", 'has "a:fruit"'),
    ],
)
def test_a_stock_models_labels_are_matched_or_refused(
    trained, tmp_path, spellings, label_map, refusal
):
    shutil.copytree(trained, tmp_path / "stock", ignore=shutil.ignore_patterns("snugfit.json"))
    names = dict(zip(tiny.TOPICS, spellings, strict=True))
    rows = [row | {"label": names[row["label"]]} for row in tiny.rows(30)]
    if refusal:
        with pytest.raises(UserError, match=refusal):
            snugfit.evaluate(tmp_path / "stock", rows, label_map=label_map)
    else:
        scored = snugfit.evaluate(tmp_path / "stock", rows, label_map=label_map)
        assert scored == snugfit.evaluate(trained, tiny.rows(30))


def test_a_run_remembers_what_its_data_called_the_labels(train, tmp_path):
    rows = [row | {"label": len(row["text"]) % 2} for row in tiny.rows(30)]
    result = train(rows, label_map="0=odd,1=even", eval=rows)
    assert snugfit.load(tmp_path / "run").labels == ("even", "odd")
    assert snugfit.evaluate(tmp_path / "run", rows)["metrics"] == pytest.approx(result["metrics"])


def test_numbers_do_not_stand_for_labels_that_we_merely_sorted(trained):
    with pytest.raises(UserError, match="--label-map"):
        snugfit.evaluate(trained, [{"text": "fig", "label": 0}, {"text": "tin", "label": 1}])
