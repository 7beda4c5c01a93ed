"""`fewshot evaluate`."""

import argparse
import json

from fewshot import api
from fewshot.cli.flags import add_settings
from fewshot.config.schema import DataConfig, EvaluateOptions, EvaluationConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, metavar="URI", help="A model, a checkpoint, a run, a classifier or an encoder."
    )
    add_settings(parser, DataConfig.model_fields | EvaluationConfig.model_fields | EvaluateOptions.model_fields)
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def run(arguments: argparse.Namespace) -> None:
    result = api.evaluate(**{name: value for name, value in vars(arguments).items() if name != "json"})
    if arguments.json:
        print(json.dumps(result))
    elif "datasets" in result:
        from fewshot.evaluation.suite import format_suite_report

        print(format_suite_report(result))
    elif "classes" in result:
        from fewshot.evaluation.classification import format_classification_report

        print(format_classification_report(result))
    else:
        from fewshot.evaluation.episodic import format_accuracy, format_protocol

        print(f"Accuracy: {format_accuracy(result)} ({format_protocol(result)})")
