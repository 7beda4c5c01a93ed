"""Whole commands, start-up included."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def time_command(*arguments):
    """Return the seconds and the total peak memory of a fewshot command and its child processes."""
    start_time, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "fewshot", *map(str, arguments)], stdout=log, stderr=log)
        while True:
            try:
                process.wait(3)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, _get_memory(psutil.Process(process.pid)))
        log.seek(0)
        assert process.returncode == 0 or "--no-such-flag" in arguments, log.read()
    return time.perf_counter() - start_time, peak


def _get_memory(root):
    total = 0
    for process in [root, *root.children(recursive=True)]:
        try:
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)  # shared libraries count once
        except psutil.Error:
            continue
    return total


def time_training(out, *arguments):
    seconds, peak = time_command("train", "--out", out, *arguments)
    return seconds, peak, json.loads((Path(out) / "result.json").read_text())


def time_sweep_and_runs(directory, dataset):
    """Time a 12-trial sweep, then each of its trials as a full-length run."""
    seconds, peak = time_command(
        "tune", "--space", "tune_spaces/selp.yaml", "--data", dataset, "--out", directory / "sweep"
    )
    runs = []
    with (directory / "sweep" / "trials.csv").open(encoding="utf-8-sig") as table:
        for row in csv.DictReader(table):
            config = directory / "sweep" / "trials" / f"{int(row['trial']):03d}" / "config.json"
            runs.append(time_training(directory / f"plain-{row['trial']}", "--config", config))
    best = json.loads((directory / "sweep" / "best" / "result.json").read_text())
    best_run = max((result for *_, result in runs), key=lambda result: result["valid"]["accuracy"])
    return (seconds, peak, best), (sum(run[0] for run in runs), max(run[1] for run in runs), best_run)
