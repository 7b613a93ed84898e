import gzip
import json
import os
import shutil
import subprocess
import sys

import fsspec
import pytest
import texts
import transformers

import snugfit
from snugfit import UserError
from snugfit.core.files import locked
from snugfit.data.corpus import build, gatherer
from snugfit.data.corpus.ledger import Ledger
from snugfit.data.corpus.store import Corpus
from snugfit.data.raw import blocks

TOKENIZER = texts.tokenizer()


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(blocks, "_HEAD_BYTES", 2000)
    monkeypatch.setattr(gatherer, "SHARD_TOKENS", 3000)
    monkeypatch.setattr(build, "_PART_BYTES", 20_000)
    monkeypatch.setattr(build, "_TASK_BYTES", 4000)


@pytest.fixture
def lines(tmp_path):
    """Small files that share shards, around large ones that fill several."""
    sizes = {"a": 3, "b": 4, "c": 150, "d": 5, "e": 2, "f": 120}
    return {
        name: texts.write_lines(tmp_path / "text" / name, count, seed=count)
        for name, count in sizes.items()
    }


@pytest.fixture
def prepare(wordpiece, tmp_path):
    def run(data="text", out="store", **options):
        data = tmp_path / data if isinstance(data, str) and "://" not in data else data
        return snugfit.prepare(data, tmp_path / out, **{"tokenizer": wordpiece} | options)

    return run


def expected(lines):
    return texts.encoded(TOKENIZER, [line for name in sorted(lines) for line in lines[name]])


def shard_times(store):
    return {path.name: path.stat().st_mtime_ns for path in (store / "shards").iterdir()}


def test_the_store_holds_the_tokenizers_ids_and_reports_each_source(prepare, lines, tmp_path):
    result = prepare()
    assert texts.stored(tmp_path / "store") == expected(lines)
    assert (result["documents"], result["tokens"]) == (284, sum(map(len, expected(lines))))
    assert [source["documents"] for source in result["sources"]] == list(map(len, lines.values()))
    corpus = Corpus(tmp_path / "store")
    assert corpus.sentences == sum(line.count(".") for part in lines.values() for line in part)
    assert 6 < len(corpus.sizes) < 20


def test_more_processes_give_the_same_store(prepare, lines, tmp_path):
    assert prepare(workers=3) == prepare(out="alone", workers=1)
    assert shard_times(tmp_path / "store").keys() == shard_times(tmp_path / "alone").keys()


@pytest.mark.slow
def test_workers_do_not_run_the_users_script_again(lines, wordpiece, tmp_path):
    call = f"snugfit.prepare('text', 'store', tokenizer={str(wordpiece)!r}, workers=2)"
    (tmp_path / "job.py").write_text(f"import snugfit\nprint({call}['documents'])")
    run = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, check=True)
    assert run.stdout.split() == [b"284"]


@pytest.mark.parametrize("deduplicate", [False, True])
def test_stopped_after_any_shard_it_carries_on_to_the_same_store(
    deduplicate, prepare, lines, tmp_path, monkeypatch
):
    shutil.copy(tmp_path / "text/c", tmp_path / "text/g")
    whole, commit = prepare(out="whole", deduplicate=deduplicate), Ledger.commit

    def commit_and_die(*arguments):
        commit(*arguments)
        raise SystemExit

    monkeypatch.setattr(Ledger, "commit", commit_and_die)
    kept = {}
    for _ in shard_times(tmp_path / "whole"):
        try:
            prepare(deduplicate=deduplicate)
        except SystemExit:
            assert kept.items() < shard_times(tmp_path / "store").items()
            kept = shard_times(tmp_path / "store")
    assert prepare() == whole
    assert Corpus(tmp_path / "store").fingerprint == Corpus(tmp_path / "whole").fingerprint


def test_a_new_part_is_added_and_the_rest_is_not_done_again(prepare, lines, tmp_path):
    prepare()
    before = shard_times(tmp_path / "store")
    shutil.rmtree(tmp_path / "text")
    lines["g"] = texts.write_lines(tmp_path / "text/g", 9)
    assert prepare(tokenizer=None)["documents"] == 293
    assert before.items() < shard_times(tmp_path / "store").items()
    assert texts.stored(tmp_path / "store") == expected(lines)


def test_neither_a_store_nor_its_shards_say_where_the_text_was(prepare, lines, wordpiece, tmp_path):
    prepare()
    snugfit.shards(tmp_path / "store", tmp_path / "shards", max_length=128, dupe_factor=1)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("s*/**/*") if path.is_file())
    assert all(folder.name.encode() not in stored for folder in (tmp_path, wordpiece))
    names = [source["source"] for source in prepare("text/b")["sources"]]
    assert names[1] == (tmp_path / "text/b").as_posix()
    assert [name[:2] for name in names[2:]] == ["c#", "d#", "e#", "f#"]


def test_a_store_with_addresses_in_it_is_kept_and_added_to(prepare, lines, tmp_path, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr("snugfit.data.corpus.ledger._alias", lambda address: address)
        first = prepare()
    manifest = json.loads((tmp_path / "store/corpus.json").read_text())
    del manifest["sources"]
    (tmp_path / "store/corpus.json").write_text(json.dumps(manifest))
    before = shard_times(tmp_path / "store")
    assert prepare("text/d") == first
    assert Corpus(tmp_path / "store").fingerprint == manifest["fingerprint"]
    for name in ("cc", "f"):
        lines[name] = texts.write_lines(tmp_path / "text" / name, 7, seed=len(name))
        prepare(f"text/{name}")
    assert texts.stored(tmp_path / "store") == expected(lines)
    new = shard_times(tmp_path / "store").keys() - before.keys()
    shards = [(tmp_path / "store/shards" / name).read_bytes() for name in new]
    assert shards
    assert not any(tmp_path.name.encode() in shard for shard in shards)


def test_moved_files_are_not_added_twice(prepare, lines, tmp_path, said):
    first = prepare()
    (tmp_path / "text").rename(tmp_path / "moved")
    assert prepare("moved") | {"sources": []} == first | {"sources": []}
    assert "is in the store already" in said()


@pytest.mark.parametrize("name", ["b", "c"])
def test_a_file_edited_to_the_same_size_is_prepared_again(name, prepare, lines, tmp_path):
    prepare()
    path = tmp_path / "text" / name
    lines[name] = [line.replace("ka", "we") for line in lines[name]]
    path.write_text(path.read_text().replace("ka", "we"))
    os.utime(path, (1, 1))
    prepare(f"text/{name}")
    assert texts.stored(tmp_path / "store") == expected(lines)


@pytest.mark.parametrize("deduplicate", [False, True])
def test_a_damaged_archive_is_named_and_the_finished_work_is_kept(
    deduplicate, prepare, lines, tmp_path
):
    path = tmp_path / "text/c"
    whole = gzip.compress(path.read_bytes())
    path.write_bytes(whole[:-900])
    with pytest.raises(UserError, match=r"(?s)Cannot read \S*text/c: .*finished work is kept"):
        prepare(deduplicate=deduplicate)
    done = {name: lines[name] for name in ("ab" if deduplicate else "abdef")}
    assert texts.stored(tmp_path / "store") == expected(done)
    path.write_bytes(whole)
    prepare()
    assert texts.stored(tmp_path / "store") == expected(lines)


def test_a_lost_shard_is_named_and_made_again(prepare, lines, tmp_path):
    prepare()
    for index in range(len(Corpus(tmp_path / "store").sizes)):
        Corpus(tmp_path / "store").shard_path(index).write_bytes(b"torn")
        with pytest.raises(UserError, match="missing or damaged"):
            Corpus(tmp_path / "store").check_whole()
        prepare()
        assert texts.stored(tmp_path / "store") == expected(lines)


def test_duplicates_go_across_files_and_calls(prepare, lines, tmp_path):
    (tmp_path / "text/g").write_text("\n".join([lines["c"][7], "Kalo.", "Kalo.", lines["a"][0]]))
    assert prepare(deduplicate=True)["sources"][-1]["skipped_by_reason"] == {"duplicate": 3}
    (tmp_path / "text/h").write_text("\n".join(lines["f"]))
    assert prepare()["skipped"] == 123
    assert texts.stored(tmp_path / "store") == expected(lines | {"g": ["Kalo."]})
    (tmp_path / "text/a").write_text("Mimi.")
    with pytest.raises(UserError, match=r"text/a, or how it is read, has changed"):
        prepare()


def test_a_few_bad_records_are_reported_and_many_stop_the_file(prepare, tmp_path, said):
    good = b"Kalo mimi.\n"
    (tmp_path / "few").write_bytes(good * 50 + b"caf\xe9\n" + good)
    assert prepare("few")["skipped"] == 1
    assert "51 documents, 153 tokens; skipped 1 not UTF-8 (first at line 51)" in said()
    (tmp_path / "many").write_bytes((good + b"caf\xe9\n") * 20)
    with pytest.raises(UserError, match="many, line 2: this record is not UTF-8, and 20 of"):
        prepare("many")


def test_an_empty_file_among_good_ones_is_an_error(prepare, lines, tmp_path):
    (tmp_path / "text/bb").touch()
    with pytest.raises(UserError, match="bb is empty"):
        prepare()


def test_urls_and_rows_in_memory(prepare, lines, tmp_path):
    fsspec.filesystem("memory").pipe("/texts/a.gz", gzip.compress("\n".join(lines["a"]).encode()))
    prepare("memory://texts/*.gz", "url")
    prepare([{"id": 1, "text": line} for line in lines["a"]], "rows")
    assert texts.stored(tmp_path / "url") == texts.stored(tmp_path / "rows") == expected(lines)[:3]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_a_trained_tokenizer_is_kept_as_a_stock_one(kind, prepare, lines, tmp_path):
    options = {"tokenizer": None, "vocab_size": 300 if kind == "bpe" else 70}
    result = prepare(**options, tokenizer_type=kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "store/tokenizer")
    every = [line for part in lines.values() for line in part]
    assert len(tokenizer) == options["vocab_size"]
    assert texts.stored(tmp_path / "store") == texts.encoded(tokenizer, every)
    assert tokenizer.decode(texts.encoded(tokenizer, every)[0]).lower() == every[0].lower()
    assert prepare(**options) == result
    prepare(out="other", tokenizer=tmp_path / "store")
    assert texts.stored(tmp_path / "other") == texts.stored(tmp_path / "store")


def test_other_settings_are_refused_until_overwrite(prepare, lines, tmp_path):
    prepare()
    texts.tokenizer(texts.WORDS[1:41]).save_pretrained(tmp_path / "shifted")
    with pytest.raises(UserError, match=r'another tokenizer .* token 26, "kaka", is unknown there'):
        prepare(tokenizer=tmp_path / "shifted")
    with pytest.raises(UserError, match="begun with another --deduplicate"):
        prepare(deduplicate=True)
    assert prepare("text/a", tokenizer=tmp_path / "shifted", overwrite=True)["documents"] == 3


def test_a_folder_in_use_or_of_something_else_is_refused(prepare, lines, tmp_path):
    with pytest.raises(UserError, match="not a token store"):
        snugfit.prepare(tmp_path / "text/a", tmp_path / "text", overwrite=True)
    with locked(tmp_path / "store"), pytest.raises(UserError, match="Another run is writing"):
        prepare()


def test_the_command_prints_one_object(cli, lines, wordpiece, tmp_path):
    arguments = "--out", tmp_path / "store", "--tokenizer", wordpiece, "--json"
    assert json.loads(cli("prepare", tmp_path / "text/[ab]", *arguments).stdout)["documents"] == 7
    assert cli("prepare", tmp_path / "nothing", *arguments).exit_code == 2


def test_a_renamed_part_and_unknown_tokens_are_pointed_out(wordpiece, tmp_path, said):
    texts.write_lines(tmp_path / "parts/a.txt", 9)
    snugfit.prepare(tmp_path / "parts", tmp_path / "store", tokenizer=wordpiece)
    assert "WARNING" not in said()
    (tmp_path / "parts/a.txt").rename(tmp_path / "parts/b.txt")
    (tmp_path / "parts/c.txt").write_text("xyz " * 900)
    snugfit.prepare(tmp_path / "parts", tmp_path / "store")
    assert "now in the store twice" in said()
    assert "of the tokens are the unknown one" in said()


def test_a_store_that_never_got_any_text_binds_to_no_settings(wordpiece, tmp_path):
    texts.write_lines(tmp_path / "a.txt", 30)
    (tmp_path / "b.txt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="only a Git LFS pointer"):
        snugfit.prepare(tmp_path / "b.txt", tmp_path / "store", tokenizer=wordpiece)
    assert snugfit.prepare(tmp_path / "a.txt", tmp_path / "store", vocab_size=99)["documents"] == 30
