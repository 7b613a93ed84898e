"""The cache's bound: what is dropped, and what never is."""

import os
import shutil
import subprocess
import sys

import pytest
import texts
import tiny

import snugfit
from snugfit import UserError
from snugfit.core.cache import cached
from snugfit.core.cache_usage import usage_of

HOLDER = """
from snugfit.core.cache import cached
print(cached("rows/a", lambda path: path.stat().st_size, None), flush=True)
input()
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SNUGFIT_CACHE_GB", "2.5e-6")
    return tmp_path / "cache"


@pytest.fixture
def end_process(cache):
    """Let go of every entry, as if this process had ended and another begun."""

    def end():
        usage_of(cache.resolve())._alive.release()
        shutil.rmtree(usage_of(cache.resolve())._own)

    return end


def use(name, size=1000):
    def load(path):
        return path if path.exists() else None

    return cached(f"rows/{name}", load, lambda path: path.write_bytes(bytes(size)))


def kept(cache):
    return "".join(sorted(path.name for path in cache.glob("rows/?")))


def test_what_was_used_longest_ago_goes_first(cache, end_process):
    use("a"), use("b")
    for date, mark in enumerate(sorted(cache.glob(".usage/entries/*"))):
        os.utime(mark, (date, date))
    use("a")
    end_process()
    use("c")
    assert kept(cache) == "ac"
    assert not list(cache.rglob("*b.*"))


def test_what_this_process_uses_stays_however_large(cache, end_process):
    use("a", 9000), use("b", 9000)
    assert kept(cache) == "ab"
    end_process()
    use("c")
    assert kept(cache) == "c"


def test_another_process_keeps_its_entry_until_it_is_killed(cache, end_process):
    use("a", 9000)
    end_process()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        assert int(holder.stdout.readline()) == 9000
        use("b")
        assert kept(cache) == "ab"
        holder.kill()
    use("c")
    assert kept(cache) == "bc"


def test_only_our_own_files_are_counted_and_dropped(cache, end_process):
    others = [cache / name for name in ("notes", "rows/z", "rows/z.lock", f"stores/1-{'0' * 32}")]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(9000))
    use("a")
    end_process()
    use("b")
    assert kept(cache) == "abz"
    use("c", 9000)
    assert kept(cache) == "bcz"
    assert all(path.exists() for path in others)


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_a_bound_that_is_no_size_is_refused(text, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_GB", text)
    with pytest.raises(UserError, match="SNUGFIT_CACHE_GB is"):
        use("a")


@pytest.mark.parametrize("job", ["train", "pretrain"])
def test_a_stopped_run_resumes_without_its_entry(job, train, stop_at, cache, end_process, tmp_path):
    def pretrain(out, **options):
        new = {"arch": "bert", "size": "tiny", "vocab_size": 70, "tokenizer_type": "unigram"}
        return snugfit.pretrain(tmp_path / "text", tmp_path / out, max_length=24, **new, **options)

    texts.write_lines(tmp_path / "text", 30)
    run, options = train if job == "train" else pretrain, {"max_steps": 3, "checkpoint_every": 2}
    run(out="whole", batch_size=4, **options)
    with stop_at(3):
        run(out="run", batch_size=4, **options)
    end_process()
    use("a", 9000)
    assert not list(cache.rglob("*.arrow"))
    assert run(out="run", batch_size=4, **options)["resumed_from_step"] == 2
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")
