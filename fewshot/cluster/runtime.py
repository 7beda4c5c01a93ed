"""Joins the user's cluster, or starts a local Ray that listens on loopback and contacts no other host."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import ray
import torch

import fewshot
from fewshot.cluster.environment import RAY_DEFAULTS, has_cluster, is_ray_job
from fewshot.errors import UserError
from fewshot.provenance import COMMIT_VARIABLE, get_commit

# A runtime env may hold the endpoint but never credentials: the dashboard shows it, and Ray logs it.
_FORWARDED_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_REQUEST_CHECKSUM_CALCULATION",
    "AWS_RESPONSE_CHECKSUM_VALIDATION",
    *RAY_DEFAULTS,
)
_INIT_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


def _join_cluster(modules: Sequence[ModuleType] = ()) -> None:
    runtime_env = None  # a job has uploaded its working directory already, and its runtime env cannot be set twice
    if not is_ray_job():
        variables = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
        runtime_env = {"py_modules": [fewshot, *modules], "env_vars": variables | {COMMIT_VARIABLE: get_commit() or ""}}
    try:
        address = urlsplit("//" + os.environ.get("RAY_ADDRESS", "").rpartition("://")[2])
        if address.port:  # Ray would retry for minutes
            socket.create_connection((address.hostname, address.port), timeout=10).close()
        ray.init(runtime_env=runtime_env, **_INIT_OPTIONS)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot join the Ray cluster: {reason}. Check RAY_ADDRESS, or unset it to run locally."
        ) from None


def _start_local_ray(modules: Sequence[ModuleType], temporary_home: str) -> None:
    # Ray queries cloud metadata addresses unless this file is in its home directory. Only its daemons get the
    # temporary home: workers see the real one, with its ~/.aws and model cache.
    (Path(temporary_home) / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # otherwise Ray writes one to the home directory
    runtime_env = {"env_vars": {"HOME": str(Path.home())}, **({"py_modules": list(modules)} if modules else {})}
    variables = {"HOME": temporary_home, "PYTHONUSERBASE": site.getuserbase()}
    if (package_root := str(Path(fewshot.__file__).parents[1])) not in site.getsitepackages():
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [package_root, os.environ.get("PYTHONPATH")]))
    previous_variables = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        gpu_count = torch.cuda.device_count()
        ray.init("local", include_dashboard=False, num_gpus=gpu_count, runtime_env=runtime_env, **_INIT_OPTIONS)
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_variables)


@contextmanager
def connect_ray(methods: Iterable[str] = ()) -> Iterator[None]:
    """Connect to Ray, unless this process is connected. Upload the imported packages of the external `methods`."""
    if ray.is_initialized():
        yield
        return
    package_names = {method.partition(":")[0].partition(".")[0] for method in methods if ":" in method}
    modules = [sys.modules[name] for name in package_names - {"fewshot", "__main__"}]
    # Ray prints to standard output, which is reserved for results.
    with tempfile.TemporaryDirectory(prefix="fewshot-ray-") as temporary_home, redirect_stdout(sys.stderr):
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous_handler = signal.getsignal(signal.SIGTERM)
        try:
            _join_cluster(modules) if has_cluster() else _start_local_ray(modules, temporary_home)
            # Ray's handler aborts with a stack dump. Schedulers and `ray job stop` get the clean exit of a Ctrl-C.
            if is_main_thread:
                signal.signal(signal.SIGTERM, signal.default_int_handler)
            yield
        finally:
            ray.shutdown()
            if is_main_thread:
                signal.signal(signal.SIGTERM, previous_handler)
