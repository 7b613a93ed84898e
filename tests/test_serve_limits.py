"""How the server behaves: its batches, its limits, its key, and its start and end."""

import json
import signal
import socket
import subprocess
import sys
import threading
import tomllib
import tracemalloc
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions, requires
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from prometheus_client.parser import text_string_to_metric_families
from servers import RELEASED, TEXTS, Client, serving

import snugfit
from snugfit.jobs.serving import app
from snugfit.jobs.serving.batcher import Batcher
from snugfit.jobs.serving.model import Job

ROOT = Path(__file__).parents[1]
EXPORT, RUN = RELEASED / "format-1/export", RELEASED / "format-1/train-finished"
BODY = json.dumps({"inputs": TEXTS[0]}).encode()
SECRET = "unloggable"
SLIM = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {absent} else find(name, *rest)
from snugfit.cli.main import main

main()
"""


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("SNUGFIT_API_KEY", raising=False)


@pytest.fixture(scope="module")
def client():
    with serving(RUN, max_body_bytes=50_000, max_request_tokens=1000, overlap=0) as client:
        yield client


@pytest.fixture
def held(monkeypatch):
    """The model waits at a text that starts with "hold", and fails at SECRET. Notes each batch."""
    run, state = Job.run, SimpleNamespace(batches=[], go=threading.Event(), at=threading.Event())

    def hold(job, rows):
        state.batches.append(texts := [row.texts[0] for row in rows])
        if texts[0].startswith("hold"):
            state.at.set()
            assert state.go.wait(30)
        if SECRET in texts:
            raise RuntimeError(SECRET)
        return run(job, rows)

    monkeypatch.setattr(Job, "run", hold)
    with ThreadPoolExecutor(8) as pool:

        def queue(client, *texts):
            """Send the first to hold the model, and then the others in order."""
            replies = []
            for text in texts:
                replies.append(pool.submit(client.send, "/predictions", {"inputs": [text]}))
                assert state.at.wait(30)
                client.wait_for("active_requests", len(replies))
            return replies

        state.queue = queue
        yield state
        state.go.set()


def test_requests_that_wait_are_packed_by_tokens_and_a_lone_one_goes_at_once(held):
    texts = ["fig fig fig", "tin tin", "nile", "pear pear pear", "zinc"]  # 5, 4, 3, 5 and 3 tokens
    with serving(RUN, max_batch_tokens=16) as client:
        _, *replies = held.queue(client, "hold", *texts)
        held.go.set()
        found = [reply.result().json()[0] for reply in replies]
        assert (client.metric("batch_size_count"), client.metric("batch_size_sum")) == (3, 6)
    assert held.batches == [["hold"], texts[:3], texts[3:]]
    assert found == [pytest.approx(each, abs=1e-6) for each in snugfit.load(RUN).predict(texts)]


def test_a_queue_that_never_empties_keeps_nothing_of_past_requests():
    batcher, used, ended = Batcher(99, lambda *_: None), [], threading.Event()

    def run(rows):
        used.append(tracemalloc.get_traced_memory()[0])
        if len(used) < 50:
            for _ in range(20):
                batcher.submit(job)
        else:
            ended.set()
        return rows

    job = SimpleNamespace(rows=[0], kind=0, count_tokens=lambda: 1, run=run)
    tracemalloc.start()
    batcher.submit(job)
    ended.wait(30)
    tracemalloc.stop()
    assert used[49] - used[1] < 500_000  # a call left waiting for each request takes 1.7 MB


def test_a_request_that_breaks_the_model_fails_alone_and_is_not_logged(client, held, said):
    replies = held.queue(client, "hold", "fig", SECRET, "a " * 2000, "tin")
    held.go.set()
    assert [reply.result().status_code for reply in replies] == [200, 200, 424, 422, 200]
    assert ["fig", SECRET, "tin"] in held.batches
    assert "RuntimeError" in said()
    assert SECRET not in said() + replies[2].result().text + client.get("/metrics").text


def test_scores_that_are_no_numbers_give_424(client, monkeypatch):
    monkeypatch.setattr(Job, "run", lambda job, rows: [{"label": rows[0].texts[0], "score": score}])
    for score, status in (0.5, 200), (float("nan"), 424):  # noqa: B007
        assert client.send("/predictions", {"inputs": ["NaN"]}).status_code == status


def test_a_full_queue_gives_429_and_a_client_that_hangs_up_leaves_it(held):
    with serving(RUN, max_requests=2) as client:
        (first,) = held.queue(client, "hold")
        with client.open(f"Content-Length: {len(BODY)}", BODY):
            client.wait_for("active_requests", 2)
            full = client.send("/predict", {"inputs": "fig"})
            assert (full.status_code, full.json()["error_type"]) == (429, "Overloaded")
            assert client.get("/health").ok
        client.wait_for('requests_total{route="/predict",status="499"}', 1)
        held.go.set()
        assert first.result().ok
        client.post("/predict", inputs="tin")
    assert held.batches == [["hold"], ["tin"]]


def test_a_long_request_holds_up_no_short_one(client, held):
    (long,) = held.queue(client, "hold" + " " * 20_000)
    client.post("/predict", inputs="fig")
    assert not long.done()


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 422, 'Send a JSON object with "inputs"'),
        (b'{"inputs": "\xff"}', 422, "Invalid JSON"),
        (b'{"inputs": "\\ud800"}', 422, "Invalid JSON"),
        (b'{"inputs": ' + b"[" * 20_000 + b"]" * 20_000 + b"}", 422, "recursion"),
        (b'{"inputs": NaN}', 422, "`inputs` must be a string, a pair"),
        (b'{"inputs": "a", "raw_scores": 1}', 422, "`raw_scores`"),
        (b'{"inputs": "a", "parameters": {"top_k": 0}}', 422, "`parameters.top_k`"),
        (b'{"inputs": "a", "parameters": {"candidate_labels": []}}', 422, "not supported"),
        (b'{"inputs": ["a", "b", "c"]}', 422, "A batch is a list of lists"),
        (b'{"inputs": ""}', 400, "Input 1 is empty"),
        (b'{"inputs": []}', 400, "no inputs"),
        (json.dumps({"inputs": [["a"]] * 33}).encode(), 422, "--max-inputs"),
        (json.dumps({"inputs": "a " * 999}).encode(), 422, "--max-request-tokens"),
        (b" " * 50_001, 413, "--max-body-bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_what_is_wrong(body, status, message, client):
    for data in body, iter([body[:9], body[9:]]):  # the second goes in chunks
        reply = client.send("/predict", data=data)
        assert (reply.status_code, message in reply.json()["error"]) == (status, True)


def test_a_huge_body_is_refused_before_it_is_sent_and_while_it_is(client, monkeypatch):
    monkeypatch.setattr(app, "_DRAIN_SECONDS", 30)  # for a busy machine
    with client.open(f"Content-Length: {1 << 40}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with client.open("Transfer-Encoding: chunked", b"fffff\r\n" + b" " * 60_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with pytest.raises(urllib.error.HTTPError, match="413"):  # it reads once all has been sent
        urllib.request.urlopen(f"{client.url}/predict", b" " * 20_000_000)


def test_label_studios_tasks_meet_the_limit_on_tokens_one_by_one(client):
    config = """<View><Text name="t" value="$text"/>
    <Choices name="c" toName="t" value="$labels"/></View>"""
    tasks = [{"data": {"text": "a " * 600}}] * 2
    results = client.post("/label-studio/predict", tasks=tasks, label_config=config)["results"]
    assert [len(each["result"]) for each in results] == [1, 1]


def test_a_stalled_upload_loses_its_place(client, monkeypatch):
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    with client.open("Content-Length: 9", b"{") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_other_routes_and_tasks_are_refused_and_add_no_metric(client):
    assert client.get(f"/{SECRET}/../../etc/passwd").json()["error_type"] == "NotFound"
    assert client.get("/predict").status_code == 405
    assert client.send("/embed", {"inputs": "a"}).status_code == 424
    assert client.send("/v1/embeddings", {"input": "a"}).json()["code"] == 424
    assert client.send("/predict", data=b"\xef\xbb\xbf" + BODY).ok
    assert "/embed" not in client.get("/openapi.json").json()["paths"]
    families = text_string_to_metric_families(client.get("/metrics").text)
    routes = {sample.labels.get("route") for family in families for sample in family.samples}
    assert {"/predict", "/embed"} <= routes
    assert not any("passwd" in route for route in routes if route)


@pytest.mark.parametrize("source", ["environment", "file"])
def test_with_a_key_only_health_and_the_page_are_open(source, save, monkeypatch):
    monkeypatch.setenv("SNUGFIT_API_KEY", "s3 cret" if source == "environment" else "other")
    file = str(save("\ufeffs3 cret\r\n", "key")) if source == "file" else None
    with serving(EXPORT, api_key_file=file) as client:
        for wrong in "", "Bearer", "Bearer other", "s3 cret", "Basic ?a", "Bearer é":
            assert (
                client.send("/predict", data=BODY, headers={"Authorization": wrong}).status_code
                == 401
            )
        assert client.send("/predict", data=BODY, headers={"Authorization": "Bearer s3 cret"}).ok
        assert client.send("/label-studio/setup", {}, auth=("anyone", "s3 cret")).ok
        paths = ["/", "/health", "/ping", "/info", "/metrics", "/openapi.json"]
        assert [client.get(path).status_code for path in paths] == [200] * 3 + [401] * 3


def test_without_a_key_another_sites_page_is_refused(client):
    assert client.send("/predict", data=BODY, headers={"Origin": client.url}).ok
    foreign = client.send("/predict", data=BODY, headers={"Origin": "http://localhost.example"})
    assert foreign.status_code == 403


def test_mistakes_are_reported_before_the_model_is_looked_for(cli, save, monkeypatch):
    def refusal(*flags):
        result = cli("serve", "./absent", *flags)
        assert result.exit_code == 2
        return result.stderr

    assert "SNUGFIT_API_KEY" in refusal("--host", "0.0.0.0")
    assert "one line" in refusal("--host", "0.0.0.0", "--api-key-file", save("\n", "key"))
    assert "Cannot read" in refusal("--api-key-file", "absent")
    assert "below 65536" in refusal("--port", 70000)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal("--port", taken.getsockname()[1])
    monkeypatch.setenv("SNUGFIT_API_KEY", " ")
    assert "--no-auth" in refusal("--host", "::")
    monkeypatch.setenv("SNUGFIT_API_KEY", "key")
    assert "contradicts" in refusal("--no-auth")


def _with_dependencies(requirements):
    names = set()
    for each in map(Requirement, requirements):
        if not each.marker or each.marker.evaluate({"extra": ""}):
            names |= {canonicalize_name(each.name), *_with_dependencies(requires(each.name) or ())}
    return names


def test_the_slim_install_has_the_same_version_and_ranges():
    whole, slim = (
        tomllib.loads((ROOT / name / "pyproject.toml").read_text("utf-8"))["project"]
        for name in ("", "slim")
    )
    extra = set(whole["optional-dependencies"]["serve"])
    assert extra <= set(slim["dependencies"]) <= extra | set(whole["dependencies"])
    assert all(slim[key] == whole[key] for key in ("name", "version", "requires-python", "scripts"))


@pytest.fixture(scope="module")
def slim_command():
    """`snugfit`, in a process that can import only what the slim install brings."""
    project = tomllib.loads((ROOT / "slim/pyproject.toml").read_text("utf-8"))["project"]
    kept = _with_dependencies(project["dependencies"]) | {"snugfit"}
    owners = packages_distributions().items()
    absent = [name for name, own in owners if not kept & set(map(canonicalize_name, own))]
    assert "torch" in absent
    return [sys.executable, "-c", SLIM.format(absent=absent)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.slow
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_the_slim_command_finishes_what_it_accepted_and_logs_no_text(stop, code, slim_command):
    command, pipe = [*slim_command, "serve", EXPORT, "--port=0", "--json"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            client = Client(json.loads(process.stdout.readline())["url"])
            assert client.url.startswith("http://127.0.0.1:")
            client.post(f"/predict?{SECRET}", inputs=f"{SECRET} " * 99)
            assert client.send("/predict", {"inputs": {SECRET: 1}}).status_code == 422
            assert client.get("/").ok
            with (
                client.open("Content-Length: 0") as idle,
                client.open(f"Content-Length: {len(BODY)}", BODY[:5]) as accepted,
            ):
                client.wait_for("active_requests", 1)
                process.send_signal(stop)
                idle.makefile("rb").read()  # which ends once the server is stopping
                accepted.sendall(BODY[5:])
                assert accepted.recv(12) == b"HTTP/1.1 200"
            out, log = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, out, len(log.splitlines())) == (code, "", 1), log


@pytest.mark.slow
def test_the_slim_command_says_that_a_run_needs_more(slim_command):
    ended = subprocess.run(
        [*slim_command, "serve", RUN, "--port=0"], capture_output=True, text=True
    )
    assert (ended.returncode, "only runs exports" in ended.stderr) == (2, True)
