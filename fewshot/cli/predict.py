"""`fewshot predict`."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from io import BufferedIOBase, TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, cast

from fewshot.cli.flags import add_reader_arguments, add_settings, create_integer_parser
from fewshot.cluster.environment import has_cluster
from fewshot.config.classifier import ClassifierConfig
from fewshot.config.schema import RuntimeConfig, validate_config
from fewshot.errors import UserError
from fewshot.outputs import resolve_output

if TYPE_CHECKING:
    from fewshot.tables.output import TableWriter
    from fewshot.tables.sources import Source

log = logging.getLogger(__name__)

_MIN_CLUSTER_BYTES = 1 << 20  # less is classified locally before a cluster's workers could start
_CLASSIFIER_SETTINGS = ("method", "in_scope_rate", "max_length", "device", "precision")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="URI", help="A classifier's directory.")
    add("--input", nargs="+", action="extend", metavar="URI", help="Files or directories. By default standard input.")
    add("--out", default="-", metavar="URI", help="A .csv, .tsv, .xlsx, .jsonl, .json or .parquet, or standard output.")
    add_reader_arguments(parser)
    add("--top-k", type=create_integer_parser(1), default=1, metavar="N", help="Write the N most probable classes.")
    add("--nearest", type=create_integer_parser(0), default=0, metavar="N", help="Also write the N nearest examples.")
    add(
        "--workers",
        type=create_integer_parser(1),
        metavar="N",
        help="Run on Ray Data with N workers. By default a whole cluster.",
    )
    fields = RuntimeConfig.model_fields | ClassifierConfig.model_fields
    add_settings(parser, {name: fields[name] for name in ("wait_minutes", *_CLASSIFIER_SETTINGS)})


def _is_small_local_input(sources: list[Source]) -> bool:
    files = [source.location / name for source in sources for name in source.documents]
    files += [source.location for source in sources if not source.documents]
    is_local = all(file.is_local for file in files)
    return is_local and sum(Path(str(file)).stat().st_size for file in files) < _MIN_CLUSTER_BYTES


@contextmanager
def _open_stdout_writer() -> Iterator[TableWriter]:
    from fewshot.tables.output import create_json_lines_writer

    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    try:
        yield create_json_lines_writer(sys.stdout)
    except BrokenPipeError:  # as behind `| head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(arguments: argparse.Namespace) -> None:
    from fewshot.tables.output import open_table_writer, validate_output_file
    from fewshot.tables.sources import find_sources

    inputs = [] if arguments.input in (None, ["-"]) else arguments.input
    sources, runtime = find_sources(inputs) if inputs else [], validate_config(RuntimeConfig, vars(arguments))
    if runtime.workers and not sources:
        raise UserError("--workers cannot be used with standard input. Pass --input a file, or leave --workers out.")
    uses_ray = runtime.workers or (has_cluster() and not _is_small_local_input(sources))
    out = None if arguments.out == "-" else resolve_output(arguments.out)
    if out:
        validate_output_file(out, inputs)
    with ExitStack() as stack:
        writer = stack.enter_context(open_table_writer(out) if out else _open_stdout_writer())
        from fewshot.classifier.columns import BatchPredictor
        from fewshot.classifier.estimator import Classifier
        from fewshot.classifier.loading import require_classifier
        from fewshot.tables.stdin import read_stdin_batches

        require_classifier(arguments.model)
        parameters = {name: value for name, value in vars(arguments).items() if name in _CLASSIFIER_SETTINGS}
        classifier = Classifier.load(arguments.model, **parameters | ({"device": "cpu"} if uses_ray else {}))
        predictor = BatchPredictor(classifier, arguments.top_k, arguments.nearest)
        column_spec = classifier.get_state().get_column_spec(arguments.text_column, arguments.encoding)
        if uses_ray:
            from fewshot.cluster.predict import predict_distributed

            results = stack.enter_context(closing(predict_distributed(predictor, sources, column_spec, runtime)))
        elif sources:
            results = (predictor(batch) for source in sources for batch in source.read_batches(column_spec))
        else:
            stdin = cast(BufferedIOBase, sys.stdin.buffer)
            results = (predictor(batch) for batch in read_stdin_batches(stdin, arguments.encoding))
        summary = predictor.write_batches(results, writer)
    if out:
        log.info("%s: %s", summary, out)
