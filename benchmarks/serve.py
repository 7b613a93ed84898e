"""`snugfit serve` under load, one Banking77 test text in each request. It needs `wrk` on the path.

    speed     Requests a second from 1 and 32 clients, beside FastAPI around the stock pipeline.
    memory    Private memory over 100,000 requests, with a queue that never empties.
    overload  What becomes of requests that arrive ten times as fast as they can be answered.

Run it on an otherwise idle machine: the load comes from the same cores. It prints Markdown tables.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple
from urllib.request import urlopen

import aiohttp
import psutil
from corpora import CORPORA, write_corpus
from measure import DATA, download_model, snugfit

HERE = Path(__file__).parent
_ANSWERED = re.compile(r'snugfit_requests_total{route="/predict",status="200"} (\S+)')


class Server(NamedTuple):
    url: str
    pid: int


@contextmanager
def started(*arguments: object) -> Iterator[Server]:
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE
    ) as process:
        try:
            yield Server(json.loads(process.stdout.readline())["url"], process.pid)
        finally:
            process.terminate()


def served(model: Path, *flags: str) -> AbstractContextManager[Server]:
    return started("-m", "snugfit", "serve", model, "--port=0", "--device=cpu", "--json", *flags)


def wrk_command(url: str, clients: int, seconds: int, bodies: Path) -> list[str | Path]:
    load = ["-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=60s", "-s", HERE / "serve.lua"]
    return ["wrk", *load, url, "--", bodies]


def wrk(url: str, clients: int, seconds: int, bodies: Path) -> dict[str, float]:
    output = subprocess.check_output(wrk_command(url, clients, seconds, bodies))
    result = json.loads(output.splitlines()[-1])
    if result["failed"]:
        raise RuntimeError(f"{result['failed']} requests to {url} failed")
    time.sleep(0.6)  # for the requests that were under way
    return result | {"rate": result["requests"] / result["seconds"]}


def speed(args: argparse.Namespace, bodies: Path) -> None:
    if args.int8 is None:
        args.int8 = bodies.with_name("int8")
        snugfit("export", args.model, "--out", args.int8, "--int8")
    with ExitStack() as stack:
        sides = {}  # a process for each, since idle threads of one would slow OpenMP in the other
        for name, path in ("The pipeline, `def`", "threads"), ("The same, `async def`", "loop"):
            peer = stack.enter_context(started(HERE / "serve_peer.py", args.model))
            sides[name] = f"{peer.url}/{path}"
        for name, model in ("`serve`", args.model), ("`serve`, int8 export", args.int8):
            sides[name] = f"{stack.enter_context(served(model)).url}/predict"
        for url in sides.values():
            wrk(url, 8, 1, bodies)  # to warm up
        rates = defaultdict(list)
        for clients in args.clients * args.rounds:  # a shared machine drifts, so they take turns
            for name, url in sides.items():
                rates[clients, name].append(wrk(url, clients, args.seconds, bodies)["rate"])
    print(
        f"| Clients | Side | Requests a second | Range | Lead over the faster peer |\n{'|---' * 5}|"
    )
    for (clients, name), own in rates.items():
        best = max(fmean(rates[clients, other]) for other in list(sides)[:2])
        spread = f"{min(own):.0f} to {max(own):.0f}"
        print(f"| {clients} | {name} | {fmean(own):.0f} | {spread} | {fmean(own) / best:.2f} |")


def memory(args: argparse.Namespace, bodies: Path) -> None:
    """The load has no pause, and is more than a batch: an idle server could tidy up."""
    print("| Requests | Private memory, MB |\n|---|---|")
    with served(args.model, "--max-batch-tokens=1024") as server:
        command, total = wrk_command(f"{server.url}/predict", 256, 86_400, bodies), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
            try:
                while total < 100_000:
                    time.sleep(args.seconds)
                    with urlopen(f"{server.url}/metrics") as reply:
                        total = int(float(_ANSWERED.findall(reply.read().decode())[0]))
                    private = psutil.Process(server.pid).memory_full_info().uss
                    print(f"| {total:,} | {private / 2**20:.1f} |")
            finally:
                load.terminate()


def overload(args: argparse.Namespace, bodies: Path) -> None:
    with served(args.model) as server:
        rate = wrk(url := f"{server.url}/predict", 32, args.seconds, bodies)["rate"]
        count = round(10 * rate * args.seconds)
        ends, took = asyncio.run(_at_rate(url, bodies.read_bytes().splitlines(), 10 * rate, count))
    print(f"It answers {rate:.0f} a second. Sent {count:,}, at {count / took:,.0f} a second.\n")
    print("| End | Requests | Median seconds | Longest |\n|---|---|---|---|")
    for end, times in ends.items():
        print(f"| {end} | {len(times):,} | {median(times):.3f} | {max(times):.2f} |")


async def _at_rate(url: str, bodies: list[bytes], rate: float, count: int) -> tuple[dict, float]:
    """Send by the clock, whether or not earlier requests have ended, which wrk cannot."""
    ends = defaultdict(list)

    async def post(body: bytes) -> None:
        sent = time.perf_counter()
        try:
            async with session.post(url, data=body) as response:
                end, _ = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            end = type(error).__name__
        ends[end].append(time.perf_counter() - sent)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
        first = time.perf_counter()
        for n in range(count):
            if (early := first + n / rate - time.perf_counter()) > 0 or n % 16 == 0:
                await asyncio.sleep(early)
            tasks.create_task(post(bodies[n % len(bodies)]))
        took = time.perf_counter() - first
    return ends, took


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, overload)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", type=Path, help="a classifier; else one is trained")
    parser.add_argument("--int8", type=Path, help="its int8 export; else one is made")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.model is None:
            download_model()
            args.model, file = folder / "model", write_corpus("banking77", args.data, folder)[0]
            snugfit("train", file, "--out", args.model, "--model=fast", "--epochs=0")
        lines = [json.dumps({"inputs": row[0]}) for row in CORPORA["banking77"](args.data)[1]]
        random.Random(0).shuffle(lines)
        (folder / "bodies").write_text("\n".join(lines), encoding="utf-8")
        parts[args.part](args, folder / "bodies")


if __name__ == "__main__":
    main()
