"""`fewshot train`."""

import argparse
import json
import shlex
from typing import Any

from fewshot import api
from fewshot.cli.flags import Parser, add_run_settings
from fewshot.config.loading import load_overrides
from fewshot.errors import UserError
from fewshot.storage import Location, parse_uri


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --out URI [--data URI] [--method selp|pgca|proto] [--recipe fast|accurate|paper] ..."
    parser.epilog = "Defaults depend on the method and the recipe. --dry-run prints them."
    parser.add_argument("--dry-run", action="store_true", help="Print the resolved settings, and write nothing.")
    add_run_settings(parser)


def print_result(result: dict[str, Any], run: Location, events: Location) -> None:
    from fewshot.evaluation.episodic import format_accuracy, format_protocol

    checkpoint = f"the best model by validation, from step {result['best_step']}"
    if "test" in result:
        print(f"Test accuracy: {format_accuracy(result['test'])} (untrained start: {format_accuracy(result['start'])})")
        print(f"  {format_protocol(result['test'])}; {checkpoint}")
    else:
        print("Validation accuracy: {accuracy:.1%} (untrained start: {start:.1%})".format(**result["valid"]))
        print(f"  The mean of these, for {checkpoint}:")
        print("\n".join(f"  {accuracy:6.1%}  {name}" for name, accuracy in result["datasets"].items()))
    if with_pool := result.get("test_with_pool"):
        print(f"With unlabelled texts: {format_accuracy(with_pool)}\n  {format_protocol(with_pool)}")
    print(f"Model: {run / 'model'}")
    print(f"Curves: tensorboard --logdir {shlex.quote(str(events))}")


def run(arguments: argparse.Namespace) -> None:
    keywords = load_overrides(arguments.config, vars(arguments) | {"config": None})
    result = api.train(**keywords)
    if arguments.dry_run:
        print(json.dumps(result, indent=2))
        return
    out = parse_uri(str(keywords["out"]))
    print_result(result, out, out / "tensorboard")
    if result["ended"] == "diverged":
        raise UserError(
            f"The loss became NaN after step {result['last_step']}, so the run stopped and kept its best model. "
            "Start a run with a lower --lr or --head-lr."
        )
