"""The documented commands run, on tiny models and made-up files of the documented names."""

import bz2
import gzip
import json
import re
import shlex
import shutil
import string
import subprocess
from functools import partial
from itertools import pairwise
from pathlib import Path

import glue_files
import made_up
import pandas
import pytest
import search_data
import texts
import tiny
import transformers
import typer

import snugfit
from snugfit.cli.main import app
from snugfit.models import hub
from snugfit.tasks.pretraining.vocabulary import SENTINELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
DOWNLOADS = {"glue:stsb": "glue_data/STS-B", "squad": "dev-v2.0.json", "64,128": "8,16"}
BRIEF = ["--max-steps=1", "--batch-size=2", "--precision=fp32"]
SMALLER = {  # the flags that follow a command with this word in it
    **dict.fromkeys(["train", "pretrain", "fewshot"], BRIEF),
    "runs/pet": ["--repetitions=1", "--student-steps=1"],
    "glue": [*BRIEF, "--tasks=cola", "--seeds=1"],
    "--arch": ["--size=tiny"],
    "shards": ["--dupe-factor=1"],
    "prepare": ["--workers=1"],
}
LARGE = ["--size=tiny", "--phase=128:1,batch-size=2", "--precision=fp32"]  # for that recipe


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    """What follows `snugfit` on each line, whether it needs workers, and the JSON shown below."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line, below in pairwise([*lines, ""]):
        words = shlex.split(line, comments=True)
        if "snugfit" in words[:-1]:
            spread = words[0] != "snugfit" or bool({"--workers", "--ray-address"} & set(words))
            shown = json.loads(below[2:]) if below.startswith("# {") and "..." not in below else {}
            yield words[words.index("snugfit") + 1 :], spread, shown


def write_files():
    for name in ("train.csv", "test.csv", "new.csv", "tickets.csv"):
        tiny.write_csv(Path(name), tiny.rows(30))
    shutil.copytree(ROOT / "examples", "examples")
    for script in blocks(ROOT / "docs/tutorial.md", "sh"):
        if "examples/" in script:  # the tutorial makes its own files
            subprocess.run(["sh", "-ec", script], check=True)
    pandas.DataFrame(tiny.rows(30)).to_excel("tickets.xlsx", index=False)
    tiny.write_csv(Path("summaries.csv"), made_up.rows("seq2seq", 20))
    for name in ("pairs.csv", "test-pairs.csv", "queries.csv", "passages.csv"):
        tiny.write_csv(Path(name), search_data.rows("pairs", 20))
    tiny.write_csv(Path("judged.csv"), search_data.rows("judged", 20))
    ratings = [row | {"label": n / 2} for n, row in enumerate(tiny.rows(20))]
    tiny.write_csv(Path("ratings.csv"), ratings)
    emotions, questions = made_up.rows("multilabel", 20), made_up.rows("qa", 20)
    Path("emotions.jsonl").write_text("\n".join(map(json.dumps, emotions)))
    tagged = (zip(*row.values(), strict=True) for row in made_up.rows("tag", 20))
    Path("train.conll").write_text("\n\n".join("\n".join(map(" ".join, row)) for row in tagged))
    paragraphs = []
    flat = [row | {"answers": row["answers"]["text"][0]} for row in questions]
    tiny.write_csv(Path("questions.csv"), flat)
    for n, row in enumerate(questions):
        answer = {key: values[0] for key, values in row["answers"].items()}
        asked = {"id": str(n), "question": row["question"], "answers": [answer]}
        paragraphs.append({"context": row["context"], "qas": [asked]})
    Path("dev-v2.0.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    glue_files.write_all(Path("glue_data"))

    for name in ("notes/a.txt", "books/a.txt", "crawl/a.txt", "pool.txt"):
        lines = texts.write_lines(Path(name), 40)
    Path("parts").mkdir()
    Path("parts/a.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    page = "<page>\n<title>A</title>\n<ns>0</ns>\n<revision><text>{}</text></revision>\n</page>\n"
    dump = bz2.compress(f"<mediawiki>\n{''.join(map(page.format, lines))}</mediawiki>".encode())
    for name in ("enwiki.xml.bz2", "enwiki-latest-pages-articles.xml.bz2"):
        Path(name).write_bytes(dump)


def stand_ins():
    """One for T5 and one for every other model of the hub. They can spell any English word."""
    pieces = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    words = dict.fromkeys([*tiny.WORDS, *pieces, *string.punctuation, *texts.WORDS[:200]])
    words |= dict.fromkeys(["great", "bad", "world", "sports", "business", "tech", "science"])
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    config = tiny.config("bert", max_position_embeddings=512)
    config.vocab_size = len(tokenizer)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("hub/bert")
    tokenizer.save_pretrained("hub/bert")
    tokenizer.add_tokens(list(reversed(SENTINELS)), special_tokens=True)
    tokenizer.eos_token, tokenizer.model_input_names = "[SEP]", ["input_ids", "attention_mask"]
    made_up.writer(vocab_size=len(tokenizer)).save_pretrained("hub/t5")
    tokenizer.save_pretrained("hub/t5")
    return lambda repo, *_: Path("hub", "t5" if "t5" in repo else "bert").resolve()


@pytest.fixture(scope="module")
def _workplace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("docs"))
        write_files()
        patch.setattr(hub, "_in_cache", stand_ins())
        patch.setattr(hub, "_download", lambda *_: None)  # which would look for their pooling
        yield


@pytest.mark.usefixtures("_workplace")
@pytest.mark.slow
def test_every_documented_command_runs(cli, monkeypatch):
    """In one test, since later pages use the runs of the README."""
    made_by = {}  # the command that last wrote each --out
    for page in PAGES:
        classes = "1234" if page.stem == "fewshot" else ("positive", "negative")
        shots = enumerate(tiny.rows(8))
        tiny.write_csv(
            Path("few.csv"), [r | {"label": classes[n % len(classes)]} for n, r in shots]
        )
        for words, spread, shown in commands(page):
            if spread or words[0] == "serve":  # which have tests of their own
                COMMANDS[words[0]].make_context(words[0], words[1:])
                continue
            if "--out" in words:
                out = words[words.index("--out") + 1]
                if words[0] == "train" and made_by.get(out) == words:
                    continue
                made_by[out] = words
            flags = [flag for word in words for flag in SMALLER.get(word, ())]
            flags = LARGE if "bert-large" in words else flags
            flags = flags + ["--overwrite"] * ("--out" in words)
            result = cli(*(DOWNLOADS.get(word, word) for word in words), *flags)
            assert result.exit_code == 0, f"{page.name}: {shlex.join(words)}\n{result.output}"
            if shown:
                assert list(json.loads(result.stdout.splitlines()[0])) == list(shown), words
        with monkeypatch.context() as patch:
            for name in ("train", "fewshot"):
                brief = partial(getattr(snugfit, name), max_steps=1, overwrite=True)
                patch.setattr(snugfit, name, brief)
            for code in blocks(page, "python"):
                if "workers=" not in code:
                    exec(code, {"snugfit": snugfit})


@pytest.mark.parametrize("task", made_up.TASKS)
def test_the_rows_shown_for_a_task_are_read_as_that_task(task, base, save, tmp_path):
    page = (ROOT / "docs/tasks.md").read_text("utf-8")
    samples = re.findall(r"^```(csv|jsonl|conll)\n(.*?)^```", page, re.M | re.S)
    suffix, rows = dict(zip(made_up.TASKS, samples, strict=True))[task]
    model = made_up.save_writer(tmp_path / "t5") if task == "seq2seq" else base
    assert snugfit.check(save(rows, f"rows.{suffix}"), model=model)["task"] == task


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]+`", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_known_fault_names_tests_that_exist():
    folder = Path(__file__).parent
    table = (folder / "README.md").read_text("utf-8").partition("|")[2]
    named = re.findall(r"`(\w+): (\w+)`", table)
    assert len(named) > 50
    for file, test in named:
        assert f"def test_{test}(" in (folder / f"test_{file}.py").read_text("utf-8")
