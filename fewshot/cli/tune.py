"""`fewshot tune`."""

import argparse
import json

from fewshot import api
from fewshot.cli import train
from fewshot.cli.flags import Parser, add_settings
from fewshot.config.schema import SweepOptions
from fewshot.storage import parse_uri


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--space", required=True, metavar="FILE", help="A YAML search space, as in tune_spaces/.")
    add_settings(parser, SweepOptions.model_fields)
    train.add_arguments(parser)
    parser.usage = "%(prog)s --space FILE --out URI [--trials N] [every flag of train]"


def run(arguments: argparse.Namespace) -> None:
    result = api.tune(**vars(arguments))
    if arguments.dry_run:
        print(json.dumps(result, indent=2))
        return
    sweep = parse_uri(result["uri"].removesuffix("/best"))
    print(f"Trials: {sweep / 'trials.csv'}")
    train.print_result(result, sweep / "best", sweep)
