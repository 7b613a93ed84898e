"""The search tasks through the commands, held against sentence-transformers and pytrec_eval."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import pytrec_eval
import search_data
import tiny
import torch
from pyarrow import parquet
from search_data import rows
from upath import UPath

import snugfit
from snugfit.data.dataset import source

PROMPTS = {"query": "old ", "document": "new very "}
MEASURES = {"ndcg_10": "ndcg_cut_10", "recall_10": "recall_10", "map": "map"}
PAIRS = rows("pairs", 40, seed=1)
QUERIES, PASSAGES = ([row[side] for row in PAIRS] for side in ("query", "passage"))


def stock(folder, kind="SentenceTransformer"):
    import sentence_transformers

    return getattr(sentence_transformers, kind)(str(folder), device="cpu")


def trec_eval(judged, scores):
    each = pytrec_eval.RelevanceEvaluator(judged, set(MEASURES.values())).evaluate(scores).values()
    return {ours: np.mean([x[theirs] for x in each]) for ours, theirs in MEASURES.items()}


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    return search_data.save_embedder(tmp_path_factory.mktemp("prompted"), prompts=PROMPTS)


@pytest.fixture(scope="module")
def reranker(base, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("rank"), {"lr": 5e-3, "precision": "fp32"}
    snugfit.train(rows("judged", 40), folder, task="rank", model=base, epochs=1, **options)
    return folder


@pytest.mark.parametrize(
    ("form", "loss", "options"),
    [
        ("pairs", "on pairs", {"lora": 8, "lr": 1e-2}),
        ("pairs", "2 mined negatives each, at each of", {"hard_negatives": 2, "dimensions": "8,4"}),
        ("triplets", "on pairs with negatives", {"freeze_layers": 1}),
        ("judged", "on pairs with negatives", {}),
        ("scored", "CoSENT", {}),
        ("classes", "from one class", {"hard_negatives": 1}),
    ],
)
def test_each_form_of_data_finds_its_loss_and_learns(form, loss, options, train, tmp_path, said):
    options = {"task": "embed", "eval": rows(form, 36, seed=1), "epochs": 4} | options
    result = train(rows(form, 144), dropout=0, eval_every=99, **options)
    assert loss in result["loss"]
    assert f"Loss: {result['loss']}" in said()
    metric = "spearman" if form == "scored" else "ndcg_10"
    assert result["metrics"][metric] > result["baselines"]["start"][metric] + 0.05
    assert ("ndcg_10_at_4" in result["metrics"]) == ("dimensions" in options)
    scored = snugfit.evaluate(tmp_path / "run", options["eval"])["metrics"]
    assert scored[metric] == pytest.approx(result["metrics"][metric])
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert all(text in page for text in ("Start model", "BM25", "got better", "got worse"))


@pytest.mark.parametrize(
    "kind",
    [
        {"modes": ("cls",), "normalize": False, "similarity_fn_name": "dot"},
        {"modes": ("mean", "max"), "dense": True, "prompts": PROMPTS, "family": "mpnet"},
        {"modes": ("mean_sqrt_len_tokens", "weightedmean", "lasttoken"), "family": "modernbert"},
        {"family": "deberta-v2", "prompts": PROMPTS, "default_prompt_name": "query"},
    ],
    ids=str,
)
def test_a_start_keeps_its_modules_and_gives_the_stock_vectors(kind, train, tmp_path):
    start = search_data.save_embedder(tmp_path, **kind)
    train(PAIRS, task="embed", model=start, max_steps=1, eval_share=0)
    before, after = stock(start), stock(tmp_path / "run")
    assert (after.max_seq_length, after.prompts) == (9, before.prompts)
    assert after.similarity_fn_name == before.similarity_fn_name
    assert [x.get_config_dict() for x in after][1:] == [x.get_config_dict() for x in before][1:]
    for folder, model in (start, before), (tmp_path / "run", after):
        ours = snugfit.load(folder)
        np.testing.assert_allclose(ours.embed(QUERIES), model.encode(QUERIES), atol=1e-5)
        vectors = ours.embed(QUERIES, prompt="document", dimensions=8, normalize=True)
        wanted = model.encode_document(QUERIES, truncate_dim=8, normalize_embeddings=True)
        np.testing.assert_allclose(vectors, wanted, atol=1e-5)


def test_e5_gets_the_prefixes_that_its_files_do_not_state(base, train, tmp_path):
    start = shutil.copytree(base, tmp_path / "e5-small-v2")
    train(PAIRS, task="embed", model=start, max_steps=1, eval_share=0)
    prompts = stock(tmp_path / "run").prompts
    assert (prompts["query"], prompts["document"]) == ("query: ", "passage: ")


def test_a_model_at_a_url_brings_its_modules(prompted, tmp_path):
    place = UPath(f"memory://{tmp_path.name}/model")
    place.fs.put(str(prompted), place.path, recursive=True)
    vectors = (snugfit.load(str(each)).embed(QUERIES) for each in (place, prompted))
    np.testing.assert_array_equal(*vectors)


@pytest.mark.parametrize("extra", [0, 30])
def test_evaluate_agrees_with_pytrec_eval(extra, prompted, tmp_path, monkeypatch, said):
    monkeypatch.setattr(source, "_CHUNK_ROWS", 28)  # several blocks
    graded = [row | {"label": n % 4} for n, row in enumerate(PAIRS)]
    graded += [row | {"query": QUERIES[n % 9], "label": 1} for n, row in enumerate(PAIRS[20:])]
    corpus = PASSAGES + [row["passage"] for row in rows("pairs", extra, seed=2)]
    corpus = list(dict.fromkeys(corpus[bool(extra) :][::-1]))
    (tmp_path / "corpus.txt").write_text("\n".join(corpus), "utf-8")
    options = {"corpus": tmp_path / "corpus.txt"} if extra else {}
    ours = snugfit.evaluate(prompted, graded, report=tmp_path / "page.html", **options)["metrics"]

    model, judged = stock(prompted), {}
    for row in graded:
        judged.setdefault(row["query"], {})[row["passage"]] = row["label"]
    judged = {query: grades for query, grades in judged.items() if any(grades.values())}
    found = model.encode_query(list(judged)) @ model.encode_document(corpus).T
    scores = [dict(zip(corpus, row, strict=True)) for row in found.tolist()]
    theirs = trec_eval(judged, dict(zip(judged, scores, strict=True)))
    assert {name: ours[name] for name in MEASURES} == pytest.approx(theirs, abs=1e-3)
    assert "Left out 7 of 40 queries, which have no relevant passage" in said()
    assert "passages (" in said()  # were cut
    assert "BM25" in (tmp_path / "page.html").read_text("utf-8")


def test_a_reranker_gives_the_stock_scores(reranker):
    data = rows("judged", 30, seed=1)
    data = [row | {"query": data[n % 7]["query"]} for n, row in enumerate(data)]
    pairs = [(row["query"], row["passage"]) for row in data]
    wanted, ours = stock(reranker, "CrossEncoder").predict(pairs), snugfit.load(reranker)
    np.testing.assert_allclose([x["score"] for x in ours.predict(pairs)], wanted, atol=1e-6)
    np.testing.assert_allclose(ours.score(pairs), wanted, atol=1e-6)
    raw = torch.from_numpy(ours.score(pairs, raw=True))
    np.testing.assert_allclose(raw.sigmoid(), wanted, atol=1e-6)
    assert ours.count_tokens([("a fig", "the tin rare1")]) == [8]

    judged, scores = {}, {}
    for number, (row, score) in enumerate(zip(data, raw.tolist(), strict=True)):
        judged.setdefault(row["query"], {})[str(number)] = row["label"]
        scores.setdefault(row["query"], {})[str(number)] = score
    metrics = snugfit.evaluate(reranker, data)["metrics"]
    assert {name: metrics[name] for name in MEASURES} == pytest.approx(trec_eval(judged, scores))


def test_a_stock_cross_encoder_keeps_its_activation_and_its_head(train, tmp_path, said):
    plain = {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.Identity"}
    start = tiny.save_pretrained(tmp_path / "s", kind="AutoModelForSequenceClassification", **plain)
    pairs = list(zip(QUERIES, PASSAGES, strict=True))
    logits = stock(start, "CrossEncoder").predict(pairs)
    np.testing.assert_allclose(snugfit.load(start, task="rank").score(pairs), logits, atol=1e-5)
    assert "--task rank" not in said()
    assert snugfit.load(start).task == "regress"
    assert "To use it as a reranker, pass --task rank" in said()
    result = train(PAIRS, task="rank", model=start, lr=0, epochs=1)
    assert "3 mined negatives" in result["loss"]
    assert result["steps"] == 9  # 36 queries, each with 4 passages
    scores = stock(tmp_path / "run", "CrossEncoder").predict(pairs)
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-5)


def test_a_reranker_of_lone_pairs_goes_by_correlation(train, tmp_path, said):
    data = [row | {"label": n % 2} for n, row in enumerate(PAIRS)]
    result = train(data, task="rank", max_steps=1, eval=data)
    assert "Validation spearman" in said()
    assert "20 of 20 queries have only one passage to rank" in said()
    metrics = snugfit.evaluate(tmp_path / "run", data)["metrics"]
    assert metrics["spearman"] == pytest.approx(result["metrics"]["spearman"])


def test_a_search_model_starts_a_classifier(reranker, data):
    assert snugfit.check(data, model=reranker)["task"] == "classify"


def test_one_passage_for_all_queries_is_refused(train):
    with pytest.raises(snugfit.UserError, match="every row has the same passage"):
        train([row | {"passage": "a fig"} for row in PAIRS], task="embed")


def test_the_start_is_kept_if_training_does_harm(train, tmp_path):
    good, test = rows("pairs", 144), rows("pairs", 36, seed=1)
    train(good, "good", task="embed", epochs=4, eval_share=0, dropout=0)
    shifted = [a | {"passage": b["passage"]} for a, b in pairwise(good)]
    result = train(shifted, task="embed", model=tmp_path / "good", eval=test)
    assert result["kept_start"]
    assert result["metrics"] == result["baselines"]["start"]
    assert "so the start is kept" in result["warnings"][0]
    tiny.assert_same_weights(tmp_path / "good", tmp_path / "run")


@pytest.mark.parametrize("task", ["embed", "rank"])
def test_a_run_resumes_exactly(task, train, stop_at, tmp_path):
    options = {"task": task, "hard_negatives": 1, "checkpoint_every": 2, "micro_batch_tokens": 60}
    options["max_steps"] = 5
    unbroken = train(PAIRS, "unbroken", **options)
    with stop_at(4):
        train(PAIRS, **options)
    resumed = train(PAIRS, **options)
    assert (resumed["resumed_from_step"], resumed["baselines"]) == (2, unbroken["baselines"])
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("task", "form"), [("embed", "classes"), ("rank", "pairs")])
def test_a_budget_runs_its_trials(task, form, train):
    result = train(rows(form, 24), task=task, budget=5, epochs=1)
    assert [each["metric"] for each in result["candidates"]] == ["ndcg_10"]


def test_vectors_are_written_in_three_forms(prompted, cli, save, tmp_path, said):
    lines = [json.dumps({"text": text}) for text in [None, *QUERIES[:3], None]]
    data, wanted = save("\n".join(lines), "texts.jsonl"), stock(prompted).encode_query(QUERIES[:3])
    for suffix in ("jsonl", "parquet", "npy"):
        done = cli("predict", prompted, data, "--prompt=query", "--out", tmp_path / f"v.{suffix}")
        assert done.exit_code == 0
    matrix = np.load(tmp_path / "v.npy")
    assert np.isnan(matrix[[0, 4]]).all()
    listed = search_data.read_lines((tmp_path / "v.jsonl").read_text())
    for records in listed, parquet.read_table(tmp_path / "v.parquet").to_pylist():
        vectors = [record["embedding"] for record in records]
        assert vectors[0] is vectors[4] is None
        np.testing.assert_allclose([vectors[1:4], matrix[1:4]], [wanted] * 2, atol=1e-6)
    short = snugfit.predict(prompted, data, dimensions=4)[1]["embedding"]
    assert (len(short), np.linalg.norm(short)) == (4, pytest.approx(1))
    assert "Embedding with no prompt" in said()


def test_a_corpus_is_searched_in_blocks_and_reranked(prompted, reranker, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_ROWS", 28)
    texts = ["", *dict.fromkeys(" ".join(text.split()[:5]) for text in PASSAGES)]
    corpus = tiny.write_csv(tmp_path / "c.csv", [{"id": 7, "passage": text} for text in texts])
    model, options = stock(prompted), {"corpus": corpus, "top_k": 4}
    scores = model.encode_query(QUERIES) @ model.encode_document(texts[1:]).T
    found = snugfit.predict(prompted, PAIRS, **options)
    reranked = snugfit.predict(prompted, PAIRS, rerank=reranker, **options)
    for query, wanted, first, second in zip(QUERIES, scores, found, reranked, strict=True):
        hits = first["hits"]
        assert [hit["text"] for hit in hits] == [texts[hit["row"] - 1] for hit in hits]
        np.testing.assert_allclose([x["score"] for x in hits], np.sort(wanted)[:-5:-1], atol=1e-5)
        assert {x["row"] for x in second["hits"]} == {x["row"] for x in hits}
        if query == QUERIES[0]:
            own = snugfit.load(reranker).score([(query, hit["text"]) for hit in hits])
            assert [x["score"] for x in second["hits"]] == pytest.approx(sorted(own)[::-1])


def test_a_corpus_gives_the_same_hits_in_each_form(prompted, cli, save):
    texts, asked = ["a fig", "tin", "old é nile"], [{"query": "nile"}]
    wanted = snugfit.predict(prompted, asked, corpus=texts)
    assert {hit["row"]: hit["text"] for hit in wanted[0]["hits"]} == dict(enumerate(texts, 1))
    beir = [
        {"title": "a", "text": "fig"},
        {"title": None, "text": "tin"},
        {"title": "old é", "text": "nile"},
    ]
    assert snugfit.predict(prompted, asked, corpus=beir, corpus_text="title,text") == wanted
    corpus = save("\n".join(["# notes", "text", *texts]).encode("cp850"))
    flags = "--corpus", corpus, "--encoding=cp850", "--skip-lines=1"
    assert search_data.read_lines(cli("predict", prompted, "--input=nile", *flags).stdout) == wanted
    judged = [asked[0] | {"passage": wanted[0]["hits"][1]["text"]}]
    files = [save("a fig\ntin\n", "a.txt"), str(save("old é nile\n", "b.txt"))]
    assert snugfit.predict(prompted, asked, corpus=files) == wanted
    result = snugfit.evaluate(prompted, judged * 2, corpus=[f" {text}\n" for text in texts])
    assert (result["rows"], result["queries"], result["metrics"]["mrr_10"]) == (2, 1, 0.5)


@pytest.mark.slow
def test_an_export_includes_the_pooling(tmp_path):
    model = search_data.save_embedder(tmp_path, dense=True, prompts=PROMPTS)
    result = snugfit.export(model, tmp_path / "int8", int8=True, eval=PAIRS)
    assert "on 40 queries" in result["verdict"]
    assert result["metrics"]["map"] == pytest.approx(result["source_metrics"]["map"], abs=0.05)
    vectors = snugfit.load(tmp_path / "int8").embed(QUERIES, prompt="query")
    np.testing.assert_allclose(vectors, stock(model).encode_query(QUERIES), atol=0.03)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict EMBED DATA --top-k 3", "--top-k is for searching"),
        ("predict EMBED DATA --dimensions 99", "must lie from 1 to 24"),
        ("predict EMBED DATA --dimensions 4,8", "a single number"),
        ("predict EMBED DATA --prompt title", 'no prompt "title", only'),
        ("predict EMBED DATA --corpus DATA --out hits.npy", "holds only embeddings"),
        ("predict EMBED DATA --corpus DATA --rerank EMBED", "no trained head|not rank"),
        ("predict EMBED DATA --corpus DATA --corpus-text body", "Choose with --corpus-text"),
        ("evaluate EMBED DATA --corpus DATA --corpus-text query", "none of the relevant passages"),
        ("predict RANK DATA --corpus DATA", "--corpus is for embed"),
        ("check DATA --model EMBED --task embed --dimensions wide", "a whole number"),
        ("check DATA --model EMBED --task embed --freeze-layers 2", "nothing to train"),
        ("check DATA --model EMBED --task rank --hard-negatives 0", "needs others too"),
    ],
)
def test_a_mistake_is_explained(command, message, prompted, reranker, cli, tmp_path, said):
    names = {"EMBED": prompted, "RANK": reranker, "DATA": tiny.write_csv(tmp_path / "d.csv", PAIRS)}
    result = cli(*(names.get(word, word) for word in command.split()))
    assert result.exit_code == 2
    assert any(text in result.output + said() for text in message.split("|"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("task", "options"),
    [("embed", {}), ("embed", {"micro_batch_tokens": 60, "precision": "fp16"}), ("rank", {})],
    ids=str,
)
def test_a_gpu_trains_and_resumes(task, options, base, stop_at, tmp_path, said):
    data, test = rows("pairs", 144), rows("pairs", 36, seed=1)
    options = options | {"task": task, "model": base, "lr": 5e-3, "epochs": 6, "eval": test}
    options |= {"hard_negatives": 1, "checkpoint_every": 3}
    result = snugfit.train(data, tmp_path / "unbroken", **options)
    assert task == "rank" or result["metrics"]["map"] > result["baselines"]["start"]["map"] + 0.05
    scored = snugfit.evaluate(tmp_path / "unbroken", test, device="cpu")["metrics"]
    assert scored["loss"] == pytest.approx(result["metrics"]["loss"], rel=1e-2)
    with stop_at(11):
        snugfit.train(data, tmp_path / "run", **options)
    resumed = snugfit.train(data, tmp_path / "run", **options)
    assert resumed["resumed_from_step"] == 9
    assert resumed["metrics"]["loss"] == pytest.approx(result["metrics"]["loss"], rel=0.1)
    assert "on cuda:0" in said()
    assert "Going on without" not in said()
