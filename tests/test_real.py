"""Real models and public data."""

from itertools import islice

import pytest
import torch
import transformers

import snugfit
from snugfit.data.dataset.source import open_source
from snugfit.data.schema.columns import Columns
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.device import choose_device
from snugfit.models.hub import locate
from snugfit.models.loading import load_config, load_for_task, load_tokenizer
from snugfit.tasks.supervised.classify import Classify

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("file", "rows", "columns"),
    [
        ("banking77/train.csv", 10_003, Columns(("text",), "category")),
        ("banking77/test.csv", 3_080, Columns(("text",), "category")),
        ("ag_news/train_part_10k.tsv", 10_001, Columns(("1",), "2")),
        ("glue/SST-2/train.tsv", 67_349, Columns(("sentence",), "label")),
        ("glue/RTE/dev.tsv", 277, Columns(("sentence1", "sentence2"), "label")),
        ("glue/MRPC/dev.tsv", 408, Columns(("#1 String", "#2 String"), "Quality")),
        ("glue/QNLI/dev.tsv", 5_463, Columns(("question", "sentence"), "label")),
        ("glue/QQP/dev.tsv", 32, Columns(("question1", "question2"), "is_duplicate")),
        ("glue/MNLI/dev_matched.tsv", 11, Columns(("sentence1", "sentence2"), "gold_label")),
        ("superglue/RTE/val.jsonl", 277, Columns(("premise", "hypothesis"), "label")),
        ("fewglue/BoolQ/val.jsonl", 3_270, Columns(("question", "passage"), "label")),
    ],
)
def test_public_files_need_no_flags(shared, file, rows, columns):
    source = open_source(shared / file, Columns())
    assert (source.columns, sum(1 for _ in source.rows())) == (columns, rows)


@pytest.mark.parametrize("name", ["fast", "distilbert/distilroberta-base"])
@pytest.mark.parametrize("file", ["banking77/test.csv", "glue/RTE/dev.tsv"])
def test_real_logits_agree_with_the_stock_model(shared, name, file):
    rows = [row.texts for row in islice(open_source(shared / file, Columns()).rows(), 12)]
    folder, task = locate(name), Classify(tuple("abcde"))
    config = load_config(folder)
    tokenizer = load_tokenizer(folder, config)
    model = load_for_task(folder, config, task.name, task.labels)
    torch.nn.init.normal_(model.output.weight, std=0.3)  # logits of a trained model's size
    batch = task.collate(Tokenizer(tokenizer, 512).encode(rows))
    padded = tokenizer(*map(list, zip(*rows, strict=True)), padding=True, return_tensors="pt")
    with torch.no_grad():
        ours = model(choose_device("cpu", "fp32", None, training=False).put(batch).inputs)
        torch.testing.assert_close(ours, model.hf_model(**padded).logits, rtol=0, atol=1e-4)


def test_a_tenth_of_banking77_gives_a_good_stock_model(shared, tmp_path):
    rows = list(snugfit.read_table(shared / "banking77/train.csv"))[::10]
    test = list(snugfit.read_table(shared / "banking77/test.csv"))[::5]
    snugfit.train(rows, tmp_path, epochs=1)
    assert snugfit.evaluate(tmp_path, test)["metrics"]["accuracy"] > 0.77
    texts = [row["text"] for row in test[::20]]
    expected = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(texts)
    assert snugfit.load(tmp_path).predict(texts) == [pytest.approx(p, abs=1e-4) for p in expected]


def test_a_published_classifier_gives_its_published_score(shared):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert round(snugfit.evaluate(model, shared / "glue/SST-2")["metrics"]["accuracy"], 3) == 0.911


def test_a_published_answerer_finds_an_answer_in_any_window():
    model = snugfit.load("distilbert/distilbert-base-cased-distilled-squad", max_length=64)
    filler = "The weather was mild that year. "
    contexts = [f"{filler * n}Zoë Müller  built the bridge. {filler * 9}" for n in (0, 7, 20)]
    answers = model.predict([("Who built the bridge?", context) for context in contexts])
    assert [(each["answer"], each["start"]) for each in answers] == [
        ("Zoë Müller", context.index("Zoë")) for context in contexts
    ]


def test_a_published_writer_writes_as_the_stock_model_does():
    name, texts = "google-t5/t5-small", ["Thank you.", "The house is very small and rather old."]
    prefix = "translate English to German: "
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(locate(name).path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(name).path)
    for text, ours in zip(
        texts, snugfit.load(name, prefix=prefix, beams=3).predict(texts), strict=True
    ):
        written = model.generate(**tokenizer(prefix + text, return_tensors="pt"), num_beams=3)
        assert ours["text"] == tokenizer.decode(written[0], skip_special_tokens=True)


@pytest.mark.parametrize("name", ["distilbert/distilroberta-base", "best"])
def test_a_taggers_saved_tokenizer_cuts_words_as_training_did(name, tmp_path):
    stock = load_tokenizer(locate(name, weights=False), None, for_words=True)
    stock.save_pretrained(tmp_path)
    words, ours = ["Paris", "is", "unsplittable", "."], Tokenizer(stock, 99)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(words, is_split_into_words=True)
    assert [id for ids in ours.encode_words(words) for id in ids] == expected["input_ids"][1:-1]
