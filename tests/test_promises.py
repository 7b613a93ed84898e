"""Programs and stored runs of every earlier release keep working. Never edit released/ to pass."""

import json
import shutil
from pathlib import Path

import promises
import pytest
import texts
import tiny
import torch
import transformers

import snugfit
from snugfit import UserError

ROWS = [row["text"] for row in tiny.rows(6, seed=5)]


def test_the_public_interface_only_grows():
    now, released = promises.interface(), promises.released_interface()
    assert not released - now, "a program may rely on these"
    assert not now - released, "run: python tests/promises.py interface"
    assert issubclass(snugfit.UserError, Exception)


@pytest.fixture(params=sorted(promises.RELEASED.glob("format-*")), ids=lambda path: path.name)
def _stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


pytestmark = pytest.mark.usefixtures("_stored")


@pytest.mark.parametrize("name", promises.JOBS)
def test_a_stored_run_gives_its_result_and_a_stopped_one_ends_as_it_did(name):
    job, stop = promises.JOBS[name]
    finished, stopped = Path(f"{name}-finished"), Path(f"{name}-stopped")
    result = json.loads((finished / "snugfit.json").read_text())["result"]
    assert job(finished).items() >= result.items()
    resumed = job(stopped)
    assert (resumed["resumed_from_step"], resumed["steps"]) == (stop - 1, result["steps"])
    # The keys' bias has no effect, so its gradient is rounding error, which Adam magnifies.
    ours, theirs = (
        {key: x for key, x in tiny.weights(folder).items() if not key.endswith("key.bias")}
        for folder in (stopped, finished)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@pytest.mark.parametrize("model", ["train-finished", "export"])
def test_a_stored_model_predicts(model):
    expected = transformers.pipeline("text-classification", "train-finished", device="cpu")(ROWS)
    assert snugfit.load(model).predict(ROWS) == [pytest.approx(p, abs=1e-5) for p in expected]


def test_a_stored_token_store_is_read_and_added_to():
    lines, tokenizer = Path("text").read_text().splitlines(), tiny_tokenizer()
    assert texts.stored(Path("store")) == texts.encoded(tokenizer, lines)
    Path("more").write_text("\n".join(ROWS))
    assert snugfit.prepare("more", "store")["documents"] == len(lines + ROWS)


def tiny_tokenizer():
    return transformers.AutoTokenizer.from_pretrained("base")


@pytest.mark.parametrize(
    ("manifest", "use"),
    [
        ("train-finished/snugfit.json", lambda: snugfit.load("train-finished")),
        ("train-stopped/snugfit.json", lambda: promises.JOBS["train"][0]("train-stopped")),
        (
            "train-stopped/checkpoints/step-2/checkpoint.json",
            lambda: promises.JOBS["train"][0]("train-stopped"),
        ),
        ("store/corpus.json", lambda: promises.JOBS["pretrain"][0]("new")),
        ("export/export.json", lambda: snugfit.load("export")),
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_as_it_is(manifest, use):
    path = Path(manifest)
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match=rf"{path.name}.*format 99"):
        use()
    assert path.read_text() == newer
