"""Maps a method's name to its config and its model class. The name `package.module:Class` is a user's own method."""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from fewshot.errors import UserError, format_suggestion

if TYPE_CHECKING:
    from fewshot.config.schema import MethodConfig
    from fewshot.encoders.backbone import Backbone
    from fewshot.methods.base import Method

BUILTIN_METHODS = ("selp", "pgca", "proto")


@dataclass(frozen=True)
class MethodSpec:
    config_class: type[MethodConfig]
    class_path: str  # module:Class, imported on first use, so that `--help` does not import PyTorch


_SPECS: dict[str, MethodSpec] = {}


def register_method(name: str, config_class: type[MethodConfig], class_path: str) -> None:
    """Register the built-in method `name`, whose model class is at `class_path`."""
    _SPECS[name] = MethodSpec(config_class, class_path)


def import_method(name: str | None) -> None:
    """Import the module of the external method `name`. Pass only a name that the user gave, never a stored one."""
    module_name, separator, _ = (name or "").partition(":")
    if not separator:
        return
    if (working_directory := str(Path.cwd())) not in sys.path:  # a console script lacks it
        sys.path.append(working_directory)
    try:
        import_module(module_name)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"Cannot import --method {name!r}: {error}. Put the module on PYTHONPATH.") from None


def get_method_spec(name: str) -> MethodSpec:
    """Return the method `name`. This imports no external module, so it is safe for a name from a stored model."""
    for builtin_name in BUILTIN_METHODS:
        import_module(f"fewshot.methods.{builtin_name}.config")
    if name in _SPECS:
        return _SPECS[name]
    module_name, separator, class_name = name.partition(":")
    if not separator:
        raise UserError(f"There is no method {name!r}. {format_suggestion(name, BUILTIN_METHODS)}")
    if module_name not in sys.modules:
        raise UserError(
            f"The model needs the external method {name!r}, and loading a model imports no code. If you trust that "
            f"module, pass --method {name}, or import {module_name} in Python."
        )
    from fewshot.methods.base import Method

    model_class = vars(sys.modules[module_name]).get(class_name)
    if not (isinstance(model_class, type) and issubclass(model_class, Method)):
        raise UserError(f"--method {name!r}: {module_name} has no subclass of Method named {class_name!r}.")
    builtin_configs = {spec.class_path: spec.config_class for spec in _SPECS.values()}
    for base in model_class.__mro__:
        if config_class := vars(base).get("config_class") or builtin_configs.get(f"{base.__module__}:{base.__name__}"):
            return MethodSpec(config_class, name)
    raise UserError(f"--method {name!r} has no config_class. Set it to a subclass of MethodConfig.")


def build_method(config: MethodConfig, backbone: Backbone) -> Method:
    """Return the model that `config` describes, on `backbone`."""
    module_name, _, class_name = get_method_spec(config.method).class_path.partition(":")
    method: Method = getattr(import_module(module_name), class_name)(config, backbone)
    method.validate_max_length()
    return method
