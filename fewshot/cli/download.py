"""`fewshot download`."""

import argparse

from fewshot.encoders.names import RECIPE_ENCODERS
from fewshot.outputs import resolve_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("encoders", nargs="*", metavar="ENCODER", help="Names or directories. By default the recipes'.")
    parser.add_argument("--out", metavar="URI", help="Also copy it here. Several get one subdirectory each.")


def run(arguments: argparse.Namespace) -> None:
    out = resolve_output(arguments.out) if arguments.out else None
    from fewshot.encoders.loading import store_encoder

    names = arguments.encoders or RECIPE_ENCODERS
    for name in names:
        destination = out if out is None or len(names) == 1 else out / name.rstrip("/").rpartition("/")[2]
        print(f"{name}: {store_encoder(name, destination)}")
