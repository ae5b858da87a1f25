"""Reads a config file, and `--config.KEY=VALUE` flags, into plain values."""

import runpy
from importlib import resources
from pathlib import Path
from typing import Any

from cct_jax.errors import InputError, require


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(resources.files("cct_jax.configs")))
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def read_config(name: str) -> dict[str, Any]:
    """The values of a Python file with `get_config()`, or of the shipped config of that name."""
    shipped = shipped_configs()
    path = Path(name) if Path(name).is_file() else shipped.get(name.removesuffix(".py"))
    if path is None:
        raise InputError(f"{name} is neither a file nor a shipped config ({', '.join(shipped)})")
    require(
        path.suffix == ".py", f"{path} is not a Python file; --workdir alone reuses a run's config"
    )
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} defines no get_config()")
    return get_config().to_dict()


def parse_overrides(flags: list[str]) -> dict[str, str]:
    """`--config.a.b=1` or `--config.a.b 1` as {"a.b": "1"}."""
    overrides, remaining = {}, iter(flags)
    for flag in remaining:
        require(flag.startswith("--config."), f"unknown argument {flag}; see --help")
        key, equals, value = flag.removeprefix("--config.").partition("=")
        overrides[key] = value if equals else next(remaining, "--")
        require(equals or not overrides[key].startswith("--"), f"{flag} needs a value")
    return overrides
