import json

import numpy as np
import pytest

from fewshot.cli import main
from fewshot.data.staging import stage_dataset
from fewshot.reproduction.plan import DatasetSpec, ReproductionRequest, plan_runs
from fewshot.reproduction.published import INTENTS
from fewshot.reproduction.results import BenchmarkResult, Scores, add_results
from fewshot.reproduction.tables import build_rows, format_markdown
from fewshot.reproduction.tracks import limit_rows, split_pool
from fewshot.storage import parse_uri
from tests.tiny import write_topics


def make_result(run, labelled):
    scores = Scores(start=50, labelled=labelled, transductive=99)
    facts = {"digest": run.digest, "best_step": 1, "training_seconds": 2, "workers": "one", "commit": None}
    return BenchmarkResult(subject=run.subject, shots=1, scores=scores, **facts)


def test_default_plan_covers_both_papers(tmp_path, capsys):
    assert main(["reproduce", "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    names = capsys.readouterr().out.splitlines()
    assert (
        sum("-selp-" in name for name in names) == 40
        and sum("-bao-pgca-" in name for name in names) == 4 == len(names) - 40
    )
    assert not (tmp_path / "out").exists()


def test_paper_recipe_trains_one_model_per_shot_count():
    runs = plan_runs(ReproductionRequest([DatasetSpec("amazon", ["01"])], ["selp"], ["paper", "fast"]))
    assert [(run.config.shots, run.shots) for run in runs] == [(1, (1,)), (5, (5,)), (1, (1, 5))]
    assert {name: runs[0].config.to_flat_dict()[name] for name in ("max_length", "episodes", "queries")} == {
        "max_length": 160,
        "episodes": 1000,
        "queries": 25,
    }


def test_variant_is_planned_with_its_baseline(tmp_path, capsys):
    arguments = [
        "reproduce",
        f"--out={tmp_path / 'out'}",
        "--benchmark=reuters",
        "--split=bao",
        "--dry-run",
        "--variant",
    ]
    assert main([*arguments, "pbml"]) == 0
    variants = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    assert variants == ["whole, seed 0", "whole, seed 0", "PBML, seed 0"]
    assert main([*arguments, "without gnc"]) != 0 and "without gcn" in capsys.readouterr().err


def test_result_is_reused_only_with_the_same_digest(tmp_path, capsys):
    (run,) = plan_runs(ReproductionRequest([DatasetSpec("hwu64", ["01"])], shot_counts=[1]))
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "fewshot.reproduction", "version": 1}))
    arguments = ["reproduce", f"--out={tmp_path}", "--benchmark=hwu64", "--split=1", "--shots=1", "--dry-run"]
    for digest, remaining_count in ((run.digest, 0), ("of an older recipe", 1)):
        assert len(add_results(parse_uri(tmp_path), [make_result(run, 90).model_copy(update={"digest": digest})])) == 1
        assert main(arguments) == 0 and len(capsys.readouterr().out.splitlines()) == remaining_count


def test_tables_have_means_deviations_and_paired_gains():
    generator = np.random.default_rng(0)
    runs = plan_runs(
        ReproductionRequest([DatasetSpec(item, ["01", "02"]) for item in INTENTS], seeds=[0, 1, 2], ablations=True)
    )
    scores = generator.uniform(60, 90, len(runs)).reshape(4, 2, 3, -1)  # sets, partitions, seeds, variants
    table_rows = build_rows(map(make_result, runs, scores.ravel(), strict=True))
    whole, proto = (next(item for item in table_rows if item["variant"] == name) for name in ("whole", "proto"))
    gains = scores[0, ..., [item.subject.variant for item in runs].index("proto")] - scores[0, ..., 0]
    expected = [scores[0, ..., 0].mean(), scores[0, ..., 0].mean(1).std(ddof=1), gains.mean(), gains.std(ddof=1)]
    assert [whole["labelled"], whole["spread"], proto["gain"], proto["gain_spread"]] == pytest.approx(
        expected, abs=0.02
    )
    assert f"| Mean of the intent sets |  | 50.0 | {scores[..., 0].mean():.1f} | 93.0 |" in format_markdown(table_rows)


def test_mean_uses_complete_rows_and_lists_differences():
    def make_results(names, partitions, labelled, **request):
        return [
            make_result(item, labelled)
            for item in plan_runs(ReproductionRequest([DatasetSpec(name, partitions) for name in names], **request))
        ]

    def get_mean_lines(*groups):
        table = format_markdown(build_rows(item for group in groups for item in group))
        return [line for line in table.splitlines() if line.startswith("| Mean")]

    three, trial = (
        make_results(INTENTS[:3], ["01", "02"], 90),
        make_results(INTENTS[:1], ["01"], 10, overrides={"steps": 1}),
    )
    (line,) = get_mean_lines(three, trial, make_results(INTENTS[3:], ["01", "02"], 70, rows_per_class=50))
    assert "| 85.0 |" in line and line.endswith("| those of clinc150 |")
    assert not get_mean_lines(three, make_results(INTENTS[3:], ["01"], 70))  # it lacks a partition


def test_dataset_name_is_escaped_in_markdown():
    (run,) = plan_runs(ReproductionRequest([DatasetSpec("<b>a|b", ["01"], "own")]))
    assert r"| \<b\>a\|b | 01 |" in format_markdown(build_rows([make_result(run, 90)]))


def test_pool_is_disjoint_from_labelled_rows(tmp_path):
    file = tmp_path / "rows.jsonl"
    write_topics(file, rows=40)
    file.write_text(file.read_text() + file.read_text().replace('"text": "', '"text": " '))
    dataset = stage_dataset([file], tmp_path / "set")
    is_labelled, pool = split_pool(dataset, limit_rows(dataset, 70))
    assert not {text.strip() for text in dataset.get_texts(np.flatnonzero(is_labelled))} & {
        text.strip() for text in pool
    }
    assert 0.4 < is_labelled.sum() / (18 * 70) < 0.6
