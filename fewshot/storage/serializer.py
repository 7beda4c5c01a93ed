"""Explicit mappings between stored keys and attributes, so that renaming an attribute cannot change a file format."""

from collections.abc import Callable, Collection, Mapping
from typing import Any


class FormatError(ValueError):
    """Stored data does not match its format."""


def validate_keys(stored: Any, required: Collection[str], optional: Collection[str] = ()) -> None:
    """Raise `FormatError` unless `stored` is a mapping with every `required` key and no unknown key."""
    if not isinstance(stored, Mapping):
        raise FormatError(f"expected an object with the keys {sorted(required)}")
    if unknown_keys := stored.keys() - {*required, *optional}:
        raise FormatError(f"unknown key {min(unknown_keys)!r}")
    if missing_keys := set(required) - stored.keys():
        raise FormatError(f"missing key {min(missing_keys)!r}")


class Serializer[T]:
    """Converts between an object and its stored form.

    `keys` are stored keys that equal their attributes' names. Each keyword is a stored key too. Its value is the
    attribute's name, or a pair of that name and the serializer of a nested value, which may be a list or None.
    """

    def __init__(
        self, factory: Callable[..., T], /, *keys: str, **attributes: str | tuple[str, Serializer[Any]]
    ) -> None:
        attributes = {key: key for key in keys} | attributes
        self.factory = factory
        self.attributes = {key: (spec, None) if isinstance(spec, str) else spec for key, spec in attributes.items()}

    def serialize(self, instance: T) -> dict[str, Any]:
        return {
            key: _convert_nested(getattr(instance, name), nested.serialize if nested else None)
            for key, (name, nested) in self.attributes.items()
        }

    def deserialize(self, stored: Any) -> T:
        validate_keys(stored, self.attributes)
        arguments = {
            name: _convert_nested(stored[key], nested.deserialize if nested else None)
            for key, (name, nested) in self.attributes.items()
        }
        return self.factory(**arguments)


def _convert_nested(value: Any, convert: Callable[[Any], Any] | None) -> Any:
    if convert is None or value is None:
        return value
    return [_convert_nested(item, convert) for item in value] if isinstance(value, list) else convert(value)
