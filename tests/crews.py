"""Starting torchrun, Ray and an S3 server on loopback, and finding what they leave behind.

As a script, `python crews.py torchrun|ray ARGUMENTS...` is that command kept to loopback.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

HERE = "127.0.0.1"
WEED = shutil.which("weed")
_MARK = "SNUGFIT_TEST_MARK"


def free_ports(count):
    listening = [socket.create_server((HERE, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in listening]
    for each in listening:
        each.close()
    return ports


def flags(options):
    named = {name.replace("_", "-"): value for name, value in options.items()}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in named.items()]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


class Started:
    """A command. All its descendants inherit a mark, by which they are found even as orphans."""

    def __init__(self, command, log, env=None, **settings):
        self._mark, self._log = uuid.uuid4().hex, Path(log)
        env = os.environ | {_MARK: self._mark, "SPT_NOENV": "1"} | (env or {})
        with self._log.open("w") as stderr, Path(f"{log}.out").open("w") as stdout:
            command = list(map(str, command))
            self.process = subprocess.Popen(
                command, stdout=stdout, stderr=stderr, env=env, **settings
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def said(self):
        return self._log.read_text()

    def result(self, code=0):
        assert self.process.wait(300) == code, self.said
        return json.loads(Path(f"{self._log}.out").read_text() or "null")

    def family(self, title=""):
        found = psutil.process_iter(["environ", "cmdline"])
        own = [p for p in found if (p.info["environ"] or {}).get(_MARK) == self._mark]
        return [p for p in own if title in " ".join(p.info["cmdline"] or ())]

    def addresses(self):
        """Both ends of every socket."""
        ends = set()
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                ends |= {end.ip for c in process.net_connections() for end in c[3:5] if end}
        return {end.removeprefix("::ffff:") for end in ends}


def torchrun(workers, log, *arguments, restarts=0):
    settings = f"--nproc-per-node={workers}", f"--max-restarts={restarts}"
    loopback = next(n for n, each in psutil.net_if_addrs().items() if each[0].address == HERE)
    command = [sys.executable, __file__, "torchrun", *settings, *arguments]
    return Started(command, log, {"GLOO_SOCKET_IFNAME": loopback})


def ray_node(folder, address, cpus, env, head=False, hidden=None):
    """A node with a cache and a working folder of its own. `hidden` is empty as it sees it."""
    folder.mkdir(parents=True)
    role = [f"--address={address}"]
    if head:
        role = ["--head", f"--port={address.rpartition(':')[2]}", "--include-dashboard=false"]
        role += [
            f"--temp-dir={env['RAY_TMPDIR']}/ray",
            f"--ray-client-server-port={free_ports(1)[0]}",
        ]
    command = [sys.executable, __file__, "ray", "start", *role, f"--num-cpus={cpus}", "--block"]
    command += ["--object-store-memory=100000000", "--dashboard-agent-listen-port=0"]
    command += ["--min-worker-port=0", "--max-worker-port=0"]
    if hidden and can_hide():
        hide = 'mount -t tmpfs none "$0" && exec "$@"'
        command = ["unshare", "-m", "sh", "-c", hide, hidden, *command]
    caches = {"SNUGFIT_CACHE": str(folder / "cache"), "HF_HOME": str(folder / "hub")}
    node = Started(command, folder / "log", env | caches, cwd=folder)
    wait_until(lambda: node.family("raylet/raylet") or node.process.poll() is not None)
    assert node.process.poll() is None, node.said
    return node


def can_hide():
    unshare = shutil.which("unshare")
    return unshare and not subprocess.run([unshare, "-m", "true"], capture_output=True).returncode


@contextmanager
def s3_server(folder):
    """SeaweedFS, with the bucket "runs". Gives the environment that reaches it."""
    import s3fs

    folder.mkdir(parents=True)
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    names = [
        f"{part}.port{x}" for part in ("s3", "master", "volume", "filer") for x in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [WEED, "server", f"-ip={HERE}", f"-ip.bind={HERE}", f"-dir={folder}", "-s3"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    command += [f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=40"]
    endpoint = f"http://{HERE}:{ports['s3.port']}"

    def has_bucket():
        with socket.socket() as probe:
            if probe.connect_ex((HERE, ports["s3.port"])):
                return False
        s3fs.S3FileSystem(key="test", secret="test", endpoint_url=endpoint).mkdir("runs")
        return True

    with Started(command, folder / "log", cwd=folder):
        wait_until(has_bucket)
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        yield keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}


if __name__ == "__main__":
    if sys.argv.pop(1) == "ray":
        from ray._private import ray_constants
        from ray.scripts import scripts

        from snugfit.launch.ray_compat import on_loopback

        # The setting that keeps Ray on loopback also has its command refuse a second node.
        scripts.ray_constants = SimpleNamespace(
            **vars(ray_constants) | {"ENABLE_RAY_CLUSTER": True}
        )
        with on_loopback():
            scripts.main()
    else:
        import command_settings  # noqa: F401
        from torch.distributed import run
        from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as meeting

        # Its store would listen on every interface.
        server = socket.create_server((HERE, 0))
        where = [f"--master-addr={HERE}", f"--master-port={server.getsockname()[1]}"]
        meeting.TCPStore = partial(meeting.TCPStore, master_listen_fd=server.detach())
        run.main([*where, *sys.argv[1:]])
