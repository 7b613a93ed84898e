"""Runs and stores at a URL. The cluster's tests do the same on a real S3 server."""

import uuid

import pytest
import tiny

import snugfit
from snugfit import UserError
from snugfit.core.places import place_of, upload

OPTIONS = {"lr": 5e-3, "epochs": 4, "device": "cpu", "checkpoint_every": 4}


@pytest.fixture
def url():
    bucket = place_of(f"memory://{uuid.uuid4().hex}")
    yield str(bucket)
    bucket.fs.rm(bucket.path, recursive=True)


def fetched(url, folder):
    place = place_of(url)
    place.fs.get(place.path, str(folder), recursive=True)
    return folder


def test_a_run_at_a_url_resumes_predicts_and_starts_another(base, data, url, tmp_path, stop_at):
    expected = snugfit.train(data, tmp_path / "here", model=base, **OPTIONS)
    with stop_at(15):
        snugfit.train(data, f"{url}/run", model=base, **OPTIONS)
    result = snugfit.train(data, f"{url}/run", model=base, **OPTIONS)
    assert (result["resumed_from_step"], result["metrics"]) == (12, expected["metrics"])
    assert snugfit.train(data, f"{url}/run", model=base, **OPTIONS) == result

    copy = fetched(f"{url}/run", tmp_path / "copy")
    tiny.assert_same_weights(copy, tmp_path / "here")
    assert (copy / "metrics.jsonl").read_text() == (tmp_path / "here/metrics.jsonl").read_text()
    assert [path.name for path in copy.glob("checkpoints/*")] == ["step-24"]
    assert snugfit.evaluate(f"{url}/run", data) == snugfit.evaluate(tmp_path / "here", data)
    assert snugfit.train(data, tmp_path / "next", model=f"{url}/run", max_steps=1)["steps"] == 1


def test_a_checkpoint_whose_upload_was_cut_is_passed_over(base, data, url, stop_at):
    with stop_at(15):
        snugfit.train(data, url, model=base, **OPTIONS)
    (place_of(url) / "checkpoints/step-12/checkpoint.json").unlink()
    assert snugfit.train(data, url, model=base, **OPTIONS)["resumed_from_step"] == 8


def test_other_settings_and_strangers_are_refused_there_too(base, data, url):
    snugfit.train(data, f"{url}/run", model=base, max_steps=1)
    with pytest.raises(UserError, match="--max-steps was 1 and is now 2"):
        snugfit.train(data, f"{url}/run", model=base, max_steps=2)
    assert snugfit.train(data, f"{url}/run", model=base, max_steps=2, overwrite=True)["steps"] == 2
    with pytest.raises(UserError, match="not a snugfit run"):
        snugfit.train(data, url, model=base, overwrite=True)


def test_a_store_at_a_url_is_changed_and_replaced(data, wordpiece, url):
    first = snugfit.prepare(data, url, tokenizer=wordpiece)
    assert snugfit.prepare(data, url, text="label")["tokens"] < first["tokens"]
    assert snugfit.prepare(data, url, tokenizer=wordpiece, overwrite=True) == first
    assert {x.name for x in place_of(url).iterdir()} == {"corpus.json", "shards", "tokenizer"}
    assert len(list((place_of(url) / "shards").iterdir())) == 1


def test_a_store_at_a_url_trains_as_its_local_twin(store, url, tmp_path):
    upload(store, place_of(url))
    options = {"arch": "bert", "size": "tiny", "max_length": 24, "max_steps": 3, "batch_size": 4}
    for name, source in (("here", store), ("there", url)):
        snugfit.pretrain(source, tmp_path / name, **options)
    tiny.assert_same_weights(tmp_path / "there", tmp_path / "here")
