"""Delegates a driver or a Ray worker to `server.py`, then relays its signals and its exit status."""

import json
import os
import signal
import socket
import sys


def delegate_process(socket_path):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(socket_path)
    socket.send_fds(connection, [b"\0"], [0, 1, 2])
    request = {"arguments": sys.orig_argv, "environment": dict(os.environ), "path": sys.path}
    connection.sendall(json.dumps(request | {"directory": os.path.realpath(".")}).encode() + b"\n")
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: connection.send(bytes([number])))
    os._exit((connection.recv(1) or b"\1")[0])


command = " ".join(sys.orig_argv[1:3])
is_supported = command.startswith(("-m fewshot", "-m jobs.")) or command.partition(" ")[0].endswith(
    ("/setup_worker.py", "/default_worker.py", "/driver.py")
)
if is_supported and "FORK_SERVER_SOCKET" in os.environ:
    delegate_process(os.environ["FORK_SERVER_SOCKET"])
