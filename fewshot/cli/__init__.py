"""The command line. Heavy libraries are imported only after the arguments have been validated."""

import io
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from fewshot import __version__
from fewshot.cli.flags import Parser
from fewshot.errors import RunFailed, UserError

# Each is a module of this package, with `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "stage": "turn labelled files, or a benchmark, into a dataset",
    "train": "meta-train a model",
    "tune": "search settings with Ray Tune",
    "evaluate": "score a model",
    "reproduce": "rebuild the papers' tables",
    "fit": "fit a classifier on a few examples of your own classes",
    "predict": "classify a file, a directory or standard input",
    "export": "write a classifier as ONNX, an encoder for sentence-transformers, or a model as an adapter",
    "download": "cache encoders for use without a network",
}


def _run(arguments: list[str]) -> None:
    parser = Parser(prog="fewshot", description="Few-shot text classification, meta-trained on Ray.")
    parser.add_argument("--version", action="version", version=f"fewshot {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, argv=arguments[1:], help=summary, description=summary.capitalize() + ".")
        if arguments[:1] == [name]:
            command = import_module(f"fewshot.cli.{name}")
            command.add_arguments(subparser)
            return command.run(subparser.parse_args(arguments[1:]))
    parser.parse_args(arguments or ["--help"])


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # reports quote users' texts, whatever the locale
    log, handler = logging.getLogger("fewshot"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except (UserError, RunFailed) as error:
        print(f"fewshot: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("fewshot: interrupted.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
        log.propagate = True
    return 0
