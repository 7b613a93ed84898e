"""Finding models by name, against a small hub of our own on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sentencepiece
import tiny

from snugfit.models.hub import locate
from snugfit.models.loading import load_tokenizer

COMMIT = "a" * 40
LOCATE = """
import sys
from snugfit import UserError
from snugfit.models.hub import locate
try:
    print(*locate(sys.argv[1]).files())
except UserError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.down:
            return
        parts = self.path.split("?")[0].removeprefix("/api/models").split("/")[1:]
        files, rest = self.server.repos.get("/".join(parts[:2])), parts[2:]
        if files is None or rest[-1:] == [self.server.withheld]:
            self.send_error(404 if files is None else 403)
            return
        if rest[:1] == ["resolve"]:
            body = files[rest[-1]]
        elif rest[:1] == ["tree"]:
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "x", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(base, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    server.repos = {
        "some/model": files | {"tf_model.h5": b"1", "pytorch_model.bin": b"2"},
        "some/tensorflow": {"config.json": b"{}", "tf_model.h5": b"1"},
    }
    server.down, server.withheld = False, None
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    server.python = lambda *args: subprocess.run(
        [sys.executable, *args], env=env, capture_output=True, text=True, timeout=120
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_downloaded_and_then_no_network_is(hub, base):
    needed = sorted(path.name for path in base.iterdir())
    hub.withheld = "model.safetensors"  # the first try ends before the weights arrive
    assert "model.safetensors" not in hub.python("-c", LOCATE, "some/model").stdout.split()
    hub.withheld = None
    assert hub.python("-c", LOCATE, "some/model").stdout.split() == needed
    hub.down = True
    assert hub.python("-c", LOCATE, "some/model").stdout.split() == needed


@pytest.mark.parametrize(
    ("model", "down", "cause", "way_out"),
    [
        ("some/typo", False, "not a folder, a preset", "hf auth login"),
        ("fsat", False, "not a folder, a preset", 'Did you mean "fast"'),
        ("not a name!", False, "not a folder, a preset", "Check the name"),
        ("some/tensorflow", False, "only TensorFlow weights", "model.safetensors"),
        ("fast", True, "cannot be downloaded", "network"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, data, tmp_path, model, down, cause, way_out):
    hub.down = down
    result = hub.python("-m", "snugfit", "train", data, "--out", tmp_path / "run", "--model", model)
    assert result.returncode == 2
    assert cause in result.stderr
    assert way_out in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_tokenizer_that_is_only_a_sentencepiece_file_loads(tmp_path):
    with (tmp_path / "spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
        texts = (row["text"] for row in tiny.rows(100))
        train = sentencepiece.SentencePieceTrainer.train
        train(sentence_iterator=texts, model_writer=file, vocab_size=40, **ids)
    (tmp_path / "config.json").write_text('{"model_type": "mt5"}')
    tokenizer = load_tokenizer(locate(str(tmp_path), weights=False), None)
    text = tiny.rows(1)[0]["text"]
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
