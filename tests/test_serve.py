"""What the server answers: the same as `predict`, in the shapes that real clients read."""

import asyncio
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from functools import cache

import aiohttp
import hypothesis
import numpy as np
import openai
import pytest
import schemathesis
import tiny
import torch
import transformers
from huggingface_hub import InferenceClient
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from servers import CLASSES, HOSTILE, LONG, TEXTS, save_models, serving

import snugfit
from snugfit.data.tokens.tokenizer import Tokenizer

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
PAIRS = [["with a", text] for text in TEXTS]
CHOICES = """<View><Text name="t" value="$body"/><Choices name="mood" toName="t"><Choice value="a"/>
</Choices><Choices name="c" toName="t"><Choice value="Fruit"/><Choice value="metal" alias="m"/>
<Choice value="&lt;img src=x onerror=alert(1)>"/></Choices></View>"""
SPANS = """<View><Labels name="l" toName="t"><Label value="fruit"/></Labels>
<Text name="t" value="$body"/></View>"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(models):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(serving(models[name][0], **models[name][1])))


@pytest.fixture(scope="module")
def loaded(models):
    return cache(lambda name: snugfit.load(models[name][0], device="cpu", **models[name][1]))


def close(value):
    return pytest.approx(value, abs=1e-5)


def by_label(scores):
    return {each["label"]: each["score"] for each in scores}


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        *((name, [*TEXTS, "", LONG]) for name in ("classify", "multilabel", "regress", "seq2seq")),
        *((name, [*TEXTS, "", LONG]) for name in ("embed", "export", "run", "units", "cloze")),
        ("tag", [*TEXTS, "", LONG, ["old apple", "fig"]]),
        ("qa", [*PAIRS, {"id": "q", "question": "a", "context": LONG}, ["a", ""]]),
        ("rank", [*PAIRS, [LONG, LONG]]),
        ("fill-mask", ["the [MASK] of [MASK]", "[MASK]"]),
    ],
)
def test_predictions_are_those_of_predict(name, inputs, server, loaded):
    assert server(name).post("/predictions", inputs=inputs) == loaded(name).predict(inputs)


def test_predict_takes_teis_inputs_and_gives_the_stock_models_scores(server, models):
    folder, post = models["classify"][0], server("classify").post
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def expected(*texts, function=lambda logits: logits.softmax(0)):
        logits = stock(**tokenizer(*texts, return_tensors="pt")).logits[0]
        return close(dict(zip(CLASSES, function(logits).tolist(), strict=True)))

    first, second, _ = TEXTS
    one = post("/predict", inputs=first)
    assert by_label(one) == expected(first)
    assert one == sorted(one, key=lambda each: -each["score"])
    assert one == post("/", inputs=first) == post("/invocations", inputs=[first])
    assert by_label(post("/predict", inputs=[first, second])) == expected(first, second)
    batch = post("/predict", inputs=[[first], [first, second]])
    assert list(map(by_label, batch)) == [expected(first), expected(first, second)]
    raw = post("/predict", inputs=first, raw_scores=True)
    assert by_label(raw) == expected(first, function=lambda logits: logits)
    each = post("/", inputs=[first, second], parameters={"function_to_apply": "sigmoid"})
    assert list(map(by_label, each)) == [expected(x, function=torch.sigmoid) for x in TEXTS[:2]]


def test_a_model_of_single_texts_takes_a_flat_list_as_a_batch_only_at_the_root(server):
    post = server("run").post
    assert post("/", inputs=TEXTS[:2]) == post("/predict", inputs=[[x] for x in TEXTS[:2]])
    assert set(by_label(post("/predict", inputs=TEXTS[:2]))) == set(tiny.TOPICS)


def test_several_labels_and_numbers_keep_their_own_scores(server, loaded):
    (several,), (number,) = (loaded(name).predict(TEXTS[0]) for name in ("multilabel", "units"))
    assert by_label(server("multilabel").post("/predict", inputs=TEXTS[0])) == several["scores"]
    assert server("units").post("/predict", inputs=TEXTS[0])[0]["score"] == number["score"]


def test_a_long_text_is_cut_as_asked_and_the_reply_says_so(server):
    client = server("classify")
    assert client.send("/predict", {"inputs": LONG}).headers["x-truncated-inputs"] == "1"
    left = client.post("/predict", inputs=LONG, truncation_direction="Left")
    assert left == client.post("/predict", inputs=" ".join(LONG.split()[-198:]))
    assert left != client.post("/predict", inputs=LONG)
    assert client.send("/tokenize", {"inputs": LONG}).headers["x-truncated-inputs"] == "0"
    whole = server("tag").send("/predictions", {"inputs": [LONG], "truncate": False}).headers
    assert (whole["x-truncated-inputs"], whole["x-compute-tokens"]) == ("0", "302")
    for name in "cloze", "fill-mask":
        body = {"inputs": "[MASK]", "truncation_direction": "left"}
        assert "cannot cut that end" in server(name).send("/predict", body).text


@pytest.mark.parametrize(
    ("name", "path", "fits", "too_long"),
    [
        ("classify", "/predict", ["fig " * 198], ["fig " * 199]),
        ("cloze", "/predict", ["fig " * 196], ["fig " * 197]),  # beside the pattern's two tokens
        ("qa", "/predictions", ["a " * 98, LONG], ["a " * 99, LONG]),  # half of a window
        ("fill-mask", "/", "[MASK]", f"[MASK] {LONG}"),
        ("embed", "/v1/embeddings", "fig", LONG),
    ],
    ids=lambda value: str(value)[:14],
)
def test_each_cut_is_counted_and_may_be_refused(name, path, fits, too_long, server, loaded, said):
    body = {"inputs": [fits, too_long], "input": [fits, too_long]}  # the second is OpenAI's
    assert server(name).send(path, body).headers["x-truncated-inputs"] == "1"
    loaded(name).predict(body["inputs"])
    assert "1 of 2 rows" in said()
    refused = server(name).send(path, body | {"truncate": False})
    assert (refused.status_code, "Input 2 is too long" in refused.text) == (422, True)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [10, 11])
def test_two_long_texts_are_cut_as_the_stock_tokenizer_cuts_them(side, limit, base):
    stock = transformers.AutoTokenizer.from_pretrained(base, truncation_side=side)
    texts = [" ".join(tiny.WORDS[5 : 5 + n]) + " " * 200 for n in (0, 2, 3, 4, 5, 8, 20, 21)]
    pairs = [(first, second) for first in texts for second in texts]
    ours = Tokenizer(stock, limit).encode(pairs)
    expected = stock(pairs, truncation=True, max_length=limit)
    assert tiny.as_lists(ours["tokens"]) == expected["input_ids"]
    assert tiny.as_lists(ours["segments"]) == expected["token_type_ids"]
    assert ours["cut"].values.tolist() == [len(ids) > limit for ids in stock(pairs)["input_ids"]]


def test_hugging_faces_client_reads_every_task(server, loaded):
    def client(name, path=""):
        return InferenceClient(server(name).url + path, token="unused")

    text = TEXTS[1]
    for name, path in ("classify", ""), ("classify", "/predict"), ("export", ""):
        best, _ = client(name, path).text_classification(text, top_k=2)
        assert [dict(best)] == loaded(name).predict(text)
    assert len(client("multilabel").text_classification(text)) == 3

    entities = loaded("tag").predict(text)[0]["entities"]
    found = client("tag").token_classification(text, aggregation_strategy="simple")
    assert [(x.word, x.entity_group, x.start, x.end, x.score) for x in found] == [
        tuple(each.values()) for each in entities
    ]
    kept = client("tag").token_classification(text, ignore_labels=[HOSTILE])
    assert kept == [each for each in found if each.entity_group != HOSTILE] != found

    answer = client("qa").question_answering("with a", text)
    assert [{"id": "", **answer}] == loaded("qa").predict([("with a", text)])
    answers = client("qa").question_answering("with a", text, top_k=3)
    assert answers[0] == answer
    assert [text[x.start : x.end] for x in answers] == [x.answer for x in answers]
    assert " " not in client("qa").question_answering("with a", text, max_answer_len=1).answer

    writer, written = client("seq2seq"), loaded("seq2seq").predict(text)[0]["text"]
    assert writer.summarization(text).summary_text == written
    assert writer.translation(text).translation_text == written
    assert writer.text_generation(text, max_new_tokens=2).split() == written.split()[:2]
    with pytest.raises(Exception, match="`stream` must be false"):
        list(writer.text_generation(text, stream=True))

    fills = client("fill-mask").fill_mask("the [MASK] apple", top_k=2)
    assert fills[0].sequence == loaded("fill-mask").predict("the [MASK] apple")[0]["text"]
    assert [tiny.WORDS[x.token] for x in fills] == [x.token_str for x in fills]

    embedder, options = client("embed"), {"dimensions": 8, "normalize": True}
    vectors = embedder.feature_extraction(TEXTS, prompt_name="query", **options)
    assert vectors == close(loaded("embed").embed(TEXTS, prompt="query", **options))
    source, *others = loaded("embed").embed(TEXTS, normalize=True)
    assert embedder.sentence_similarity(TEXTS[0], TEXTS[1:]) == close(others @ source)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 4}])
def test_openais_client_reads_vectors_and_errors(options, server, loaded):
    client = openai.OpenAI(base_url=f"{server('embed').url}/v1", api_key="unused")
    reply = client.embeddings.create(input=TEXTS, model="any", **options)
    expected = loaded("embed").embed(TEXTS, normalize=True, dimensions=options.get("dimensions"))
    assert np.array([each.embedding for each in reply.data]) == close(expected)
    assert reply.usage.prompt_tokens == sum(loaded("embed").count_tokens(TEXTS))
    with pytest.raises(openai.UnprocessableEntityError, match="list of strings") as refused:
        client.embeddings.create(input=[[1, 2]], model="any")
    assert refused.value.type == "Validation"


def test_embed_rerank_and_tokenize_have_teis_shapes(server, loaded):
    vectors = server("embed").post("/embed", inputs=TEXTS[0], normalize=False)
    assert vectors == [each["embedding"] for each in loaded("embed").predict(TEXTS[0])]
    options = {"normalize": False, "dimensions": 4, "prompt_name": "query"}
    inside = server("embed").post("/", inputs=TEXTS, parameters=options)
    assert inside == server("embed").post("/embed", inputs=TEXTS, **options)
    for name, raw in ("rank", False), ("rank", True), ("regress", True):
        ranked = server(name).post(
            "/rerank", query="with a", texts=TEXTS, return_text=True, raw_scores=raw
        )
        scores = loaded("rank").score(PAIRS, raw=raw)
        order = np.argsort(-scores).tolist()
        assert ranked == [{"index": n, "score": close(scores[n]), "text": TEXTS[n]} for n in order]
    (tokens,) = server("export").post("/tokenize", inputs="😀 Fig")
    assert [(x["text"], x["special"], x["start"], x["stop"]) for x in tokens] == [
        ("[CLS]", True, None, None),
        ("😀", False, 0, 1),
        ("Fig", False, 2, 5),
        ("[SEP]", True, None, None),
    ]
    info = server("classify").get("/info").json()
    assert list(info["model_type"]["classifier"]["id2label"].values()) == CLASSES


def test_label_studio_gets_choices_under_the_projects_own_names(server, loaded, said):
    client, names = server("classify"), {"fruit": "Fruit", "metal": "m", HOSTILE: HOSTILE}
    assert client.get("/label-studio/health").json() == {"status": "UP"}
    version = client.post("/label-studio/setup", project="1.2", schema=CHOICES)["model_version"]
    assert not said()
    assert client.send("/label-studio/webhook", {"action": "START_TRAINING"}).status_code == 201
    texts = TEXTS * 12  # more than --max-inputs
    tasks = [{"id": 1, "data": {"body": None}}, *({"data": {"body": text}} for text in texts)]
    empty, *results = client.post("/label-studio/predict", tasks=tasks, label_config=CHOICES)[
        "results"
    ]
    assert empty == {"result": [], "score": 0, "model_version": version}
    for found, expected in zip(results, loaded("classify").predict(texts), strict=True):
        value, score = {"choices": [names[expected["label"]]]}, close(expected["score"])
        region = {"from_name": "c", "to_name": "t", "type": "choices", "value": value}
        assert (found["result"], found["score"]) == ([region | {"score": score}], score)
    several = server("multilabel").post("/label-studio/predict", tasks=tasks, label_config=CHOICES)
    predicted = loaded("multilabel").predict(texts)
    for found, expected in zip(several["results"][1:], predicted, strict=True):
        chosen = [label for x in found["result"] for label in x["value"]["choices"]]
        assert chosen == [names[label] for label in expected["labels"]]


def test_label_studio_gets_the_spans_that_the_project_has_labels_for(server, loaded, said):
    client, text = server("tag"), " ".join(TEXTS)
    for config in SPANS, CHOICES, SPANS:  # it is called before every prediction
        client.post("/label-studio/setup", project="1.2", schema=config)
    lacking, unfit = said().splitlines()
    assert f'no place for the labels "{HOSTILE}"' in lacking
    assert "no predictions. The labelling config needs a <Labels>" in unfit
    tasks = [{"data": {"$undefined$": text}}]
    (found,) = client.post("/label-studio/predict", tasks=tasks, label_config=SPANS)["results"]
    assert [each["value"] for each in found["result"]] == [
        {"start": x["start"], "end": x["end"], "text": x["text"], "labels": ["fruit"]}
        for x in loaded("tag").predict(text)[0]["entities"]
        if x["label"] == "fruit"
    ]
    assert found["result"]
    for config, message in [
        (CHOICES, "needs a <Labels>"),
        ("<View>", "Cannot read"),
        (f'<!DOCTYPE a [<!ENTITY b "c">]>{SPANS}', "Cannot read"),
        (SPANS.replace("<Text", '<Text valueType="url"'), "opens no URL"),
    ]:
        reply = client.send("/label-studio/predict", {"tasks": tasks, "label_config": config})
        assert (reply.status_code, message in reply.json()["error"]) == (422, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classify", "tag", "qa", "seq2seq", "fill-mask", "embed", "rank"])
def test_schemathesis_finds_no_failure_and_no_reply_outside_the_description(name, server):
    schema, statuses = schemathesis.openapi.from_url(f"{server(name).url}/openapi.json"), set()
    wanted = [
        not_a_server_error,
        checks.status_code_conformance,
        checks.response_schema_conformance,
    ]
    if name != "classify":  # the other routes are the same for every task
        schema = schema.include(path_regex="^/(|predictions|rerank|v1/embeddings)$")
    for operation in schema.exclude(path="/invocations").get_all_operations():
        modes = schemathesis.GenerationMode
        cases = hypothesis.strategies.one_of(map(operation.ok().as_strategy, modes))

        @hypothesis.settings(max_examples=8, suppress_health_check=list(hypothesis.HealthCheck))
        @hypothesis.given(cases)
        def check(case):
            statuses.add(case.call_and_validate(checks=wanted).status_code)

        check()
    assert 422 in statuses
    assert 424 not in statuses


_TRY = """(async texts => {
  const until = async found => { while (!found()) await new Promise(go => setTimeout(go, 5)); };
  const all = (selector, read) => Array.from(document.querySelectorAll(selector), read);
  await until(() => document.querySelector("textarea"));
  all("textarea", (area, n) => area.value = texts[n] ?? "");
  document.querySelector("button").click();
  await until(() => document.querySelector("#result *"));
  return {
    bars: all(".score", row => [row.firstChild.textContent, parseFloat(row.querySelector(".bar").style.width)]),
    marks: all("mark", mark => mark.textContent),
    text: all(".text", node => node.textContent),
    wrong: all("img, .error, #key", node => node.checkVisibility() && node.outerHTML).filter(Boolean),
    fetched: performance.getEntriesByType("resource").map(each => each.name),
  };
})"""  # noqa: E501


async def _try_pages(address, pages):
    """Fill in and run each page, through the DevTools protocol."""
    async with aiohttp.ClientSession() as session:
        async with session.put(f"http://{address}/json/new") as reply:
            tab = await session.ws_connect((await reply.json())["webSocketDebuggerUrl"])

        async def command(method, event="", **params):
            await tab.send_json({"id": 1, "method": method, "params": params})
            while (message := await tab.receive_json(timeout=60)).get("method", "") != event:
                pass
            return message

        await command("Page.enable")
        for url, texts in pages:
            await command("Page.navigate", "Page.loadEventFired", url=url)
            script = {"expression": f"{_TRY}({texts})", "awaitPromise": True, "returnByValue": True}
            yield (await command("Runtime.evaluate", **script))["result"]["result"]["value"]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.slow
def test_the_page_shows_bars_and_marks_and_keeps_text_as_text(server, loaded, tmp_path):
    text = TEXTS[1]
    tried = {name: [text] for name in ("classify", "multilabel", "regress", "tag", "seq2seq")}
    tried |= {name: ["with a", text] for name in ("qa", "embed", "rank")} | {
        "fill-mask": ["[MASK]"]
    }
    pages = [(server(name).url, texts) for name, texts in tried.items()]
    quiet = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
    command = [BROWSER, "--headless", "--no-first-run", "--remote-debugging-port=0"]
    command += [f"--user-data-dir={tmp_path}", *(f"--disable-{x}" for x in quiet)]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)

    async def try_all(address):
        return dict(zip(tried, [each async for each in _try_pages(address, pages)], strict=True))

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
        try:
            address = next(m[1] for x in browser.stderr if (m := re.search("ws://(.*?)/", x)))
            shown = asyncio.run(try_all(address))
        finally:
            browser.terminate()
    for name, page in shown.items():
        assert page["wrong"] == []
        assert all(url.startswith(server(name).url) for url in page["fetched"])
    for name in "classify", "multilabel":
        scores = by_label(server(name).post("/predict", inputs=text))
        assert {label: width / 100 for label, width in shown[name]["bars"]} == close(scores)
    assert shown["tag"]["text"] == shown["qa"]["text"] == [text]
    assert shown["tag"]["marks"] == [x["text"] for x in loaded("tag").predict(text)[0]["entities"]]
    assert shown["qa"]["marks"] == [loaded("qa").predict([("with a", text)])[0]["answer"]]
    assert shown["embed"]["bars"][0][0] == shown["rank"]["bars"][0][0] == text
