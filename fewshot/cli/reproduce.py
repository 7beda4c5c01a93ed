"""`fewshot reproduce`."""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fewshot.cli.flags import Parser, add_run_settings, create_integer_parser
from fewshot.config.loading import load_overrides
from fewshot.config.schema import TrainingDataConfig, format_flag
from fewshot.errors import UserError
from fewshot.outputs import resolve_output
from fewshot.reproduction.published import DOCUMENTS, INTENTS

if TYPE_CHECKING:
    from fewshot.data.dataset import Dataset
    from fewshot.reproduction.plan import DatasetSpec

_PER_RUN_KEYS = {"method", "recipe", "shots", "split", "seed", "without", *TrainingDataConfig.model_fields}
_AXES = ("methods", "recipes", "shot_counts", "partitions", "seeds", "ablations", "variants", "rows_per_class")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --out URI [--benchmark NAME...] [--method M...] [--recipe R...] [--split S...] ..."
    parser.epilog = "Any other flag of train applies to every run, and the table lists it as a difference."

    def add_list(flag: str, dest: str, description: str, **options: Any) -> None:
        parser.add_argument(flag, dest=dest, nargs="+", action="extend", default=[], help=description, **options)

    add_list("--benchmark", "benchmarks", "All eight by default.", type=str.lower, choices=(*INTENTS, *DOCUMENTS))
    add_list("--data", "datasets", "Your own datasets. One named like a benchmark replaces it.", metavar="URI")
    add_list("--method", "methods", "By default selp, and pgca on the datasets of its paper.", metavar="NAME")
    add_list("--recipe", "recipes", "fast by default.")
    add_list("--shots", "shot_counts", "1 and 5 by default.", type=create_integer_parser(1), metavar="K")
    add_list("--split", "partitions", "By default 01 to 05, and bao for pgca.", metavar="NAME")
    add_list("--seed", "seeds", "0 by default, and 0 1 2 with --ablations.", type=create_integer_parser(0), metavar="N")
    parser.add_argument("--ablations", action="store_true", help="Also run every ablation and control.")
    add_list("--variant", "variants", "Also run these ablations or controls, by their table names.", metavar="NAME")
    parser.add_argument(
        "--rows-per-class", type=create_integer_parser(2), metavar="N", help="The maximum to evaluate on."
    )
    parser.add_argument(
        "--concurrent", type=create_integer_parser(1), metavar="N", help="The maximum number of concurrent runs."
    )
    parser.add_argument("--dry-run", action="store_true", help="List the remaining runs, and write nothing.")
    add_run_settings(parser, _PER_RUN_KEYS)


def _list_datasets(benchmarks: list[str], user_datasets: dict[str, Dataset]) -> list[DatasetSpec]:
    from fewshot.data.benchmarks import BENCHMARKS
    from fewshot.reproduction.plan import DatasetSpec

    return [
        DatasetSpec(name, [*BENCHMARKS[name].partitions, *["bao"] * bool(BENCHMARKS[name].bao)])
        for name in benchmarks or ([] if user_datasets else [*INTENTS, *DOCUMENTS])
        if name not in user_datasets
    ] + [DatasetSpec(name, list(dataset.partitions), dataset.fingerprint) for name, dataset in user_datasets.items()]


def run(arguments: argparse.Namespace) -> None:
    command_keys = {*_AXES, "benchmarks", "datasets", "concurrent", "dry_run", "config"}
    overrides = load_overrides(arguments.config, vars(arguments) | dict.fromkeys(command_keys))
    for name in overrides.keys() & _PER_RUN_KEYS:
        raise UserError(f"--config sets {format_flag(name)}, which reproduce sets for each run. Remove it there.")
    out = resolve_output(overrides.pop("out", None))
    from fewshot.data.staging import open_dataset
    from fewshot.reproduction.plan import ReproductionRequest, plan_runs
    from fewshot.reproduction.results import REPRODUCTION, read_results
    from fewshot.reproduction.tables import write_tables
    from fewshot.storage import parse_uri
    from fewshot.training.run import read_existing_manifest

    read_existing_manifest(out, REPRODUCTION)
    with ExitStack() as stack:
        uris = {parse_uri(uri).name.lower().partition(".")[0]: uri for uri in arguments.datasets}
        if len(uris) < len(arguments.datasets):
            raise UserError(f"--data needs distinct names, which label the table's rows; got {arguments.datasets}.")
        datasets = {name: stack.enter_context(open_dataset(uri)) for name, uri in uris.items()}
        axes = {name: getattr(arguments, name) for name in _AXES}
        request = ReproductionRequest(_list_datasets(arguments.benchmarks, datasets), overrides=overrides, **axes)
        results = read_results(out)
        finished = {(result.subject.model_dump_json(), result.digest, result.shots) for result in results}
        remaining = []
        for planned in plan_runs(request):
            key = planned.subject.model_dump_json(), planned.digest
            if shots := tuple(count for count in planned.shots if (*key, count) not in finished):
                remaining.append(replace(planned, shots=shots))
        if arguments.dry_run:
            for planned in remaining:
                print(f"{planned.name}: {planned.subject.variant}, seed {planned.subject.seed}")
            return
        if remaining:
            from fewshot.cluster.reproduce import run_reproduction

            run_reproduction(remaining, datasets, out, arguments.concurrent)
        else:
            write_tables(out, results)
    print((out / "table.md").read_bytes().decode())
    print(f"Tables: {out / 'table.md'} and {out / 'table.csv'}")
