"""Imports Ray and PyTorch once, then forks a process for each request from `sitecustomize.py`.

A test on Ray starts up to 20 Python processes, and each would spend 2 to 8 s on the same imports. `fewshot` itself is
never preloaded, so each process still has to find it, and any external method, on its own `sys.path`.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
from importlib import import_module
from pathlib import Path

PRELOADED_MODULES = (
    *("ray.train.torch", "ray.tune", "ray.data", "boto3", "optuna", "matplotlib.figure"),
    *("tensorboard.plugins.hparams.summary_v2",),
)


def supervise_process(pid, connection):
    """Forward signals to `pid`, kill it if the client disconnects, and send its exit status."""

    def forward_signals():
        while message := connection.recv(1):
            os.kill(pid, message[0])
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=forward_signals, daemon=True).start()
    try:
        connection.send(bytes([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) % 256]))
    finally:
        os._exit(0)


def run_request(request):
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.orig_argv, sys.argv = request["arguments"], request["arguments"][1:]
    sys.path[:] = request["path"]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path.insert(0, request["directory"])
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


def serve_requests(socket_path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(socket_path)
    listener.listen(64)
    print("listening", flush=True)
    for name in PRELOADED_MODULES:
        import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps the supervisors
    while True:
        connection = listener.accept()[0]
        if os.fork() == 0:
            break
        connection.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    descriptors = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as reader:
        request = json.loads(reader.readline())
    if pid := os.fork():
        supervise_process(pid, connection)
    connection.close()
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    run_request(request)


if __name__ == "__main__":
    serve_requests(sys.argv[1])
