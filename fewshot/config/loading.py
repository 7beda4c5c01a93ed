"""Reads config files, and resolves settings: a recipe's defaults, then the file, then flags or keywords."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fewshot.config.schema import EvaluationConfig, MethodConfig, RunConfig, format_flag, validate_config
from fewshot.errors import UserError, format_suggestion
from fewshot.methods.registry import BUILTIN_METHODS, get_method_spec, import_method
from fewshot.storage import Location, Uri, parse_uri


def _create_strict_loader(base: Any) -> Any:
    class Loader(base):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value]
            if duplicate := next((key for key in keys if keys.count(key) > 1), None):
                raise yaml.YAMLError(f"{duplicate!r} is given twice")  # PyYAML would silently keep the last
            return super().construct_mapping(node, deep)

    return Loader


def read_mapping(uri: Uri, *, as_typed: bool = False) -> dict[Any, Any]:
    """Return the YAML or JSON mapping at `uri`. With `as_typed`, scalars such as `007` and `no` stay strings."""
    location = parse_uri(uri)
    content = location.read_bytes()
    try:
        if location.name.lower().endswith(".json"):
            mapping = location.read_json()  # JSON may be indented with tabs, and YAML may not
        else:
            mapping = yaml.load(content, _create_strict_loader(yaml.BaseLoader if as_typed else yaml.SafeLoader)) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{location} is not valid YAML: {' '.join(str(error).split())[:200]}.") from None
    if not isinstance(mapping, dict):
        raise UserError(f"{location} must contain a mapping, with lines of `name: value`.")
    return mapping


def normalize_key(key: object) -> str:
    """Return the setting's name for a `key` of a user's file, which may have capitals and hyphens."""
    return str(key).lower().replace("-", "_")


def _convert_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_convert_paths, value))
    return str(value) if isinstance(value, os.PathLike | Location) else value


def load_overrides(config_file: Uri | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in `config_file`, overridden by those of `keywords` that are not None."""
    overrides = {normalize_key(key): value for key, value in read_mapping(config_file).items()} if config_file else {}
    return overrides | {key: _convert_paths(value) for key, value in keywords.items() if value is not None}


def get_run_fields(*methods: str) -> dict[str, FieldInfo]:
    """Return every setting of a run, with those of the built-in methods and of the external `methods`."""
    for method in methods:
        import_method(method)
    method_groups = [get_method_spec(name).config_class for name in (*BUILTIN_METHODS, *methods)]
    groups: list[type[BaseModel]] = [MethodConfig, RunConfig, *method_groups]
    fields = {name: field for group in groups for name, field in group.model_fields.items()}
    return {name: field for name, field in fields.items() if name not in ("model", "explicit_keys")}


def validate_setting_names(names: Iterable[str], known_names: Collection[str]) -> None:
    """Raise `UserError` for the first of `names` that is not among `known_names`."""
    for name in names:
        if name not in known_names:
            raise UserError(f"There is no setting {name!r}. {format_suggestion(name, known_names)}")


def build_method_config(values: Mapping[str, Any]) -> MethodConfig:
    """Return the config of the method that `values` name, from those of them that it has."""
    return validate_config(get_method_spec(values["method"]).config_class, values)


def resolve_config(overrides: Mapping[str, Any]) -> RunConfig:
    """Return the recipe's defaults with the user's `overrides` applied. A run calls this once."""
    method, recipe = str(overrides.get("method", "selp")), str(overrides.get("recipe", "fast"))
    validate_setting_names(overrides, get_run_fields(method))
    config_class, evaluation = get_method_spec(method).config_class, validate_config(EvaluationConfig, overrides)
    for name in overrides.keys() - {*config_class.model_fields, *RunConfig.model_fields}:
        raise UserError(f"The method {method} does not use {format_flag(name)}. Leave it out, or change --method.")
    recipes = config_class.get_recipes(evaluation.ways, evaluation.shots)
    if recipe not in recipes:
        raise UserError(f"There is no recipe {recipe!r}. {format_suggestion(recipe, recipes)}")
    values = {"method": method} | recipes[recipe] | dict(overrides)
    return validate_config(RunConfig, values | {"model": build_method_config(values), "explicit_keys": set(overrides)})
