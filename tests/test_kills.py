"""Each long job, killed at random moments. `pytest tests/test_kills.py --kills 25` tries more."""

import json
import random
import shutil

import crews
import dying
import pytest
import texts
import tiny

pytestmark = pytest.mark.slow

_LOOP = {"device": "cpu", "precision": "fp32", "checkpoint_every": 2, "max_steps": 9}
_PET = {"pattern": "{mask} of {text}", "repetitions": 2, "student_steps": 6, "max_steps": 5}


@pytest.fixture
def commands(base, masked_lm, data, store, wordpiece, tmp_path):
    for part in range(6):
        texts.write_lines(tmp_path / "parts" / f"{part}.txt", 300, seed=part)
    words = [f"--verbalizer={label}={words[0]}" for label, words in tiny.TOPICS.items()]
    new = {"arch": "bert", "size": "tiny", "max_length": 24, "batch_size": 4}
    few = _LOOP | _PET | {"model": masked_lm, "unlabeled": data, "batch_size": 8}
    return {
        "prepare": [tmp_path / "parts", "--tokenizer", wordpiece, "--workers=1"],
        "pretrain": [store, *crews.flags(_LOOP | new)],
        "train": [data, *crews.flags(_LOOP | {"model": base, "eval_every": 3})],
        "fewshot": [data, *words, *crews.flags(few)],
    }


def outcome(folder):
    if (folder / "corpus.json").exists():
        return texts.stored(folder), json.loads((folder / "corpus.json").read_text())["fingerprint"]
    result = json.loads((folder / "snugfit.json").read_text())["result"]
    del result["train_seconds"], result["resumed_from_step"]
    return result, *(
        (folder / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")
    )


@pytest.mark.parametrize("job", ["prepare", "pretrain", "train", "fewshot"])
def test_a_job_killed_anywhere_ends_as_an_unbroken_one(job, commands, tmp_path, pytestconfig):
    def run(moment, name):
        arguments = job, *commands[job], "--out", tmp_path / name / "out"
        return dying.run_for(moment, tmp_path / name / "cache", *arguments)

    code, said, moments = run(None, "unbroken")
    assert code == 0, said
    expected = outcome(tmp_path / "unbroken" / "out")
    for moment in random.Random(job).sample(range(1, moments), pytestconfig.getoption("kills")):
        assert run(moment, "killed")[0] == 9
        code, said, _ = run(None, "killed")
        assert code == 0, f"killed at {moment}: {said}"
        assert outcome(tmp_path / "killed" / "out") == expected, f"killed at {moment}"
        shutil.rmtree(tmp_path / "killed")
