"""Shards, read back by readers that follow DeepSpeed's and LDDL's rules, without our code."""

import io
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
import texts
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import snugfit
from snugfit import UserError
from snugfit.data.instances.builder import _fitted
from snugfit.data.instances.importing import import_instances
from snugfit.data.raw.sources import find_sources
from snugfit.jobs.preparation import shard_writer

CLS, SEP, MASK = 2, 3, 4
TYPES = {
    "input_ids": "int32",
    "input_mask": "int8",
    "segment_ids": "int8",
    "masked_lm_positions": "int32",
    "masked_lm_ids": "int32",
    "next_sentence_labels": "int8",
}
NEW = {"arch": "bert", "size": "tiny", "batch_size": 2, "precision": "fp32"}


def bing_bert(folder, length, most, mark="training"):
    """For each file that DeepSpeed would open: its rows as (ids, segments, labels, is random)."""
    files = []
    for path in sorted(path for path in folder.iterdir() if path.is_file() and mark in path.name):
        with h5py.File(path) as file:
            assert {name: str(data.dtype) for name, data in file.items()} == TYPES
            assert {data.compression for data in file.values()} == {"gzip"}
            shapes = [file[name].shape[1:] for name in TYPES]
            assert shapes == [(length,)] * 3 + [(most,)] * 2 + [()]
            columns = [np.asarray(file[name], np.int64) for name in TYPES]
        rows = []
        for ids, real, segments, positions, originals, label in zip(*columns, strict=True):
            size, count = real.sum(), [*positions, 0].index(0)
            assert real[:size].all()
            assert not np.any([*ids[size:], *segments[size:], *positions[count:]])
            assert (np.diff(positions[:count]) > 0).all()
            labels = np.full(size, -1)
            labels[positions[:count]] = originals[:count]
            rows.append((ids[:size], segments[:size], labels, label))
        files.append(rows)
    return files


def lddl(folder, vocabulary, bin_size):
    """The same, for each file of each bin."""
    sizes, bins = json.loads((folder / ".num_samples.json").read_text()), {}
    for path in sorted(path for path in folder.iterdir() if ".parquet" in path.suffix):
        table, number = parquet.read_table(path), int(path.suffix.split("_")[1])
        assert len(table) == sizes[path.name]
        assert str(table.schema.field("num_tokens").type) == "uint16"
        rows = []
        for row in table.to_pylist():
            first, second = row["A"].split(), row["B"].split()
            ids = np.array([vocabulary[t] for t in ["[CLS]", *first, "[SEP]", *second, "[SEP]"]])
            assert len(ids) == row["num_tokens"]
            assert row["bin_id"] == number == (len(ids) - 1) // bin_size
            labels = np.full(len(ids), -1)
            positions = np.load(io.BytesIO(row["masked_lm_positions"]))
            labels[positions] = [vocabulary[token] for token in row["masked_lm_labels"].split()]
            rows.append((ids, np.arange(len(ids)) > len(first) + 1, labels, row["is_random_next"]))
        bins.setdefault(number, []).append(rows)
    return bins


def check_instances(rows, document_of, length, most):
    """Returns how often each token came in a first segment or a true second one."""
    uses, shown = np.zeros(len(document_of), int), []
    for ids, segments, labels, is_random in rows:
        hidden = labels >= 0
        text = np.where(hidden, labels, ids)
        assert len(text) <= length
        assert hidden.sum() == min(most, max(1, round(0.15 * len(text))))
        assert (text[0], text[segments == 0][-1], text[-1]) == (CLS, SEP, SEP)
        first, second = text[segments == 0][1:-1], text[segments == 1][:-1]
        for part in (first, second):
            assert (np.diff(part) == 1).all()
            assert document_of[part[0]] == document_of[part[-1]] >= 0
        assert (document_of[first[0]] != document_of[second[0]]) == is_random
        assert is_random or 0 < second[0] - first[-1] < 10
        uses[first if is_random else [*first, *second]] += 1
        shown += zip(ids[hidden] == MASK, ids[hidden] == labels[hidden], strict=True)
    assert np.mean(shown, 0) == pytest.approx([0.8, 0.1], abs=0.02)
    assert 0.47 < np.mean([row[3] for row in rows]) < 0.68
    return uses[document_of >= 0]


@pytest.fixture(scope="module")
def written(numbered, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed") / "data"
    return folder, snugfit.shards(numbered[0].folder, folder, shards=4)


@pytest.mark.parametrize(("length", "most"), [(128, 20), (512, 80)])
def test_deepspeed_reads_berts_instances_from_equal_files(length, most, written, numbered):
    folder, result = written
    files = bing_bert(folder / str(length), length, most)
    assert len(files) == len(list((folder / str(length)).iterdir())) == 4
    assert {len(rows) for rows in files} == {result["sets"][str(length)]["rows"] / 4}
    uses = check_instances([row for rows in files for row in rows], numbered[2], length, most)
    assert np.median(uses) == 5  # the dupe factor
    assert uses.min() > 0
    assert len({numbered[2][row[0][1:4].max()] for row in files[0][:20]}) > 10  # shuffled
    assert f"--max_seq_length {length} --max_predictions_per_seq {most}" in result["usage"]
    assert f'"{length}": {{"pretrain_dataset": "data/{length}"}}' in result["usage"]


def test_each_lddl_bin_has_one_file_with_one_more_row(numbered, tmp_path):
    corpus, tokenizer, document_of, _ = numbered
    snugfit.shards(corpus.folder, tmp_path, format="lddl", shards=2, bin_size=32, max_length=128)
    bins = lddl(tmp_path / "128", tokenizer.get_vocab(), 32)
    assert sorted(bins) == [0, 1, 2, 3]
    assert all(len(first) == len(second) + 1 for first, second in bins.values())
    check_instances([r for files in bins.values() for f in files for r in f], document_of, 128, 20)


def test_what_lddls_loader_would_refuse_is_pointed_out(tmp_path, said):
    texts.write_lines(tmp_path / "text", 12)
    snugfit.prepare(tmp_path / "text", tmp_path / "store", vocab_size=300, tokenizer_type="bpe")
    options = {"format": "lddl", "max_length": 128, "dupe_factor": 1, "shards": 1}
    snugfit.shards(tmp_path / "store", tmp_path / "data", **options)
    assert "LDDL's loader takes only BERT's tokenizer" in said()
    assert "refuses a bin of one file" in said()


def test_lddl_test_rows_lie_beside_the_training_rows(numbered, tmp_path):
    corpus, tokenizer, document_of, _ = numbered
    options = {"format": "lddl", "max_length": 128, "eval_share": 0.2}
    made = snugfit.shards(corpus.folder, tmp_path / "data", **options)["sets"]["128"]
    sides = [lddl(tmp_path / "data" / x, tokenizer.get_vocab(), 64) for x in ("128", "128-test")]
    assert all(sorted(bins) == list(range(len(bins))) for bins in sides)
    assert all(len(one) == len(other) + 1 for bins in sides for one, other in bins.values())
    rows = [[row for files in bins.values() for file in files for row in file] for bins in sides]
    assert list(map(len, rows)) == [made["rows"], made["test_rows"]]
    seen = [{document_of[x] for row in side for x in row[2] if x >= 0} for side in rows]
    assert not seen[0] & seen[1]
    run = snugfit.pretrain(tmp_path / "data", tmp_path / "run", **NEW, max_steps=1, eval_share=0.01)
    assert run["rows"] == made["rows"]


@pytest.mark.parametrize("kind", ["hdf5", "lddl"])
def test_a_lost_or_cut_file_is_made_again(kind, store, tmp_path):
    options = {"format": kind, "max_length": 16, "shards": 2}
    snugfit.shards(store, tmp_path, **options)
    files = {path: path.read_bytes() for path in sorted(tmp_path.glob("16/[!.]*"))}
    for damage in (Path.unlink, lambda path: path.write_bytes(files[path][:100])):
        damage(next(iter(files)))
        snugfit.shards(store, tmp_path, **options)
        assert {path: path.read_bytes() for path in files} == files


def test_test_files_hold_other_documents(numbered, tmp_path):
    snugfit.shards(numbered[0].folder, tmp_path, max_length=128, eval_share=0.2)
    seen = [
        {
            numbered[2][x]
            for f in bing_bert(tmp_path / "128", 128, 20, mark)
            for r in f
            for x in r[2]
        }
        for mark in ("training", "test")
    ]
    assert seen[0] & seen[1] == {numbered[2][-1]}  # which is where a label of -1 points
    assert 5 < len(seen[1]) < 22


@given(st.integers(1, 40), st.integers(1, 40), st.integers(2, 40))
def test_pairs_are_trimmed_as_google_trims_them(a, b, budget):
    fitted = _fitted(a, b, budget)
    while a + b > budget:
        a, b = (a - 1, b) if a > b else (a, b - 1)
    assert fitted == (a, b)


def test_a_stopped_job_ends_with_the_same_files_on_any_number_of_workers(
    written, numbered, tmp_path, monkeypatch
):
    write = shard_writer.write_hdf5

    def write_two(path, *arguments):
        write(path, *arguments)
        if "_2" in path.name:
            raise SystemExit

    monkeypatch.setattr(shard_writer, "write_hdf5", write_two)
    with pytest.raises(SystemExit):
        snugfit.shards(numbered[0].folder, tmp_path, shards=4)
    assert not (tmp_path / "128").exists()
    result = snugfit.shards(numbered[0].folder, tmp_path, shards=4, workers=2)
    assert result["sets"] == written[1]["sets"]
    for path in written[0].glob("*/*.hdf5"):
        assert path.read_bytes() == (tmp_path / path.relative_to(written[0])).read_bytes()


def test_nothing_is_replaced_unasked(store, cli, tmp_path):
    command = "shards", store, "--out", tmp_path, "--max-length", 16
    assert "--use_nvidia_dataset" in cli(*command).stdout
    assert "made with another --seed" in cli(*command, "--seed", 1).stderr
    assert cli(*command, "--seed", 1, "--overwrite").exit_code == 0
    texts.write_lines(tmp_path / "128/mine", 1)
    with pytest.raises(UserError, match="128 exists, and snugfit did not write it"):
        snugfit.shards(store, tmp_path, overwrite=True)
    with pytest.raises(UserError, match="is not a token store"):
        snugfit.shards(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("kind", ["hdf5", "lddl"])
def test_pretrain_takes_each_phase_from_the_folder_of_its_length(kind, store, tmp_path, said):
    sets = snugfit.shards(store, tmp_path / "data", format=kind, max_length=[16, 48])["sets"]
    options = NEW | {"phase": ["16:2", "48:2"], "eval_share": 0.01}
    result = snugfit.pretrain(tmp_path / "data", tmp_path / "run", **options)
    assert (result["task"], result["steps"]) == ("mlm+nsp", 4)
    assert result["rows"] == round(0.99 * sets["16"]["rows"])
    assert result["eval_rows"] == round(0.01 * sets["48"]["rows"])
    assert "will flatter the model" in said()
    with pytest.raises(UserError, match="rows of 16 and 48 tokens, which cannot be cut to 12"):
        snugfit.pretrain(tmp_path / "data", tmp_path / "other", **NEW, max_length=12)


def test_imported_rows_are_the_files_rows(written, numbered):
    imported = next(import_instances(find_sources(written[0] / "512"), numbered[1]).chunks())
    rows = [row for file in bing_bert(written[0] / "512", 512, 80) for row in file]
    ids, segments, labels, is_random = (np.hstack(column) for column in zip(*rows, strict=True))
    places = imported["positions"].values + np.repeat(
        imported["tokens"].offsets[:-1], imported["positions"].lengths
    )
    found = [imported[name].values for name in ("tokens", "segments", "targets", "pair")]
    np.testing.assert_equal(found, [ids, segments, labels[labels >= 0], is_random])
    np.testing.assert_equal(places, np.flatnonzero(labels >= 0))


def test_lddl_files_without_masks_are_masked_as_they_are_read(wordpiece, tmp_path):
    row = {"A": "kalo mi ##mi", "B": "kaka .", "is_random_next": False, "num_tokens": 8}
    parquet.write_table(pa.Table.from_pylist([row] * 6), tmp_path / "shard-0.parquet")
    options = NEW | {"tokenizer": wordpiece, "epochs": 1, "eval_share": 0}
    result = snugfit.pretrain(tmp_path / "shard-0.parquet", tmp_path / "run", **options)
    assert (result["steps"], result["train_tokens"]) == (3, 48)


def test_shards_of_another_tokenizer_or_schema_are_refused(written, wordpiece, tmp_path):
    with pytest.raises(UserError, match="made with another tokenizer"):
        snugfit.pretrain(written[0], tmp_path / "run", **NEW, tokenizer=wordpiece)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["input_ids"] = np.ones((2, 8))
    with pytest.raises(UserError, match=r'a.hdf5 is not a BERT shard .* no "input_mask"'):
        snugfit.pretrain(tmp_path / "a.hdf5", tmp_path / "run", **NEW, tokenizer=wordpiece)
