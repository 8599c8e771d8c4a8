"""Configs as flat mappings from dotted keys to values, in which form they are merged and compared."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any, TypeVar

import yaml  # type: ignore[import-untyped]

from flashgpt.errors import UserError

Values = dict[str, Any]
Schema = TypeVar("Schema")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Values:
    flat: Values = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def build(schema: type[Schema], values: Values, prefix: str = "") -> Schema:
    """An instance of the dataclass `schema`, checked. Keys that `values` lacks take the schema's defaults."""
    arguments = {}
    for field in fields(schema):  # type: ignore[arg-type]
        key = prefix + field.name
        if isinstance(field.type, type) and is_dataclass(field.type):
            arguments[field.name] = build(field.type, values, f"{key}.")
        elif key in values:
            arguments[field.name] = values[key]
    try:
        return schema(**arguments)
    except ValueError as error:
        raise UserError(str(error)) from error


def keys_of(schema: Any) -> Iterator[str]:
    for field in fields(schema):
        if is_dataclass(field.type):
            yield from (f"{field.name}.{key}" for key in keys_of(field.type))
        else:
            yield field.name


def differences(before: Values, after: Values) -> dict[str, str]:
    """A phrase for each key whose value has changed."""
    return {key: f"{key} was {before[key]} and is now {after[key]}" for key in before if before[key] != after[key]}


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
