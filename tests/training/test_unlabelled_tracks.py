"""Scoring with an unlabelled pool, and transductive scoring."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch.nn.functional import normalize

from fewshot.cli import main
from fewshot.data.texts import read_unlabelled
from fewshot.errors import UserError
from fewshot.methods.heads import LinearHead
from fewshot.semi_supervised import neighbours
from fewshot.semi_supervised.smoothing import smooth_with_pool
from fewshot.semi_supervised.transduction import compute_transductive_logits
from fewshot.training.inputs import EmbeddedRows
from fewshot.training.trainer import run_job
from tests.runs import prepare_job, train_run


def sample_clusters(centres, count, noise=0.25):
    return normalize(centres[:, None] + noise * torch.randn(len(centres), count, centres.shape[1]), dim=-1)


@pytest.fixture
def centres():
    torch.manual_seed(0)
    return normalize(torch.randn(10, 48), dim=-1)


def test_blocked_neighbours_match_scikit_learn(centres, monkeypatch):
    monkeypatch.setattr(neighbours, "_PAIR_BATCH_SIZE", 1000)
    vectors, pool = 3 * sample_clusters(centres, 5).flatten(0, 1), sample_clusters(centres, 30).flatten(0, 1)
    distances, rows = NearestNeighbors(n_neighbors=7, metric="cosine").fit(pool).kneighbors(vectors)
    cosines, indices = neighbours.find_nearest_neighbours(vectors, pool, 7)
    assert indices.tolist() == rows.tolist() and cosines.numpy() == pytest.approx(1 - distances, abs=1e-5)


def test_smoothing_moves_only_classes_that_are_in_the_pool(centres):
    vectors = sample_clusters(centres, 20, noise=0.1)
    embedded = EmbeddedRows(np.arange(200), vectors.flatten(0, 1), np.arange(10), centres, np.ones(10, dtype=bool))
    pool = sample_clusters(centres[:5], 60, noise=0.1).flatten(0, 1)
    smoothed = smooth_with_pool(embedded, pool)["texts"].vectors.view_as(vectors)
    assert (smoothed[:5] @ centres[:5, :, None]).mean() > (vectors[:5] @ centres[:5, :, None]).mean() + 0.05
    torch.testing.assert_close(smoothed[5:], vectors[5:])


def test_transduction_improves_accuracy_and_ignores_order_and_padding(centres):
    supports = torch.stack([sample_clusters(centres[:5], 1)[:, 0] for _ in range(40)])
    queries = torch.stack([sample_clusters(centres[:5], 10).flatten(0, 1) for _ in range(40)])
    head, query_mask, labels = (
        LinearHead(20 * supports, torch.zeros(40, 5)),
        torch.ones(40, 50, dtype=torch.bool),
        torch.arange(50) // 10,
    )
    logits = compute_transductive_logits(head, queries, query_mask)
    assert (logits.argmax(-1) == labels).float().mean() > (head(queries).argmax(-1) == labels).float().mean() + 0.05
    order = torch.randperm(50)
    padded = torch.cat([queries[:, order], queries[:, :9]], 1), torch.cat([query_mask, ~query_mask[:, :9]], 1)
    torch.testing.assert_close(compute_transductive_logits(head, *padded)[:, :50], logits[:, order], atol=1e-2, rtol=0)


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_each_track_is_marked_and_train_agrees_with_evaluate(tmp_path, topics, tiny_bert, capsys, method):
    texts = topics.get_texts(np.arange(len(topics)))
    pool = tmp_path / "pool.txt"
    pool.write_text("\n".join([*(f"{text} {text}" for text in texts), *texts]))
    job = replace(prepare_job(tmp_path / "run", topics, tiny_bert, method=method), unlabelled=read_unlabelled(pool))
    run_job(job, torch.device("cpu"))
    result = (job.run / "result.json").read_json()

    def evaluate(*flags):
        assert (
            main(["evaluate", f"--model={job.run}", f"--data={topics.location}", "--episodes=20", "--json", *flags])
            == 0
        )
        return json.loads(capsys.readouterr().out)

    with_pool = evaluate(f"--unlabelled={pool}")
    assert with_pool == result["test_with_pool"] and evaluate() == result["test"]
    assert with_pool["pool"]["accuracy_without"] == pytest.approx(result["test"]["accuracy"])
    assert len(texts) <= with_pool["pool"]["texts"] < 2 * len(texts)  # the episodes' own texts are removed
    assert evaluate("--transductive")["transductive"] and not result["test"]["transductive"]


def test_run_writes_its_plots_to_tensorboard(tmp_path, topics, tiny_bert):
    from matplotlib.image import imread
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_run(tmp_path, topics, tiny_bert, plots=True, steps=0)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("episode", "confusion"):
        file = tmp_path / "pictures" / f"{name}.png"
        assert events.Images(f"test/{name}")[0].encoded_image_string == file.read_bytes() and imread(file).std() > 0.05


def test_pool_reader_drops_labels_blanks_and_duplicates(tmp_path):
    (tmp_path / "pool.csv").write_text("Body;label\nfirst text;a\n;b\nFIRST  text;\nsecond;c\n")
    (tmp_path / "pool.txt").write_text("first text\n\nsecond\n")
    for name in ("pool.csv", "pool.txt"):
        assert read_unlabelled(tmp_path / name, "body") == ["first text", "second"]
    (tmp_path / "empty.csv").write_text("text\n\n")
    with pytest.raises(UserError, match="no unlabelled texts"):
        read_unlabelled(tmp_path / "empty.csv")
