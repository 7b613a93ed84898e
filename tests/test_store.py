"""The token store, the tokenizer in front of it, and the cache around it."""

import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st

from snugfit import UserError
from snugfit.data.dataset.source import open_source
from snugfit.data.schema.columns import Columns
from snugfit.data.tokens.store import Store, write_store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.finetune.rows import checked_rows
from snugfit.jobs.options import EvaluateOptions
from snugfit.jobs.preparation import stores
from snugfit.tasks.supervised.classify import Classify


@pytest.fixture(scope="module")
def stock(base):
    return transformers.AutoTokenizer.from_pretrained(base)


def labelled(data):
    return checked_rows(open_source(data, Columns()), None, EvaluateOptions())


def tokenize_rows(rows, tokenizer):
    return stores.tokenize_rows(rows, Classify(rows.labels), tokenizer)


@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=30), draw=st.data())
def test_any_rows_come_back_as_they_were_written(tmp_path_factory, lengths, draw):
    examples, folder = tiny.examples(lengths), tmp_path_factory.mktemp("store") / "store"
    chunks = [examples.take(np.array([row])) for row in range(len(lengths))]
    write_store(folder, chunks, "key", shard_tokens=draw.draw(st.integers(1, 60)))
    store = Store.open(folder)
    rows = draw.draw(st.lists(st.integers(0, len(lengths) - 1), min_size=1))
    taken = store.take(np.array(rows))
    for name, column in examples.columns.items():
        assert tiny.as_lists(taken[name]) == [tiny.as_lists(column)[row] for row in rows]
    assert (len(store), store.tokens) == (len(lengths), sum(lengths))
    assert store.vocabulary.tolist() == sorted(set(examples["tokens"].values))


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        Store.open(tmp_path)


words = st.lists(st.sampled_from([*tiny.WORDS, "Émile", "🙂"]), max_size=12).map(" ".join)


@given(st.lists(st.tuples(words) | st.tuples(words, words), min_size=1), st.integers(5, 16))
def test_tokens_and_cuts_are_the_stock_tokenizers(stock, rows, limit):
    examples = Tokenizer(stock, limit).encode(rows)
    batches = [[[text] for text in row] for row in rows]
    expected = [stock(*batch, truncation=True, max_length=limit) for batch in batches]
    assert tiny.as_lists(examples["tokens"]) == [row["input_ids"][0] for row in expected]
    assert tiny.as_lists(examples["segments"]) == [row["token_type_ids"][0] for row in expected]
    too_long = [len(stock(*batch)["input_ids"][0]) > limit for batch in batches]
    assert examples["cut"].values.tolist() == too_long


def test_a_tokenizer_written_in_python_works_too():
    stock = transformers.CanineTokenizer()
    tokenizer = Tokenizer(stock, 5)
    examples = tokenizer.encode([("abc",), ("abcd",)])
    assert tiny.as_lists(examples["tokens"]) == [stock.encode("abc")] * 2
    assert examples["cut"].values.tolist() == [0, 1]


def test_the_cache_follows_content_tokenizer_and_settings(tmp_path, stock):
    path = tiny.write_csv(tmp_path / "a.csv", tiny.rows(20))
    tokenizer = Tokenizer(stock, 50)
    first = tokenize_rows(labelled(path), tokenizer).folder
    built = first.stat().st_mtime_ns
    (tmp_path / "b.csv").write_bytes(path.read_bytes())
    assert tokenize_rows(labelled(tmp_path / "b.csv"), tokenizer).folder == first
    assert first.stat().st_mtime_ns == built

    other = transformers.BertTokenizer(vocab={w: i for i, w in enumerate(tiny.WORDS[:-1])})
    folders = [
        first,
        tokenize_rows(labelled(path), Tokenizer(stock, 49)).folder,
        tokenize_rows(labelled(path), Tokenizer(other, 50)).folder,
        tokenize_rows(labelled(path).split(0.2)[0], tokenizer).folder,
        tokenize_rows(labelled(path).split(0.2)[1], tokenizer).folder,
    ]
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"old", b"new", 1))  # same size, same date
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    folders.append(tokenize_rows(labelled(path), tokenizer).folder)
    assert len(set(folders)) == len(folders)


def test_a_damaged_store_is_built_again(stock):
    rows, tokenizer = labelled(tiny.rows(21)), Tokenizer(stock, 50)
    shard = tokenize_rows(rows, tokenizer).shard_path(0)
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100])
    assert tokenize_rows(rows, tokenizer).shard_path(0).read_bytes() == whole


def test_data_that_changes_while_it_is_read_is_not_cached(tmp_path, stock):
    rows = labelled(tiny.write_csv(tmp_path / "a.csv", tiny.rows(22)))
    tiny.write_csv(tmp_path / "a.csv", tiny.rows(22, seed=1))
    with pytest.raises(UserError, match="changed while it was read"):
        tokenize_rows(rows, Tokenizer(stock, 50))


RACER = """
import sys, time
from snugfit.core.cache import cached

def build(path):
    path.mkdir()
    print("built")
    time.sleep(0.5)
    (path / "value").write_text(sys.argv[1])

print(cached("entry", lambda path: (path / "value").read_text() if path.exists() else None, build))
"""


def test_of_four_processes_at_once_one_builds_and_all_get_the_same(tmp_path):
    (tmp_path / "entry.partial").mkdir()  # what a killed builder leaves
    env = os.environ | {"SNUGFIT_CACHE": str(tmp_path)}
    racers = [
        subprocess.Popen([sys.executable, "-c", RACER, str(n)], env=env, stdout=subprocess.PIPE)
        for n in range(4)
    ]
    outputs = [racer.communicate(timeout=60)[0].split() for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 4
    assert sum(b"built" in output for output in outputs) == 1
    assert len({output[-1] for output in outputs}) == 1


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path, stock, monkeypatch):
    monkeypatch.setattr("snugfit.data.dataset.source._CHUNK_ROWS", 200)
    monkeypatch.setattr(write_store, "__defaults__", (20_000,))

    def peak(count):
        path = tmp_path / f"{count}.jsonl"
        path.write_text("\n".join(map(json.dumps, tiny.rows(count))))
        tracemalloc.start()
        store = tokenize_rows(labelled(path).split(0.1)[0], Tokenizer(stock, 50))
        assert sum(len(chunk) for chunk in store.chunks()) == count * 0.9
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(100)  # imports
    assert peak(40_000) - peak(10_000) < 6 * 30_000  # bytes; less than one integer for each row
