"""Data by name, from a server of our own on loopback."""

import hashlib
import io
import itertools
import json
import threading
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny

import snugfit
from snugfit import UserError
from snugfit.core.places import place_of
from snugfit.data.dataset.named import fetch
from snugfit.data.files import downloads

COLA = "".join(f"ab\t{n % 2}\t\t{row['text']}\n" for n, row in enumerate(tiny.rows(12)))
QUESTION = {"id": "a", "question": "b", "answers": [{"text": "c", "answer_start": 0}]}
SQUAD = json.dumps({"data": [{"paragraphs": [{"context": "c", "qas": [QUESTION]}]}]}).encode()


def zipped(members):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for name, text in members.items():
            file.writestr(name, text)
    return archive.getvalue()


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path.split("?")[0].lstrip("/"), self.server
        server.asked.append(name)
        server.tokens[self.headers["Host"].split(":")[0]] = self.headers["Authorization"]
        if answers := server.answers.get(name):
            code, headers = answers.pop(0)
            self.send_response(code)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return
        if name not in server.files:
            self.send_error(404)
            return
        body, cut = server.files[name], len(server.asked) <= server.cuts
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Host)
    server.files = {
        "CoLA.zip": zipped({"CoLA/train.tsv": COLA, "CoLA/dev.tsv": COLA[: COLA.index("\n")]})
    }
    server.asked, server.cuts, server.answers, server.tokens = [], 0, {}, {}
    for name in ("SNUGFIT_DATA_MIRROR", "HF_ENDPOINT"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("snugfit.core.retries.PAUSES", (0, 0))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def files_of(name):
    return sorted(path.name for path in Path(fetch(name)).glob("[!.]*"))


def test_a_name_is_downloaded_once_and_then_works_offline(host, train, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(fetch, ["glue:cola", "glue:CoLA"] * 2))) == 1
    host.files.clear()
    result = train("glue:cola")
    assert (result["rows"], result["eval_rows"]) == (12, 1)
    assert snugfit.evaluate(tmp_path / "run", "glue:cola")["rows"] == 1
    assert host.asked == ["CoLA.zip"]


def test_a_cut_transfer_is_tried_again_and_never_blocks_the_next_run(host):
    host.cuts = 4
    with pytest.raises(UserError, match=r"Cannot download .*CoLA.zip(.|\n)*run the command again"):
        fetch("glue:cola")
    assert files_of("glue:cola") == ["dev.tsv", "train.tsv"]
    assert len(host.asked) == 5


def test_leftovers_and_damage_are_replaced(host, tmp_path):
    leftover = tmp_path / "cache/data/glue-cola.partial/CoLA.zip"
    leftover.parent.mkdir(parents=True)
    leftover.write_bytes(b"PK")
    path = Path(fetch("glue:cola"), "train.tsv")
    path.write_text(COLA.replace("ab", "ba"))
    fetch("glue:cola")
    assert path.read_text() == COLA


def test_a_users_folder_by_a_downloads_name_is_not_replaced(host, tmp_path):
    (own := tmp_path / "cache/data/glue-cola").mkdir(parents=True)
    (own / "train.tsv").write_text("mine")
    with pytest.raises(UserError, match="snugfit did not write it"):
        fetch("glue:cola")
    assert (own / "train.tsv").read_text() == "mine"
    assert not list(tmp_path.glob("cache/.usage/entries/*"))


def test_only_the_expected_members_leave_an_archive(host, tmp_path):
    members = ["CoLA/train.tsv", "../dev.tsv", "../../other.tsv", "CoLA/original/test.tsv"]
    host.files["CoLA.zip"] = zipped(dict.fromkeys(members, COLA))
    assert files_of("glue:cola") == ["dev.tsv", "train.tsv"]
    assert len(list(tmp_path.rglob("*.tsv"))) == 2


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("glue:cola", "CoLA.zip", b"<html>Log in</html>", "is damaged"),
        ("glue:cola", "CoLA.zip", zipped({"train.tsv": "0" * 10**6}), "would grow"),
        ("glue:cola", "CoLA.zip", zipped({"other": COLA}), "holds no train.tsv"),
        ("squad", "train-v1.1.json", b"<html>Log in</html>", "not the data that was expected"),
        ("squad", "train-v1.1.json", SQUAD[:-9], "not the data that was expected"),
        ("glue:rte", "", b"", "404"),
        ("glue:colla", "", b"", 'Did you mean "cola"'),
    ],
    ids=range(7),
)
def test_a_bad_download_is_explained_and_not_kept(host, tmp_path, name, file, content, message):
    host.files[file] = content
    with pytest.raises(UserError, match=message):
        fetch(name)
    assert not [path for path in tmp_path.glob("cache/data/*") if path.is_dir()]


def test_squad_and_mrpc_are_put_together(host):
    host.files |= {"train-v2.0.json": SQUAD, "dev-v2.0.json": SQUAD}
    assert files_of("squad_v2") == ["dev-v2.0.json", "train-v2.0.json"]
    header = "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n"
    pairs = header + "".join(f'{n % 2}\t{n}\t1{n}\t"a {n}\tb\r\n' for n in range(3))
    host.files |= {f"msr_paraphrase_{part}.txt": pairs.encode() for part in ("train", "test")}
    host.files["mrpc_dev_ids.tsv"] = b"1\t11\n"
    found = {
        name: [row["#1 String"] for row in snugfit.read_table(Path(fetch("glue:mrpc"), name))]
        for name in files_of("glue:mrpc")
    }
    assert found == {
        "train.tsv": ['"a 0', '"a 2'],
        "dev.tsv": ['"a 1'],
        "test.tsv": ['"a 0', '"a 1', '"a 2'],
    }


def publish(host, files):
    def entry(name, body):
        lfs = {"size": len(body), "sha256": hashlib.sha256(body).hexdigest(), "pointerSize": 1}
        return {"rfilename": name, "size": len(body), "lfs": lfs}

    siblings = [entry(*file) for file in files.items()]
    listing = {"id": "some/set", "sha": "abc", "siblings": siblings}
    host.files["api/datasets/some/set"] = json.dumps(listing).encode()
    host.files |= {f"datasets/some/set/resolve/abc/{name}": body for name, body in files.items()}


def test_a_hub_data_set_is_checked_against_the_hubs_hashes(host, data, train):
    names = "README.md", "one/train/0.csv", "one/validation/0.csv", "two/train.csv"
    publish(host, dict.fromkeys(names, data.read_bytes()))
    with pytest.raises(UserError, match='several subsets: "one", "two"'):
        fetch("hf://datasets/some/set")
    result = train("hf://datasets/some/set/one")
    assert (result["rows"], result["eval_rows"]) == (100, 100)

    host.files["datasets/some/set/resolve/abc/two/train.csv"] = data.read_bytes().upper()
    with pytest.raises(UserError, match="SHA-256"):
        fetch("hf://datasets/some/set/two")
    host.files.clear()
    assert files_of("hf://datasets/some/set/one") == ["train-0.csv", "validation-0.csv"]
    with pytest.raises(UserError, match="not cached and cannot be listed"):
        fetch("hf://datasets/some/other")


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet"])
def test_the_hubs_own_revisions_can_be_named(revision, host):
    with pytest.raises(UserError, match="cannot be listed"):
        fetch(f"hf://datasets/some/set@{revision}/default")
    assert host.asked[0] == "api/datasets/some/set/revision/refs%2Fconvert%2Fparquet"


def test_a_busy_server_is_waited_for_and_a_token_stays_on_its_host(host, tmp_path, monkeypatch):
    pauses, port = [], host.server_port
    monkeypatch.setattr(downloads.time, "sleep", pauses.append)
    host.answers["a"] = [(429, {"Retry-After": "7"}), (302, {"Location": "/b"})]
    host.answers["b"] = [(302, {"Location": f"http://localhost:{port}/CoLA.zip"})]
    remote = downloads.Remote(f"http://127.0.0.1:{port}/a", headers={"authorization": "secret"})
    downloads.download(remote, tmp_path / "got")
    assert (tmp_path / "got").read_bytes() == host.files["CoLA.zip"]
    assert (pauses, host.tokens) == ([7], {"127.0.0.1": "secret", "localhost": None})


def test_a_file_of_a_store_at_a_url_is_asked_for_again_after_a_503(host):
    host.files["a"], host.answers["a"] = b"text", [(503, {})] * 2
    place = place_of(f"http://127.0.0.1:{host.server_port}/a")
    host.answers["a"] = [(503, {"Retry-After": "0"})] * 2
    assert place.fs.cat_file(place.path) == b"text"
    host.answers["a"] = [(503, {})] * 3
    with pytest.raises(UserError, match="the server answered 503"):
        place_of(str(place))


def test_a_table_and_a_hub_listing_are_asked_for_again_after_a_503(host, data):
    url, host.files["a.csv"] = f"http://127.0.0.1:{host.server_port}/a.csv", data.read_bytes()
    host.answers["a.csv"] = [(503, {}), (503, {}), (200, {}), (503, {}), (503, {})]
    assert list(snugfit.read_table(url)) == list(snugfit.read_table(data))
    host.answers["a.csv"] = [(403, {})]
    with pytest.raises(UserError, match="the server answered 403"):
        list(snugfit.read_table(url))
    publish(host, {"train.csv": data.read_bytes()})
    host.answers["api/datasets/some/set"] = [(503, {})] * 2
    assert files_of("hf://datasets/some/set") == ["train.csv"]


def test_a_plain_install_has_what_urls_need():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert {"fsspec[http]", "requests"} <= {x.split(">")[0] for x in project["dependencies"]}


def test_a_table_at_a_url_takes_few_requests_and_a_refusal_is_explained(host, data):
    url, host.files["a.csv"] = f"http://127.0.0.1:{host.server_port}/a.csv", data.read_bytes()
    assert list(snugfit.read_table(url)) == list(snugfit.read_table(data))
    assert len(host.asked) < 10
    host.files["a.csv"] = data.read_bytes().upper()
    assert "TEXT" in next(snugfit.read_table(url))
    for code, after in itertools.product((403, 503), range(len(host.asked) // 2)):
        host.answers["a.csv"] = [(200, {"Content-Length": "9"})] * after + [(code, {})] * 99
        with pytest.raises(UserError, match=r"a\.csv"):
            list(snugfit.read_table(url))
