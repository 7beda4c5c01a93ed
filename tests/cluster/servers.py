"""Real servers for the cluster tests, each a child process that is ended by its process id."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from fewshot.cluster.environment import LOOPBACK_ONLY, RAY_DEFAULTS, SINGLE_MACHINE
from tests.conftest import find_free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 1200  # only ends a hang; no test measures speed

# The switch that keeps Ray on 127.0.0.1 also makes `ray start` refuse a second node. This lifts only that check.
_RAY_ON_LOOPBACK = """
from types import SimpleNamespace
from ray.scripts import scripts
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def wait_for_process(process, condition):
    """Wait until `condition` is true. Fail with the output of `process` if it exits first."""

    def check_condition():
        has_exited, value = process.poll() is not None, condition()
        assert value or not has_exited, process.communicate()[0]
        return value

    return wait_until(check_condition)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class ForkServer:
    """Runs fork_server/server.py. A driver or a Ray worker that is started with `env` is forked from it."""

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="fork"))  # short, since it holds a socket
        source_directory, socket_path = Path(__file__).with_name("fork_server"), self.directory / "socket"
        self.env = {
            **os.environ,
            **RAY_DEFAULTS,
            **LOOPBACK_ONLY,
            **SINGLE_MACHINE,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(source_directory), os.environ.get("PYTHONPATH")])),
            "FORK_SERVER_SOCKET": str(socket_path),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_health_check_period_ms": "500",
        }
        command = [sys.executable, "-u", source_directory / "server.py", socket_path]
        # Forked processes inherit the stream objects, so these must not be seekable files.
        self.process = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert self.process.stdout.readline() == b"listening\n", self.process.stdout.read()

    def list_workers(self):
        """Return the processes of Ray Train's workers."""
        workers = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                workers += [child] if "RayTrainWorker" in " ".join(child.cmdline()) else []
        return workers

    def stop(self):
        kill_process_tree(self.process)
        shutil.rmtree(self.directory)


class Cluster:
    """A Ray head on loopback, with a temporary home directory. Its `env` lets a driver connect to it."""

    def __init__(self, *head_flags, env, port=None):
        self.directory = Path(tempfile.mkdtemp(prefix="ray"))  # short, since Ray puts sockets in it
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.port, self.dashboard_port = port or find_free_port(), find_free_port()
        self.env = env | {"HOME": str(self.directory), "RAY_ADDRESS": f"127.0.0.1:{self.port}"}
        self.nodes = []
        head = [
            "--head",
            f"--port={self.port}",
            f"--dashboard-port={self.dashboard_port}",
            f"--temp-dir={self.directory}",
        ]
        self._start_node(*head, f"--ray-client-server-port={find_free_port()}", *head_flags)

    def _start_node(self, *flags, env=None):
        log = self.directory / f"node-{len(self.nodes)}.log"
        common_flags = [
            "--block",
            "--object-store-memory=200000000",
            f"--dashboard-agent-listen-port={find_free_port()}",
        ]
        common_flags += ["--min-worker-port=0", "--max-worker-port=0", "--include-log-monitor=false"]
        with log.open("w") as output:
            node = subprocess.Popen(
                [sys.executable, "-c", _RAY_ON_LOOPBACK, "start", *common_flags, *flags],
                env=self.env | {"PYTHONUNBUFFERED": "1"} | (env or {}),
                cwd=self.directory,
                stdout=output,
                stderr=output,
            )
        self.nodes.append(node)
        wait_until(lambda: "--block" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def add_node(self, *flags, env=None):
        return self._start_node(f"--address=127.0.0.1:{self.port}", *flags, env=env)

    def query_dashboard(self, path):
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.dashboard_port}/{path}", headers=headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def submit_job(self, command, *arguments, cwd=ROOT):
        """Run `ray job submit`, and wait for the job to end."""
        address = f"--address=http://127.0.0.1:{self.dashboard_port}"
        job = ["python", "-m", f"jobs.{command}", *map(str, arguments)]
        submit = [BIN / "ray", "job", "submit", address, "--working-dir", ".", "--", *job]
        env = {name: value for name, value in self.env.items() if name != "RAY_ADDRESS"}
        return subprocess.run(submit, env=env, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            kill_process_tree(node)
        print((self.directory / "node-0.log").read_text()[-3000:])  # pytest shows it beside a failure
        shutil.rmtree(self.directory, ignore_errors=True)


class SeaweedFS:
    """An S3 server that checks keys. It reads them from the AWS_* variables."""

    def __init__(self, directory):
        self.directory = directory
        ports = {f"{service}.port{kind}": find_free_port() for service in self.SERVICES for kind in ("", ".grpc")}
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.command = ["weed", "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        self.command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        self.command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]

    SERVICES = ("master", "volume", "filer", "s3")

    def start(self):
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, cwd=self.directory)
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        kill_process_tree(self.process)


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)


def run_fewshot(*arguments, **options):
    """Run the command line in a child process, with the `options` of `subprocess.run`."""
    return run_python("-m", "fewshot", *arguments, **options)


def run_driver(function_name, *arguments, **options):
    """Run a function of driver.py in a child process."""
    return run_python(Path(__file__).with_name("driver.py"), function_name, *arguments, **options)


def start_fewshot(*arguments, **options):
    command = [sys.executable, "-m", "fewshot", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
