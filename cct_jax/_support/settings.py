"""Builds frozen dataclasses from plain values, naming the key of anything that does not fit."""

import ast
import contextlib
import dataclasses
import difflib
import math
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from cct_jax._support.errors import InputError, require

Settings = TypeVar("Settings")


def build(kind: type[Settings], values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Nested values to `kind`. Text from a command line is read as its field's type."""
    types = typing.get_type_hints(kind)
    for name in values.keys() - types.keys():
        close = difflib.get_close_matches(name, types, n=1)
        hint = f"did you mean {prefix}{close[0]}?" if close else f"known: {', '.join(types)}"
        raise InputError(f"unknown config key {prefix}{name}; {hint}")
    return kind(**{name: convert(types[name], v, prefix + name) for name, v in values.items()})


def merge(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested `values` with dotted keys, such as `train.steps`, set."""
    merged = dict(values)
    for key, value in changes.items():
        head, _, rest = key.partition(".")
        if rest:
            section = merged.get(head, {})
            require(isinstance(section, Mapping), f"unknown config key {key}")
            value = merge(section, {rest: value})
        merged[head] = value
    return merged


def replace(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A validated copy of `settings` with dotted keys changed."""
    return build(type(settings), merge(as_dict(settings), changes))


def as_dict(settings: Any) -> dict[str, Any]:
    return dataclasses.asdict(settings)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def convert(kind: Any, value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(kind):
        require(isinstance(value, Mapping), f"{key} is a section; set one of its keys")
        return build(typing.cast(type, kind), value, f"{key}.")
    if typing.get_origin(kind) is tuple:
        if isinstance(value, str):
            value = [item.strip(" '\"") for item in value.strip("()[] ").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(typing.get_args(kind)[0], item, key) for item in items)
    if kind is str and isinstance(value, PurePath):
        return str(value)
    if kind in (bool, int, float):
        value = _number(kind, value)
    if kind in (bool, int, float, str):
        fits = type(value) is kind and (kind is not float or math.isfinite(value))
        require(fits, f"{key} is {value!r}; it must be of type {kind.__name__}")
    return value


def _number(kind: type, value: Any) -> Any:
    """`value` as `kind` where nothing is lost, and otherwise unchanged."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize())
    if isinstance(value, str) or (isinstance(value, bool) and kind is not bool):
        return value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if kind(value) == value:
            return kind(value)
    return value
