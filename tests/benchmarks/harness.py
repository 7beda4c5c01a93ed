"""Times candidates in alternating rounds. Each has its own process, and so its own peak memory.

A candidate is a function that does its setup and returns a function for one round. That may return a dict of metrics;
a `seconds` key replaces the measured time.
"""

import importlib
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from statistics import median


@dataclass
class Measurement:
    times: list = field(default_factory=list)
    metrics: dict = field(default_factory=dict)

    @property
    def seconds(self):
        return median(self.times)


def run_candidates(candidates, rounds, warmup_rounds=1, **arguments):
    """`candidates` is {name: "module.function"}, or {name: ("module.function", python)}."""
    processes = {}
    for name, candidate in candidates.items():
        function, python = (candidate, sys.executable) if isinstance(candidate, str) else candidate
        command = [python, "-m", "tests.benchmarks.harness", function, json.dumps(arguments)]
        processes[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    for name, process in processes.items():
        assert process.stdout.readline(), f"{name} could not start"
    measurements = {name: Measurement() for name in candidates}
    for round_index in range(warmup_rounds + rounds):
        for name, process in processes.items():
            process.stdin.write(f"{round_index}\n")
            measurements[name].metrics = json.loads(process.stdout.readline())
            measurements[name].times += [measurements[name].metrics["seconds"]] * (round_index >= warmup_rounds)
            time.sleep(0.05)  # lets its idle threads stop spinning
    for process in processes.values():
        process.communicate()
    return measurements


def _run_worker(function, arguments):
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module, _, name = function.rpartition(".")
    with redirect_stdout(sys.stderr):
        run_round = getattr(importlib.import_module(f"tests.benchmarks.{module}"), name)(**json.loads(arguments))
        print("ready", file=output)
        for line in sys.stdin:
            start_time = time.perf_counter()
            metrics = run_round(int(line)) or {}
            seconds = time.perf_counter() - start_time
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(json.dumps({"seconds": seconds, "peak_bytes": peak} | metrics), file=output)


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
