"""Data sets by name: glue:TASK, squad, squad_v2 and hf://datasets/OWNER/NAME."""

import os
import re
import time
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from snugfit.core import retries
from snugfit.core.errors import UserError, did_you_mean, first_line, listed, quoted
from snugfit.core.files import fingerprint
from snugfit.data.files.downloads import Remote, download, downloaded, unpack
from snugfit.data.files.file_table import valid_records
from snugfit.data.readers.tables import open_tables
from snugfit.data.schema import glue
from snugfit.data.schema.columns import plain_name

_GLUE = "https://dl.fbaipublicfiles.com/glue/data/"
_MRPC = "https://dl.fbaipublicfiles.com/senteval/senteval_data/"
_SQUAD = "https://rajpurkar.github.io/SQuAD-explorer/dataset/"
_ARCHIVES = {"qqp": "QQP-clean", "qnli": "QNLIv2"}  # the others are named after their folders
_VERSIONS = {"squad": "v1.1", "squad_v2": "v2.0"}
_GLUE_FILE = re.compile(r"(train|dev|test)(_(mis)?matched)?\.tsv")
_REVISION = r"refs/convert/[\w.-]+|refs/pr/\d+|[^/]+"  # the Hub's own have slashes
_HUB = re.compile(rf"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@({_REVISION}))?/?(.*)")
_HUB_FILE = re.compile(r".*\.(parquet|csv|tsv|jsonl|json|conllu?)(\.(gz|bz2|xz|zst))?")
_SPLIT_FOLDERS = {"train", "dev", "validation", "test"}


def fetch(name: str) -> str:
    """Return a named data set's folder, downloading it if need be, or any other path as is."""
    if name.startswith("hf://"):
        place = f"{re.sub(r'[^A-Za-z0-9]+', '-', name[5:])[:60]}-{fingerprint(name)[:8]}"
        return str(downloaded(place, partial(_from_hub, name)))
    if Path(name).exists():
        return name
    if name in _VERSIONS:
        return str(downloaded(name, partial(_squad, _VERSIONS[name])))
    if name.lower().startswith("glue:"):
        task = plain_name(name[5:])
        if task not in (*glue.TASKS, "ax"):
            raise UserError(
                f"GLUE has no task {quoted(name[5:])}.{did_you_mean(task, glue.TASKS)} "
                f"Choose one of {', '.join(glue.TASKS)}."
            )
        return str(downloaded(f"glue-{task}", partial(_glue, task)))
    return name


def _get(home: str, file: str, path: Path) -> Path:
    mirror = os.environ.get("SNUGFIT_DATA_MIRROR")
    download(Remote(f"{mirror.rstrip('/')}/{file}" if mirror else home + file), path)
    return path


def _checked(path: Path, column: str) -> Path:
    """Check that a download parses and has `column`, since only files in archives have a CRC."""
    try:
        (table,) = open_tables(path)
        whole = column in table.columns and sum(1 for _ in valid_records(table)) > 0
    except UserError:
        whole = False
    if not whole:
        raise UserError(
            f"The download {path.name} is not the data that was expected.\nNothing of it was kept. "
            "Run the command again; a proxy or a login page may be in the way."
        )
    return path


def _squad(version: str, folder: Path) -> None:
    for file in (f"train-{version}.json", f"dev-{version}.json"):
        _checked(_get(_SQUAD, file, folder / file), "question")


def _glue(task: str, folder: Path) -> None:
    if task == "mrpc":
        _mrpc(folder)
    elif task == "ax":
        _checked(_get(_GLUE, "AX.tsv", folder / "diagnostic.tsv"), "sentence1")
    else:
        file = f"{_ARCHIVES.get(task, glue.TASKS[task].folder)}.zip"
        archive = _get(_GLUE, file, folder / file)
        unpack(archive, lambda path: len(path.parts) <= 2 and bool(_GLUE_FILE.fullmatch(path.name)))
        if not (folder / "train.tsv").exists():
            raise UserError(f"The download {file} holds no train.tsv. Check where it comes from.")


def _mrpc(folder: Path) -> None:
    """Download MRPC and split it. GLUE may not distribute it, and only lists the dev set's ids."""

    def lines(home: str, file: str, column: str) -> list[list[str]]:
        path = _checked(_get(home, file, folder / file), column)
        text = path.read_text(encoding="utf-8-sig")
        path.unlink()
        return [line.split("\t") for line in text.split("\n") if line]

    header, *train = lines(_MRPC, "msr_paraphrase_train.txt", "Quality")
    _, *test = lines(_MRPC, "msr_paraphrase_test.txt", "Quality")
    dev = set(map(tuple, lines(_GLUE, "mrpc_dev_ids.tsv", "2")))
    files = {
        "train": [header, *(row for row in train if tuple(row[1:3]) not in dev)],
        "dev": [header, *(row for row in train if tuple(row[1:3]) in dev)],
        "test": [["index", *header[1:]], *([str(n), *row[1:]] for n, row in enumerate(test))],
    }
    for name, rows in files.items():
        (folder / f"{name}.tsv").write_bytes("".join("\t".join(r) + "\n" for r in rows).encode())


def _from_hub(name: str, folder: Path) -> None:
    from huggingface_hub import HfApi, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if not (match := _HUB.fullmatch(name)):
        raise UserError(f"Write {name} as hf://datasets/OWNER/NAME, and maybe a path within it.")
    repo, revision, within = match.groups()
    revision = revision and unquote(revision)
    api = HfApi(os.environ.get("HF_ENDPOINT"))
    try:
        info = _listing(api, repo, revision)
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise UserError(
            f"The data set {repo} is not cached and cannot be listed: {first_line(error)}.\nCheck "
            "the name and the network. For a private or gated one, run `hf auth login` first."
        ) from error
    for local, file in _hub_files(name, info.siblings or [], within.rstrip("/")).items():
        url = hf_hub_url(
            repo, file.rfilename, repo_type="dataset", revision=info.sha, endpoint=api.endpoint
        )
        digest = file.lfs.sha256 if file.lfs else None
        download(Remote(url, file.size, digest, build_hf_headers()), folder / local)


def _listing(api: Any, repo: str, revision: str | None) -> Any:
    from huggingface_hub.errors import HfHubHTTPError

    ask = partial(api.dataset_info, repo, revision=revision, files_metadata=True, timeout=30)
    for pause in retries.PAUSES:
        try:
            return ask()
        except HfHubHTTPError as error:
            if not retries.is_transient(error.response.status_code):
                raise
            time.sleep(retries.pause_for(error.response.headers, pause))
    return ask()


def _hub_files(name: str, files: list[Any], within: str) -> dict[str, Any]:
    """Select the files of one subset, each under a local name that keeps its split."""
    subsets: dict[str, dict[str, Any]] = {}
    for file in files:
        path = PurePosixPath(file.rfilename)
        inside = not within or fnmatch(str(path), within) or fnmatch(str(path), f"{within}/*")
        if inside and _HUB_FILE.fullmatch(path.name) and not path.name.startswith("dataset_info"):
            splits = [part for part in path.parent.parts if part in _SPLIT_FOLDERS]
            subset = "/".join(part for part in path.parent.parts if part not in splits)
            local = re.sub(r"[^\w.-]", "_", "-".join([*splits, path.name]))
            subsets.setdefault(subset, {})[local] = file
    if not subsets:
        raise UserError(f"{name} has no Parquet, CSV, JSON or CoNLL files. Check the path.")
    if len(subsets) > 1:
        raise UserError(
            f"{name} has several subsets: {listed(sorted(subsets))}. Name one, as in "
            f"{name.rstrip('/')}/{max(subsets)}"
        )
    return next(iter(subsets.values()))
