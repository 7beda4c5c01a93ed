import csv
import json

import numpy as np
import pytest

from fewshot.cli import main
from tests.cluster.servers import run_fewshot
from tests.runs import SMALL_RUN, format_flags
from tests.tiny import write_topics


def test_command_fills_the_table_and_repeats_no_run(cluster, tmp_path, tiny_bert, capsys):
    data, out = write_topics(tmp_path / "topics.jsonl", rows=50), tmp_path / "out"
    arguments = [
        "reproduce",
        "--out",
        out,
        "--data",
        data,
        "--encoder",
        tiny_bert,
        "--split",
        1,
        2,
        *format_flags(SMALL_RUN),
    ]
    process = run_fewshot(*arguments, env=cluster.env)
    assert process.returncode == 0 and "| topics | 01 02 |" in process.stdout, process.stderr
    with (out / "table.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [row["shots"] for row in table] == ["1", "5"] and all(row["pool"] and row["transductive"] for row in table)
    accuracies = []
    for split in ("01", "02"):
        model = next((out / "runs").glob(f"topics-{split}-*"))
        settings = {"model": model, "data": data, "split": split, "episodes": 20, "shots": 5}
        assert main(["evaluate", *format_flags(settings), "--json"]) == 0
        accuracies.append(100 * json.loads(capsys.readouterr().out)["accuracy"])
    assert float(table[1]["labelled"]) == pytest.approx(np.mean(accuracies), abs=0.01)
    assert main([*map(str, arguments), "--dry-run"]) == 0 and not capsys.readouterr().out
