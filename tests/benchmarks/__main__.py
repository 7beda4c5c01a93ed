"""Prints the speed table: python -m tests.benchmarks [GROUP...] [--data DIRECTORY]. docs/speed.md has the method."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks.harness import run_candidates


def _format_seconds(seconds):
    return f"{1000 * seconds:.1f} ms" if seconds < 0.1 else f"{seconds:.2f} s" if seconds < 20 else f"{seconds:.0f} s"


def print_row(work, seconds, peak=None, peer="", peer_seconds=None, peer_peak=None, note=""):
    memory = " / ".join(f"{size / 1e9:.1f}" for size in (peak, peer_peak) if size)
    peer_cell, ratio = (
        (f"{peer} {_format_seconds(peer_seconds)}", f"{peer_seconds / seconds:.2f}×") if peer else ("", "")
    )
    print(f"| {work} | {_format_seconds(seconds)} | {peer_cell} | {ratio} | {memory} | {note} |", flush=True)


def print_comparison(work, measurements, ours, peer, note=""):
    first, second = measurements[ours], measurements[peer]
    if "accuracy" in second.metrics:
        note = f"accuracy {100 * first.metrics['accuracy']:.1f} / {100 * second.metrics['accuracy']:.1f}"
    print_row(
        work, first.seconds, first.metrics["peak_bytes"], peer, second.seconds, second.metrics["peak_bytes"], note
    )


def stage_episodic(options, name):
    from fewshot.data.staging import stage_dataset

    source, out = options.data / "episodic" / name, options.temporary_directory / name
    return str(
        out if out.exists() else stage_dataset([source / "full.jsonl.gz"], out, splits=source / "splits.json").location
    )


def benchmark_steps(options, long=False):
    import torch

    name, limit = ("amazon", 300) if long else ("banking77", 64)
    is_heavy = long and not torch.cuda.is_available()
    rounds, warmup_rounds = (
        (2, 1) if is_heavy else (7, 5)
    )  # the heap grows, and graphs are captured, in the first steps
    rows = str(options.data / "episodic" / name / "full.jsonl.gz") if options.data else None
    for method in ("selp", "pgca"):
        # Long texts fill the memory, so there each candidate runs in a process that ends before the next starts.
        candidates = {
            "ours": "steps.benchmark_packed",
            "padded loop": "steps.benchmark_padded",
            "floor": "steps.benchmark_floor",
        }
        batches = [{name: value} for name, value in candidates.items()] if is_heavy else [candidates]
        work = {"method": method, "rows": rows, "limit": limit, "episodes": options.episodes_per_step}
        measurements = {
            name: value
            for batch in batches
            for name, value in run_candidates(batch, rounds, warmup_rounds, **work).items()
        }
        floor = measurements["floor"]
        speed = floor.metrics["speed"] / 1e9
        share = f"{floor.seconds / measurements['ours'].seconds:.0%} of the floor's speed at {speed:.0f} GFLOPS"
        texts = name if rows else "synthetic texts"
        print_comparison(f"{method.upper()} step, {texts}, limit {limit}", measurements, "ours", "padded loop", share)


def benchmark_long_steps(options):
    benchmark_steps(options, long=True)


def benchmark_evaluate(options):
    candidates = {"ours": "serving.evaluate_cached", "without caching": "serving.evaluate_uncached"}
    print_comparison(
        "1,000 episodes, banking77",
        run_candidates(candidates, 1, 0, dataset=stage_episodic(options, "banking77")),
        *candidates,
    )


def _get_files(options, name):
    return {"examples": str(options.data / "all_class" / name / "train_5.jsonl.gz")} | {
        "test": str(options.data / "all_class" / name / "test.jsonl.gz")
    }


def benchmark_fit(options):
    candidates = {"ours": "serving.fit", "SetFit": "serving.fit_setfit"}
    print_comparison(
        "Default fit, banking77", run_candidates(candidates, 1, 0, **_get_files(options, "banking77")), *candidates
    )


def benchmark_predict(options):
    candidates = {"fp32": "serving.predict", "int8": "serving.predict_int8", "ST torch": "serving.predict_torch"}
    candidates |= {"ST ONNX": ("serving.predict_onnx", options.onnx_python)} if options.onnx_python else {}
    for name, count in (("banking77", 1), ("banking77", 2000), ("clinc150", 2000)):
        measurements = run_candidates(candidates, 3, count=count, **_get_files(options, name))
        peers = sorted(list(candidates)[2:], key=lambda peer: measurements[peer].seconds)
        for peer in peers:
            print_comparison(f"Predict {count:,}, {name}", measurements, "fp32", peer)
        print_comparison(f"Predict {count:,}, {name}, int8", measurements, "int8", peers[0])


def benchmark_calls(options):
    from tests.benchmarks.calls import time_classifier_calls, time_commands

    for timings in (time_commands, time_classifier_calls):
        for timing in timings(options.data, options.temporary_directory):
            print_row(*timing)


def _format_gain(result):
    return f"test accuracy {100 * result['start']['accuracy']:.1f} to {100 * result['test']['accuracy']:.1f}"


def benchmark_train(options):
    from tests.benchmarks import commands

    for name, data in (("the sample", []), ("banking77", ["--data", stage_episodic(options, "banking77")])):
        seconds, peak, result = commands.time_training(options.temporary_directory / f"run {name}", *data)
        print_row(f"`fewshot train`, {name}", seconds, peak, note=_format_gain(result))
    for arguments in (["--help"], ["train", "--no-such-flag"]):
        print_row(f"`fewshot {' '.join(arguments)}`", median(commands.time_command(*arguments)[0] for _ in range(5)))


def benchmark_workers(options):
    import os

    from tests.benchmarks import commands

    data = ["--data", stage_episodic(options, "banking77"), "--steps", 60, "--eval-every", 60, "--episodes", 20]
    two = commands.time_training(options.temporary_directory / "two", *data, "--workers", 2)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    one = commands.time_training(options.temporary_directory / "one", *data)
    os.sched_setaffinity(0, cores)
    two_worker_seconds, one_worker_seconds = (1 / result["episodes_per_second"] for *_, result in (two, one))
    print_row(
        "An episode on two one-core workers", two_worker_seconds, two[1], "one worker", one_worker_seconds, one[1]
    )


def benchmark_sweep(options):
    from tests.benchmarks import commands

    ours, plain = commands.time_sweep_and_runs(options.temporary_directory, stage_episodic(options, "hwu64"))
    scores = (
        f"{phase} {100 * ours[2][phase]['accuracy']:.1f} / {100 * plain[2][phase]['accuracy']:.1f}"
        for phase in ("valid", "test")
    )
    print_row("12-trial sweep, hwu64", *ours[:2], "12 plain runs", *plain[:2], "winner's " + ", ".join(scores))


def main():
    groups = {
        name.removeprefix("benchmark_"): group for name, group in globals().items() if name.startswith("benchmark_")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(groups)}; all by default")
    parser.add_argument("--data", type=Path, help="holds episodic/ and all_class/. Without it, only steps run")
    parser.add_argument("--onnx-python", help="a Python that has sentence-transformers[onnx]")
    parser.add_argument("--episodes-per-step", type=int, default=1, help="for steps; try 16 on a GPU")
    options = parser.parse_args()
    print("| Work | Ours | Peer | Ratio | Peak GB, ours / peer | Notes |\n| --- | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.temporary_directory = Path(temporary_directory)
        for name in options.groups or (groups if options.data else ["steps", "long_steps"]):
            groups[name](options)


main()
