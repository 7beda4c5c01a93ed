"""A search space: a config file in which some values are a grid, a choice or a range."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fewshot.config.loading import get_run_fields, load_overrides, resolve_config, validate_setting_names
from fewshot.config.schema import (
    LIST_SETTINGS,
    EvaluationConfig,
    RunConfig,
    RuntimeConfig,
    TrainingDataConfig,
    format_flag,
)
from fewshot.errors import UserError
from fewshot.methods.registry import import_method
from fewshot.storage import Uri
from fewshot.storage.serializer import Serializer

log = logging.getLogger(__name__)

_EVALUATION_KEYS = {*TrainingDataConfig.model_fields, *EvaluationConfig.model_fields, "valid_rows"}
_DEFAULT_TRIALS = 12
_MAX_TRIALS = 10_000


@dataclass(frozen=True)
class Dimension:
    kind: Literal["grid", "choice", "range"]
    values: list[Any]  # [low, high] for a range
    log: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.values[0], int)

    def encode(self, value: Any) -> Any:
        """Return `value` for a range and its index otherwise, or None if it is outside this dimension."""
        if self.kind != "range":
            return self.values.index(value) if value in self.values else None
        return value if isinstance(value, int | float) and self.values[0] <= value <= self.values[1] else None

    def get_points(self, count: int) -> list[Any]:
        """Return the listed values, or `count` evenly spaced values of a range."""
        if self.kind != "range":
            return self.values
        low, high = self.values
        points = np.geomspace(low, high, count) if self.log else np.linspace(low, high, count)
        return sorted({round(point) if self.is_integer else float(f"{point:.3g}") for point in points.tolist()})


DIMENSION = Serializer(Dimension, "kind", "values", "log")


def _parse_dimension(name: str, entry: Any, annotation: Any) -> Dimension:
    if name in _EVALUATION_KEYS or name in RuntimeConfig.model_fields:
        reason = "trials must be ranked on the same episodes" if name in _EVALUATION_KEYS else "it changes no result"
        raise UserError(f"{name} cannot be searched, since {reason}. Set it to one value.")
    options: dict[Any, Any] = {"grid": entry} if isinstance(entry, list) else dict(entry)
    is_log = bool(options.pop("log", False))
    kind, values = next(iter(options.items()), (None, None))
    if len(options) != 1 or kind not in ("grid", "choice", "range") or not isinstance(values, list) or not values:
        raise UserError(f"{name} must be {{grid: [...]}}, {{choice: [...]}} or {{range: [LOW, HIGH]}}; got {entry}.")
    if kind != "range":
        if is_log:
            raise UserError(f"{name}: `log` applies only to a range. Remove it.")
        return Dimension(kind, [value for index, value in enumerate(values) if value not in values[:index]])
    number_type = int if annotation is int else float
    try:
        low, high = (number_type(str(value)) for value in values)
    except ValueError:
        low = high = 0
    if not low < high or (is_log and low <= 0):
        condition = f"{number_type.__name__} values with {'0 < ' if is_log else ''}low < high"
        raise UserError(f"{name}: range must be [low, high], two {condition}; got {values}.")
    return Dimension("range", [low, high], is_log)


@dataclass(frozen=True)
class SearchSpace:
    config: RunConfig  # of the default trial
    dimensions: dict[str, Dimension]
    trial_count: int | None = None

    @classmethod
    def read(cls, uri: Uri, overrides: Mapping[str, Any]) -> SearchSpace:
        """Read the space at `uri`, and resolve its fixed settings. `overrides` replace even a searched setting."""
        entries = load_overrides(uri, {})
        trial_count = entries.pop("trials", None)
        if trial_count is not None and not (isinstance(trial_count, int) and trial_count > 0):
            raise UserError(f"`trials` in {uri} must be a positive integer; got {trial_count!r}.")
        methods = [method for method in (entries.get("method"), overrides.get("method")) if isinstance(method, str)]
        fields, fixed_settings, dimensions = get_run_fields(*methods), {}, {}
        validate_setting_names(entries, fields)
        for name, value in entries.items():
            is_list_value = name in LIST_SETTINGS and isinstance(value, list) and list not in map(type, value)
            if is_list_value or not isinstance(value, list | dict):
                fixed_settings[name] = value
            elif name in overrides:
                log.info("%s is set, so it is not searched.", format_flag(name))
            else:
                dimensions[name] = _parse_dimension(name, value, fields[name].annotation)
        if not dimensions:
            raise UserError(f"{uri} has nothing to search. Give a setting a grid, a choice or a range.")
        space = cls(resolve_config(fixed_settings | dict(overrides)), dimensions, trial_count)
        for method in space.methods:
            import_method(method)
        return space

    @property
    def methods(self) -> list[str]:
        """The searched values of `method`."""
        return list(map(str, self.dimensions["method"].values)) if "method" in self.dimensions else []

    def derive_config(self, settings: Mapping[str, Any]) -> RunConfig:
        """Return the config of a trial with the searched `settings`."""
        values, explicit_keys = self.config.to_flat_dict(), self.config.explicit_keys
        if settings.keys() <= values.keys() - {"method", "recipe"}:
            return self.config.replace(**settings, explicit_keys=explicit_keys | settings.keys())
        # Another method or recipe has other defaults.
        return resolve_config({name: values.get(name) for name in explicit_keys} | dict(settings))

    def normalize(self, settings: Mapping[str, Any]) -> object:
        """Return a value that is equal for equivalent `settings`, such as 2e-5 as a string and as a number."""
        try:
            return self.derive_config(settings)
        except UserError:
            return settings

    def count_trials(self, requested_count: int | None) -> int:
        """Return the maximum number of trials, the default one included: `requested_count`, or enough for the grids."""
        grid_sizes = [len(dimension.values) for dimension in self.dimensions.values() if dimension.kind == "grid"]
        default_count = max(math.prod(grid_sizes) + 1, _DEFAULT_TRIALS if len(grid_sizes) < len(self.dimensions) else 0)
        count = requested_count or self.trial_count or default_count
        if max(count, math.prod(grid_sizes)) > _MAX_TRIALS:
            raise UserError(f"A sweep has at most {_MAX_TRIALS:,} trials and grid points. Use ranges or choices.")
        return count

    def build_scoring_grid(self, config: RunConfig) -> dict[str, list[Any]]:
        """Return the searched settings of `config`'s method that need no retraining, with validated values to try."""
        names = [name for name in self.dimensions if name in config.model.inference_keys]
        grid = {name: self.dimensions[name].get_points(11 if len(names) == 1 else 4) for name in names}
        return {name: [getattr(config.replace(**{name: value}).model, name) for value in grid[name]] for name in grid}
