import gc
import logging
import multiprocessing
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import it themselves
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))

import texts
import tiny
from hypothesis import settings
from typer.testing import CliRunner

import snugfit
from snugfit.cli.main import app
from snugfit.engine import gpus, speed
from snugfit.engine.learner import Learner

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
multiprocessing.set_start_method("spawn", force=True)  # as on Windows and macOS
torch.set_num_threads(1)  # faster on tiny models
gc.set_threshold(*gc.get_threshold()[:2], 200)  # a full collection takes a second, with torch

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
LONGEST = "cluster", "ray", "workers", "export", "real", "docs", "fewshot", "tasks", "cuda"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=1, help="how often to kill each job at random")


def pytest_itemcollected(item):
    if item.get_closest_marker("real"):
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that xdist's workers end together."""
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and not DATA.is_dir():
        pytest.skip("needs ../shared/data")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")  # so that child processes add up in the same order
        yield


@pytest.fixture(scope="session", autouse=True)
def _each_device_timed_once():
    measure, speeds = speed._measure, {}

    def remembered(device, graphs):
        if (key := (str(device), graphs)) not in speeds:
            speeds[key] = measure(device, graphs)  # which takes half a second
        return speeds[key]

    with mock.patch.object(speed, "_measure", remembered):
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)  # or a test's random numbers would depend on the tests before it


@pytest.fixture(scope="session")
def shared():
    return DATA


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_pretrained(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def masked_lm(tmp_path_factory):
    return tiny.save_pretrained(tmp_path_factory.mktemp("masked"), kind="AutoModelForMaskedLM")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.write_csv(tmp_path_factory.mktemp("data") / "topics.csv", tiny.rows(100))


@pytest.fixture
def train(base, data, tmp_path):
    """`snugfit.train` on the tiny model and data, into tmp_path / out."""

    def run(data=data, out="run", **options):
        quick = {"model": base, "lr": 5e-3, "epochs": 2, "device": "cpu", "precision": "fp32"}
        return snugfit.train(data, tmp_path / out, **quick | options)

    return run


@pytest.fixture(scope="session")
def trained(base, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    snugfit.train(data, folder, model=base, lr=5e-3, epochs=12, eval_share=0, precision="fp32")
    return folder


@pytest.fixture
def stop_at():
    """Within it, a run dies as it is about to take so many steps."""

    @contextmanager
    def stop(number):
        step, calls = Learner.step, iter(range(number - 1))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Learner, "step", lambda *args: (next(calls), step(*args))[1])
            with pytest.raises(StopIteration):
                yield

    return stop


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, said):
    """Where the CUDA path runs, and must not fall back: see test_cuda.py."""
    yield request.param
    assert "Going on without" not in said()


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Have torch list GPUs. Each is given as the error that using it raises, or "" if it works."""

    def pretend(*faults, generation=8):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(faults))
        monkeypatch.setattr(torch.cuda, "set_device", current.append)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        monkeypatch.setattr(gpus, "_fault", faults.__getitem__)
        return current

    current = []
    gpus._warn_once.cache_clear()
    return pretend


@pytest.fixture
def save(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def cli():
    return lambda *args, stdin=None: CliRunner().invoke(app, list(map(str, args)), input=stdin)


@pytest.fixture
def said(caplog):
    """Everything that snugfit has logged so far."""
    logger = logging.getLogger("snugfit")
    logger.addHandler(caplog.handler)
    yield lambda: caplog.text
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def wordpiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wordpiece")
    texts.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def store(wordpiece, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prose")
    texts.write_lines(folder / "prose.txt", 200)
    snugfit.prepare(folder / "prose.txt", folder / "store", tokenizer=wordpiece)
    return folder / "store"


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    return texts.numbered_store(tmp_path_factory.mktemp("numbered"))
