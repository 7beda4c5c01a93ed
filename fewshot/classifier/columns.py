"""The columns that `fewshot predict` adds to a batch of rows, locally or on a cluster's workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fewshot.classifier.estimator import Classifier
from fewshot.classifier.prediction import predict_batch
from fewshot.classifier.windows import warn_truncated
from fewshot.tables.batches import Batch
from fewshot.tables.output import TableWriter

_CONFIDENCE_DIGITS = 6


@dataclass(frozen=True)
class PredictedBatch:
    batch: Batch
    columns: dict[str, list[Any]]
    truncated_count: int


@dataclass(frozen=True)
class BatchPredictor:
    classifier: Classifier
    top_k: int = 1
    nearest: int = 0

    def __call__(self, batch: Batch) -> PredictedBatch:
        state = self.classifier.get_state()
        result = predict_batch(state, batch.texts, self.classifier.threshold())
        rows = result.list_predictions(self.top_k, self.nearest)
        columns: dict[str, list[Any]] = {}
        for rank in range(min(self.top_k, len(state.examples.names))):
            suffix = f"_{rank + 1}" if rank else ""
            entries = [row.ranking[rank] if row.ranking else None for row in rows]
            columns[f"prediction{suffix}"] = [entry and entry[0] for entry in entries]
            columns[f"confidence{suffix}"] = [entry and round(entry[1], _CONFIDENCE_DIGITS) for entry in entries]
            if not rank:
                columns["in_scope"] = [row.in_scope for row in rows]
        for rank in range(min(self.nearest, len(state.examples.texts))):
            columns[f"nearest_{rank + 1}"] = [row.nearest[rank].text if row.nearest else None for row in rows]
            columns[f"nearest_{rank + 1}_label"] = [row.nearest[rank].label if row.nearest else None for row in rows]
        return PredictedBatch(batch, columns, result.truncated_count)

    def write_batches(self, results: Iterable[PredictedBatch], writer: TableWriter) -> str:
        """Stream `results` to `writer`, and return a one-line summary."""
        truncated_count = empty_count = flagged_count = 0
        for result in results:
            writer.write(result.batch, result.columns)
            truncated_count += result.truncated_count
            empty_count += result.batch.texts.count("")
            flagged_count += result.columns["in_scope"].count(False)
        warn_truncated(truncated_count, self.classifier.get_state().model.method)
        return f"{writer.rows} rows, {flagged_count - empty_count} out of scope, {empty_count} with an empty text"
