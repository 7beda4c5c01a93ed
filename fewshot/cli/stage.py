"""`fewshot stage`."""

import argparse

from fewshot import api
from fewshot.cli.flags import add_reader_arguments, create_integer_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="Labelled files, or one directory per class.")
    parser.add_argument("--out", required=True, metavar="URI", help="The dataset's directory.")
    parser.add_argument("--benchmark", metavar="NAME", help="One of the papers' eight sets, such as banking77.")
    parser.add_argument("--mirror", metavar="URL", help="A mirror of raw.githubusercontent.com for --benchmark.")
    parser.add_argument("--splits", metavar="FILE", help="JSON with each partition's train, valid and test classes.")
    add_reader_arguments(parser, has_positionals=True)
    parser.add_argument("--label-column", metavar="NAME", help="The column of labels.")
    parser.add_argument("--label-names", metavar="FILE", help="A file with a readable name for each label.")
    parser.add_argument(
        "--seed", type=create_integer_parser(0), default=0, help="Seeds the partitions if there is no --splits."
    )


def run(arguments: argparse.Namespace) -> None:
    result = api.stage(**vars(arguments))
    partitions = " ".join(result["partitions"])
    print(f"{result['rows']} rows, {len(result['classes'])} classes, partitions {partitions}: {result['uri']}")
