"""Real Ray clusters and servers for tests: on loopback, quiet, and ended by process id."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[2]
RAYKTO = [sys.executable, "-m", "raykto"]
VLLM_ON_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 5000,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 3,
}
# The switch that keeps Ray on loopback also makes `ray start` refuse a second node. This lifts only the refusal.
RAY = """
import types, ray.scripts.scripts as cli
cli.ray_constants = types.SimpleNamespace(**vars(cli.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
cli.main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=120, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {condition.__code__}"
        time.sleep(every)
    return result


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_family(process):
    members = family(process)
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    wait_for(lambda: not any(map(alive, members)), 30)


@contextlib.contextmanager
def server(command, port):
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: listening(port))
        yield process
    finally:
        kill_family(process)


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


class Cluster(contextlib.AbstractContextManager):
    """Each node is a `ray start` of its own. `inside` is a command prefix, such as a network namespace."""

    def __init__(self, cpus, gpus=0, inside=(), host="127.0.0.1"):
        self.folder, self.nodes = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp")), []
        # With this file at home, Ray's head does not ask cloud metadata addresses who its provider is.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        port, dashboard = free_port(), free_port()
        self.address, self.dashboard = f"{host}:{port}", f"http://127.0.0.1:{dashboard}"
        head = ["--head", "--port", port, "--dashboard-port", dashboard, "--ray-client-server-port", free_port()]
        head += ["--temp-dir", self.folder / "head", "--system-config", json.dumps(QUICK_TO_NOTICE)]
        try:
            self._start([*head, "--num-gpus", gpus], cpus, inside, host)
        except BaseException:
            self.__exit__()
            raise

    def _start(self, arguments, cpus, inside, host):
        log = self.folder / f"node-{len(self.nodes)}.log"
        command = [
            *inside,
            sys.executable,
            "-c",
            RAY,
            "start",
            "--block",
            "--disable-usage-stats",
            "--num-cpus",
            cpus,
            *arguments,
        ]
        command += ["--object-store-memory", 200_000_000, "--dashboard-agent-listen-port", free_port()]
        command += ["--node-ip-address", host, "--min-worker-port", 0, "--max-worker-port", 0]
        environment = os.environ | {
            "HOME": str(self.folder),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
        }
        with log.open("w") as stream:
            node = psutil.Popen(list(map(str, command)), stdout=stream, stderr=stream, env=environment, cwd=REPOSITORY)
        self.nodes.append(node)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def add_node(self, cpus, inside=(), host="127.0.0.1"):
        return self._start(["--address", self.address], cpus, inside, host)

    def processes(self, title):
        """(node, process) for this cluster's processes whose title holds `title`."""
        found = []
        for node in self.nodes:
            for process in family(node):
                with contextlib.suppress(psutil.Error):
                    if title in " ".join(process.cmdline()[:1]):
                        found.append((node, process))
        return found

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            kill_family(node)
        shutil.rmtree(self.folder, ignore_errors=True)
