"""Writes commands.md and api.md from the command-line parsers and the public docstrings."""

import argparse
import inspect
import re
from importlib import import_module
from pathlib import Path

import fewshot
from fewshot.cli import COMMANDS
from fewshot.cli.flags import Parser
from fewshot.config import classifier, schema
from fewshot.config.loading import get_run_fields
from fewshot.methods.registry import BUILTIN_METHODS, get_method_spec

NOTICE = "`docs/build_reference.py` generates this page."
RUN_COMMANDS = ("train", "tune", "reproduce")
COMMAND_SCHEMAS = {
    "fit": [classifier.ClassifierConfig],
    "evaluate": [schema.EvaluationConfig, schema.EvaluateOptions],
}


def format_row(flag: str, description: str | None, default: object = None) -> str:
    """Return a table row. `default` is left out if it is empty."""
    text = " ".join((description or "").split()).replace("|", r"\|")
    suffix = "" if default is None or default is False or default == () else f" Default: `{default}`."
    return f"| `{flag}` | {text.rstrip('.')}.{suffix} |\n"


def format_command(name: str) -> str:
    """Return the section of the command `name`, without the settings that it shares with other runs."""
    parser = Parser()
    import_module(f"fewshot.cli.{name}").add_arguments(parser)
    defaults = {
        key: field.default for group in COMMAND_SCHEMAS.get(name, []) for key, field in group.model_fields.items()
    }
    shared_keys = get_run_fields() if name in RUN_COMMANDS else {}
    rows = [
        format_row(
            action.option_strings[0] if action.option_strings else str(action.metavar),
            action.help,
            defaults.get(action.dest),
        )
        for action in parser._actions
        if not isinstance(action, argparse._HelpAction) and action.dest not in shared_keys
    ]
    note = " It also takes [the settings of a run](#settings-of-a-run)." if shared_keys else ""
    summary = COMMANDS[name][0].upper() + COMMANDS[name][1:]
    return f"## {name}\n\n{summary}.{note}\n\n| Argument | Meaning |\n| --- | --- |\n{''.join(rows)}"


def format_settings() -> str:
    """Return the settings of a run, by the config class that declares them."""
    groups = {
        "Data": schema.DataConfig,
        "Evaluation": schema.EvaluationConfig,
        "Resources": schema.RuntimeConfig,
        "Training": schema.RunConfig,
        "All methods": schema.MethodConfig,
    } | {f"`{name}`": get_method_spec(name).config_class for name in sorted(BUILTIN_METHODS, key="proto".__ne__)}
    sections, remaining = [], get_run_fields()
    for title, group in groups.items():
        fields = {name: remaining.pop(name) for name in group.model_fields if name in remaining}
        rows = [
            format_row(schema.format_flag(name), field.description, None if field.is_required() else field.default)
            for name, field in fields.items()
        ]
        sections.append(f"### {title}\n\n| Flag | Meaning |\n| --- | --- |\n{''.join(rows)}")
    introduction = (
        "Each is a flag, a key of a `--config` file and a Python keyword. A [recipe](training.md#settings) overrides "
        "these defaults, and `--dry-run` prints the result. `selp` also has the settings of `proto`."
    )
    return "\n".join([f"## Settings of a run\n\n{introduction}\n", *sections])


def format_callable(name: str, function: object) -> str:
    """Return the section of `function`, with its `Args:` as a list."""
    parameters = inspect.signature(function, annotation_format=inspect.Format.STRING).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    docstring = re.sub(r"\n {8}", " ", inspect.getdoc(function) or "")
    docstring = re.sub(r"^(Returns|Raises):\n {4}", r"\1: ", docstring.replace("Args:\n", ""), flags=re.M)
    docstring = re.sub(r"^ {4}([\w*, ]+):", r"- `\1`:", docstring, flags=re.M)
    return f"## {name}\n\n```python\n{name}{inspect.Signature(plain)}\n```\n\n{docstring}\n"


def build_pages() -> dict[str, str]:
    """Return the content of each reference page by file name."""
    callables = {
        f"fewshot.{name}": getattr(fewshot, name) for name in ("stage", "train", "tune", "evaluate", "Classifier")
    }
    for name in vars(fewshot.Classifier):
        member = getattr(fewshot.Classifier, name)
        if not name.startswith("_") and inspect.isroutine(member) and not name.endswith("_request"):
            callables[f"Classifier.{name}"] = member
    commands = [f"# Commands and settings\n\n{NOTICE}\n", *map(format_command, COMMANDS), format_settings()]
    api = [f"# API reference\n\n{NOTICE} [The guide](python.md) has an example.\n"]
    api += [format_callable(name, function) for name, function in callables.items()]
    return {"commands.md": "\n".join(commands), "api.md": "\n".join(api)}


if __name__ == "__main__":
    for file_name, content in build_pages().items():
        Path(__file__).with_name(file_name).write_text(content)
