"""Tells whether a module in memory is still what its file makes it.

A change that lives only in memory reaches no other process and no key, so it would label one
method with the name of another.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from cct_jax._support.errors import require

ModuleState = dict[str, Any]  # by dotted name, a description of each value that compares by content
MAX_DEPTH = 6


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == "cct_jax"


@contextlib.contextmanager
def refused(culprit: str) -> Iterator[None]:
    """Raises if the code that runs inside changes cct_jax's modules, classes or tables."""
    before = {module.__name__: state_of(module) for module in _our_modules()}
    yield
    require_none(culprit, before)


def require_none(culprit: str, before: Mapping[str, ModuleState] = {}) -> None:
    """Compares each of cct_jax's modules with its state `before`, or else with its file."""
    for module in _our_modules():
        written = before.get(module.__name__) or state_as_written(module)
        changed = changes(written, state_of(module))
        require(
            not changed,
            f"{culprit} changes {', '.join(changed[:3])} in memory. A study's workers and later "
            "commands would run without that change. Write it as a part of your own, such as "
            "scheme.objective=my_parts:MyObjective; see docs/extending.md",
        )


def state_of(module: ModuleType) -> ModuleState:
    state, members = {}, _members(module.__name__, module)
    assigned = set()
    for name, value in members:
        state[name] = _describe(value, MAX_DEPTH)
        if inspect.isclass(value) and value.__module__ == module.__name__:
            members += [pair for pair in _members(name, value) if not inspect.isclass(pair[1])]
        if inspect.isfunction(value) and value.__globals__ is vars(module):
            assigned |= _globals_assigned(value.__code__)
    # What the module's own functions assign is theirs to change.
    return state | {f"{module.__name__}.{name}": None for name in assigned}


def state_as_written(module: ModuleType) -> ModuleState:
    """Runs the file again, apart. One that cannot run twice gives nothing to compare with."""
    spec = module.__spec__
    with contextlib.suppress(Exception):
        if spec and spec.loader and spec.has_location:
            fresh = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(fresh)
            return state_of(fresh)
    return {}


def changes(written: ModuleState, now: ModuleState) -> list[str]:
    """What starts as None or empty is a cache, and may fill."""
    changed = [name for name, value in written.items() if value and now.get(name) != value]
    classes = {name for name, value in written.items() if value and value[0] == "class"}
    overrides = (
        name for name in now.keys() - written.keys() if now[name] and now[name][0] == "def"
    )
    return changed + sorted(name for name in overrides if name.rpartition(".")[0] in classes)


def _our_modules() -> list[ModuleType]:
    return [module for name, module in list(sys.modules.items()) if is_ours(name) and module]


def _members(prefix: str, owner: Any) -> list[tuple[str, Any]]:
    return [
        (f"{prefix}.{name}", value)
        for name, value in list(vars(owner).items())
        if not name.startswith("__") or inspect.isfunction(value)
    ]


def _describe(value: Any, depth: int) -> Any:
    def each(values: Any) -> list[Any]:
        return [_describe(item, depth - 1) for item in values]

    if value is None or depth == 0:
        return None
    if isinstance(value, bool | int | float | complex | str | bytes):
        return "value", repr(value)
    if isinstance(value, tuple | list | dict | set | frozenset):
        items = each(value.items() if isinstance(value, dict) else value)
        ordered = sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        return ("items", ordered) if items else None
    if isinstance(value, CodeType):
        return "code", value.co_code, value.co_names, each(value.co_consts)
    if inspect.isclass(value):
        return "class", value.__module__, value.__qualname__
    if inspect.ismodule(value):
        return "module", value.__name__
    if isinstance(value, property | functools.cached_property | functools.partial):
        inside = ("fget", "func", "args", "keywords")
        return "bound", each(getattr(value, name, None) for name in inside)
    wrapped = getattr(value, "__wrapped__", None) if hasattr(type(value), "__get__") else None
    if inspect.isfunction(value):
        code, home = value.__code__, value.__globals__.get("__name__")
        constants = [None if c is value.__doc__ else c for c in code.co_consts]
        rest = [*constants, value.__defaults__, value.__kwdefaults__, wrapped]
        return "def", home, code.co_code, code.co_names, each(rest)
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return "instance", each([type(value), *(getattr(value, f.name, None) for f in fields)])
    if hasattr(type(value), "tobytes") and hasattr(type(value), "shape"):
        return "array", hashlib.sha256(value.tobytes()).hexdigest()
    return "object", each([type(value), wrapped])


@functools.lru_cache(4096)
def _globals_assigned(code: CodeType) -> set[str]:
    if dis.opmap["STORE_GLOBAL"] not in code.co_code[::2]:
        return set()
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}
