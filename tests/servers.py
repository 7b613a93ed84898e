"""Servers on loopback, in a thread of the test's own process, and tiny models for them."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import made_up
import requests
import tiny
import uvicorn

import snugfit
from snugfit.jobs.inference.model_info import find_trained
from snugfit.jobs.options import ServeOptions
from snugfit.jobs.serving.access import Access
from snugfit.jobs.serving.app import create_app
from snugfit.jobs.serving.model import ServedModel
from snugfit.jobs.serving.server import listen, resolve

RELEASED = Path(__file__).parent / "released"
HOSTILE = "<img src=x onerror=alert(1)>"
CLASSES = ["fruit", "metal", HOSTILE]
TAGS = ["O", "B-fruit", "I-fruit", f"B-{HOSTILE}"]
TEXTS = [
    "the old apple",
    f"😀 iron near {HOSTILE} the  nile",
    "some zinc and tin of a very new fig",
]
LONG = "apple " * 150 + "iron " * 150  # over the tiny models' 200 tokens


def save_models(folder):
    """A stock checkpoint for each task and a few runs, with the options that load each."""

    def stock(name, head, labels=None, **config):
        config |= {"id2label": dict(enumerate(labels))} if labels else {}
        return tiny.save_pretrained(folder / name, kind=f"AutoModel{head}", **config)

    pooled, several = "ForSequenceClassification", "multi_label_classification"
    number, embedder = stock("regress", pooled, ["price"]), stock("embed", "")
    prompts = {"prompts": {"query": "old ", "document": ""}}
    (embedder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    masked, words = stock("mlm", "ForMaskedLM"), {x: tiny.TOPICS[x][0] for x in tiny.TOPICS}
    cloze = {"pattern": "{mask} of {text}", "verbalizer": words, "max_length": 200}
    cloze |= {"max_steps": 1, "repetitions": 1, "device": "cpu"}
    snugfit.fewshot(tiny.rows(9), folder / "cloze", model=masked, distill=False, **cloze)
    return {
        "cloze": (folder / "cloze", {}),
        "classify": (stock("classify", pooled, CLASSES), {}),
        "multilabel": (stock("multilabel", pooled, CLASSES, problem_type=several), {}),
        "regress": (number, {}),
        "tag": (stock("tag", "ForTokenClassification", TAGS), {}),
        "qa": (stock("qa", "ForQuestionAnswering"), {}),
        "seq2seq": (made_up.save_writer(folder / "t5"), {"max_new_tokens": 4}),
        "fill-mask": (masked, {}),
        "embed": (embedder, {"task": "embed"}),
        "rank": (number, {"task": "rank"}),
        "export": (RELEASED / "format-1/export", {}),
        "run": (RELEASED / "format-1/train-finished", {}),
        "units": (RELEASED / "jobs-1/regress-finished", {}),
    }


class Client:
    def __init__(self, url):
        self.url = url

    def get(self, path, **more):
        return requests.get(self.url + path, timeout=30, **more)

    def send(self, path, body=None, **more):
        return requests.post(self.url + path, json=body, timeout=30, **more)

    def post(self, path, **body):
        reply = self.send(path, body)
        assert reply.ok, reply.text
        return reply.json()

    def open(self, head, body=b""):
        """Send the start of a request by hand, and return the socket."""
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port), timeout=30)
        connection.sendall(f"POST /predict HTTP/1.1\r\nHost: a\r\n{head}\r\n\r\n".encode() + body)
        return connection

    def metric(self, name):
        lines = (line.rpartition(" ") for line in self.get("/metrics").text.splitlines())
        return sum(float(value) for key, _, value in lines if key == f"snugfit_{name}")

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is not {value}"
            time.sleep(0.005)


@contextmanager
def serving(folder, **options):
    options, address = ServeOptions(device="cpu", **options), resolve("127.0.0.1", 0)
    model = ServedModel(find_trained(folder, options, allow_mlm=True), options)
    app = create_app(model, Access.of(options, address))
    server, listener = uvicorn.Server(uvicorn.Config(app, log_level="error")), listen(address)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
    finally:
        server.should_exit = True
        thread.join()
