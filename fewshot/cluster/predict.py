"""`fewshot predict` on Ray Data: one task streams the rows, an actor pool classifies them, and order is preserved.

A block is one pickled batch, since users' cells have no fixed schema and must be returned unchanged.
"""

import logging
import math
import os
import pickle
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
import ray.data
import torch

from fewshot.classifier.columns import BatchPredictor, PredictedBatch
from fewshot.classifier.estimator import Classifier
from fewshot.cluster.compat import get_driver_node_selector
from fewshot.cluster.resources import WorkerSpec, get_capacity, plan_workers
from fewshot.cluster.runtime import connect_ray
from fewshot.config.schema import RuntimeConfig
from fewshot.errors import RunFailed, UserError
from fewshot.methods.registry import import_method
from fewshot.storage.temporary import create_temporary_directory
from fewshot.tables.columns import ColumnSpec
from fewshot.tables.sources import Source

log = logging.getLogger(__name__)

_MAX_WORKERS = 256  # for an autoscaler without a limit


def _encode_block(value: object) -> pa.Table:
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def _decode_block(block: pa.Table) -> Any:
    return pickle.loads(block["pickled"][0].as_buffer())


def _read_blocks(_: pa.Table, sources: Sequence[Source], column_spec: ColumnSpec) -> Iterator[pa.Table]:
    try:
        for source in sources:
            yield from map(_encode_block, source.read_batches(column_spec))
    except UserError as error:  # passed as a value, since Ray would wrap it in a traceback
        yield _encode_block(error)


class _BlockPredictor:
    def __init__(self, files: dict[str, Any], method: str, precision: str, workers: WorkerSpec, *options: int) -> None:
        torch.set_num_threads(max(1, workers.cpus))
        import_method(method)  # the driver has loaded this classifier, so the user named the method
        with create_temporary_directory() as directory:
            for name, content in files.items():
                (directory / name).write_bytes(ray.get(content))
            classifier = Classifier.load(directory, device="gpu" if workers.gpus else "cpu", precision=precision)
        self._predictor = BatchPredictor(classifier, *options)

    def __call__(self, block: pa.Table) -> pa.Table:
        batch = _decode_block(block)
        return block if isinstance(batch, UserError) else _encode_block(self._predictor(batch))


def predict_distributed(
    predictor: BatchPredictor, sources: Sequence[Source], column_spec: ColumnSpec, config: RuntimeConfig
) -> Generator[PredictedBatch]:
    """Yield `predictor`'s output for each batch of `sources`, in order. Workers need access to none of the files."""
    classifier = predictor.classifier
    method = classifier.get_state().model.method.config.method
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray logs a spurious error when Ray Data starts actors
    with connect_ray([method]):
        node_count = max(1, sum(1 for node in get_capacity().running if node.cpus))
        workers = plan_workers(config, 1 if config.workers else node_count)
        max_size = config.workers or min(workers.count * workers.max_runs, _MAX_WORKERS)
        initial_size = config.workers or min(workers.count if workers.gpus else node_count, max_size)
        log.info("Predicting on Ray Data, with %s.", replace(workers, count=initial_size))
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.target_max_block_size = context.target_min_block_size = 1  # never merge batches
        context.wait_for_min_actors_s = math.ceil(60 * config.wait_minutes)
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        with create_temporary_directory() as directory:
            classifier.save(directory)
            files = {path.name: ray.put(path.read_bytes()) for path in directory.iterdir()}
        # from_arrow would wait, with no timeout, for a CPU to compute the block's metadata on.
        batches = ray.data.from_blocks([_encode_block(None)]).map_batches(
            _read_blocks,
            fn_args=(sources, column_spec),
            batch_format="pyarrow",
            num_cpus=0,
            label_selector=get_driver_node_selector(),
        )
        results = batches.map_batches(
            _BlockPredictor,
            fn_constructor_args=(files, method, classifier.precision, workers, predictor.top_k, predictor.nearest),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=initial_size, max_size=max_size),
            num_cpus=workers.cpus,
            num_gpus=workers.gpus,
        )
        try:
            for block in results.iter_batches(batch_size=1, batch_format="pyarrow", prefetch_batches=0):
                if isinstance(batch := _decode_block(block), UserError):
                    raise batch
                yield batch
        except ray.exceptions.GetTimeoutError:
            raise workers.create_timeout_error(config.wait_minutes) from None
        except ray.exceptions.RayError as error:
            raise RunFailed(f"{error}\nPrediction failed, and no output was written.") from None
