"""The command with no cluster: it starts a local Ray."""

import ipaddress
import json
import os
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.cluster.servers import run_fewshot, start_fewshot
from tests.runs import SMALL_RUN, format_flags, get_max_difference, load_weights, train_run


def _list_addresses(process):
    """Return every address that `process` and its children listen on or connect to."""
    addresses = set()
    with suppress(psutil.Error):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                for connection in member.net_connections():
                    if connection.status == psutil.CONN_LISTEN:
                        addresses.add((connection.laddr.ip, member.name()))
                    elif connection.raddr:
                        addresses.add((connection.raddr.ip, member.name()))
    return addresses


def _is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_two_workers_stay_on_loopback_and_see_the_real_home(tmp_path, topics, tiny_bert, cluster_bucket):
    home = tmp_path / "home"
    (home / ".aws").mkdir(parents=True)
    keys = {name.lower(): os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    (home / ".aws" / "credentials").write_text(
        "[default]\n" + "".join(f"{name} = {value}\n" for name, value in keys.items())
    )
    excluded_prefixes = ("RAY_", "GLOO_", "AWS_ACCESS", "AWS_SECRET", "AWS_SHARED")
    env = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)} | {
        "HOME": str(home)
    }
    env["MPLCONFIGDIR"] = str(tmp_path / "matplotlib")  # its font cache defaults to the home directory
    out = f"{cluster_bucket}/run"
    arguments = [
        "--out",
        out,
        "--data",
        topics.location,
        "--encoder",
        tiny_bert,
        "--workers",
        2,
        *format_flags(SMALL_RUN),
    ]
    process, addresses = start_fewshot("train", *arguments, env=env), set()
    while process.poll() is None:
        addresses |= _list_addresses(process)
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
    output = process.stdout.read()
    assert process.returncode == 0, output
    assert "Test accuracy" in output and f"tensorboard --logdir {out}/tensorboard" in output
    assert any("raylet" in name for _, name in addresses)
    assert not {(address, name) for address, name in addresses if not _is_loopback(address)}
    assert [path.name for path in home.iterdir()] == [".aws"]
    single_worker_run = train_run(tmp_path / "single", topics, tiny_bert)
    assert get_max_difference(load_weights(f"{out}/last"), load_weights(single_worker_run / "last")) < 1e-5


@pytest.mark.slow
def test_nan_loss_ends_with_a_message_and_a_model(fork_server, tmp_path, tiny_bert):
    process = run_fewshot(
        "train", "--out", tmp_path, "--encoder", tiny_bert, *format_flags(SMALL_RUN | {"lr": 1e30}), env=fork_server.env
    )
    assert process.returncode == 2 and "became NaN" in process.stderr and "Traceback" not in process.stderr
    assert json.loads((tmp_path / "result.json").read_text())["ended"] == "diverged"
    assert all(value.isfinite().all() for value in load_weights(tmp_path / "model").values())
