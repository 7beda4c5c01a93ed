"""The argument parser, flags generated from the config schema, and flags that several commands share."""

import argparse
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from fewshot.config.loading import get_run_fields, load_overrides
from fewshot.config.schema import LIST_SETTINGS, format_flag
from fewshot.errors import UserError, format_suggestion

_METAVARS = {"without": "PART", "text_column": "COLUMN"}


class _StoreOnce(argparse.Action):
    """argparse's default action keeps only the last value of a repeated flag."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if (first_value := parser.stored_values.setdefault(self.dest, values)) != values:
            raise UserError(f"{option_string} takes one value; got {first_value!r} and {values!r}. Pass it once.")
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, argv: Sequence[str] = (), **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.argv = argv  # which flags exist can depend on --method
        self.stored_values: dict[str, Any] = {}
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        for argument in args or []:  # argparse would report a missing required flag instead of the typo
            name = argument.partition("=")[0]
            if argument == "--":
                break
            if name.startswith("--") and " " not in name and name not in self._option_string_actions:
                raise UserError(f"There is no setting {name}. {format_suggestion(name, self._option_string_actions)}")
        return super().parse_args(args, namespace)


def add_reader_arguments(parser: argparse.ArgumentParser, *, has_positionals: bool = False) -> None:
    """Add the flags of every command that reads users' files."""
    options: dict[str, Any] = {"action": "append"} if has_positionals else {"nargs": "+", "action": "extend"}
    parser.add_argument("--text-column", metavar="NAME", help="The column of texts. Several are joined.", **options)
    parser.add_argument("--encoding", metavar="NAME", help="For text that is not UTF-8, UTF-16 or Windows-1252.")


def create_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least {minimum}")
        return int(text)

    return parse


def add_settings(parser: argparse.ArgumentParser, fields: Mapping[str, FieldInfo]) -> None:
    """Add a flag for each of `fields`. Values stay strings, which the schema converts as it does a file's."""
    for name, field in fields.items():
        options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if name in LIST_SETTINGS:
            options |= {"nargs": "+", "action": "extend", "metavar": _METAVARS.get(name, "URI")}
        elif field.annotation in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(format_flag(name), default=argparse.SUPPRESS, help=field.description, **options)


def add_run_settings(parser: Parser, excluded_names: Collection[str] = ()) -> None:
    """Add `--config` and a flag for each setting of a run, including those of the external methods in `parser.argv`."""
    scanner = Parser(add_help=False, prog=parser.prog)
    scanner.add_argument("--method", nargs="*", action="extend", default=[])
    scanner.add_argument("--config")
    known, _ = scanner.parse_known_args(parser.argv)
    methods = known.method or [str(load_overrides(known.config, {}).get("method", "selp"))]
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags override it.")
    add_settings(
        parser, {name: field for name, field in get_run_fields(*methods).items() if name not in excluded_names}
    )
