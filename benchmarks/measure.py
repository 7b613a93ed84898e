"""Runs either side as a whole process, the way a user would, and measures it from outside."""

import atexit
import compileall
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
RELEASE = "021871a"  # the commit that the benchmarks call "released"


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_megabytes: float  # resident, so mapped files and libraries count
    result: dict[str, Any]  # the last line of stdout
    # The peak of anonymous memory, summed over the process and its children. Linux only.
    private_megabytes: float = 0.0
    processor_seconds: float = 0.0  # which other work on the machine hardly changes
    marked_seconds: float = 0.0  # until the `mark` showed on stderr


def snugfit(*arguments: object, cache: Path | None = None, mark: str = "") -> Measured:
    return _run("-m", "snugfit", *arguments, "--json", cache=cache, mark=mark)


def released(*arguments: object, mark: str = "") -> Measured:
    """Run a command with the source of commit `RELEASE`, in this environment."""
    return _run("-m", "snugfit", *arguments, "--json", mark=mark, source=_released_source())


def script(name: str, *arguments: object) -> Measured:
    return _run(Path(__file__).with_name(name), *arguments)


def trainer(*arguments: object) -> Measured:
    return script("trainer.py", *arguments)


def download_model(name: str = "fast") -> None:
    """So that neither side is timed waiting for the network."""
    from snugfit.models.hub import locate

    locate(name)


@lru_cache
def _released_source() -> Path:
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)  # as pip would
    return folder / "src"


def _run(
    *arguments: object, cache: Path | None = None, mark: str = "", source: Path | None = None
) -> Measured:
    """Each process starts with an empty cache of tokenized data, unless it is given one."""
    with tempfile.TemporaryDirectory() as folder:
        own = str(cache or folder)
        caches = {"SNUGFIT_CACHE": own, "HF_DATASETS_CACHE": folder, "HF_HUB_OFFLINE": "1"}
        caches["TORCHINDUCTOR_CACHE_DIR"] = folder
        if source:
            caches["PYTHONPATH"] = str(source)
        out, log = Path(folder, "out"), Path(folder, "log")
        with out.open("wb") as stdout, log.open("wb") as stderr:
            started = time.perf_counter()
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(
                command, stdout=stdout, stderr=stderr, env=os.environ | caches
            )
            private = marked = 0.0
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                private = max(private, _private_megabytes(process.pid))
                if mark and not marked and mark.encode() in log.read_bytes():
                    marked = time.perf_counter() - started
                time.sleep(min(0.1, (time.perf_counter() - started) / 100))
            _, status, usage = ended
            seconds = time.perf_counter() - started
        if status:
            raise RuntimeError(f"{command} failed:\n{log.read_text(encoding='utf-8')}")
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        result = json.loads(out.read_bytes().splitlines()[-1])
        processor = usage.ru_utime + usage.ru_stime
        return Measured(seconds, megabytes, result, private, processor, marked)


def _private_megabytes(pid: int) -> float:
    try:
        own = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # it has just ended
        return 0.0
    children = map(int, " ".join(lists).split())
    return (int(own[1]) / 1024 if own else 0.0) + sum(map(_private_megabytes, children))
