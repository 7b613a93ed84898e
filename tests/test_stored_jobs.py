"""Every kind of job that a release stopped goes on as it would have. Never edit released/."""

import json
import shutil
from pathlib import Path

import promises
import pytest
import stored_jobs
import texts
import tiny
import torch
import transformers

import snugfit


@pytest.fixture(autouse=True, params=sorted(promises.RELEASED.glob("jobs-*")), ids=lambda x: x.name)
def _stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


@pytest.mark.parametrize("name", stored_jobs.JOBS)
def test_a_finished_run_gives_its_result_and_a_stopped_one_ends_as_it_did(name):
    job, stop = stored_jobs.JOBS[name]
    finished, stopped = Path(f"{name}-finished"), Path(f"{name}-stopped")
    result = json.loads((finished / "snugfit.json").read_text())["result"]
    assert job(finished).items() >= result.items()
    resumed = job(stopped)
    assert (resumed["resumed_from_step"], resumed["steps"]) == (stop - 1, result["steps"])
    torch.testing.assert_close(tiny.weights(stopped), tiny.weights(finished), rtol=1e-3, atol=2e-4)


def test_each_reader_gives_the_fingerprint_that_it_gave():
    stored = json.loads(Path("fingerprints.json").read_text())
    assert {name: stored_jobs.fingerprint_of(f"tables/{name}", name) for name in stored} == stored


def test_a_half_built_store_is_finished_with_the_shards_that_it_has():
    begun = {path: path.stat().st_mtime_ns for path in Path("store-stopped/shards").iterdir()}
    with stored_jobs.text_in_small_shards() as text:
        snugfit.prepare(text, "store-stopped")
    assert {path: path.stat().st_mtime_ns for path in begun} == begun
    assert 0 < len(begun) < len(list(Path("store-stopped/shards").iterdir()))
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained("base"), Path("text").read_text()
    assert texts.stored(Path("store-stopped")) == texts.encoded(tokenizer, lines.splitlines())
