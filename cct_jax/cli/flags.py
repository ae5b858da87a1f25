"""The `--config.KEY=VALUE` flags that every command takes."""

from cct_jax._support.errors import require


def parse_overrides(flags: list[str]) -> dict[str, str]:
    """`--config.a.b=1` or `--config.a.b 1` as {"a.b": "1"}."""
    overrides, remaining = {}, iter(flags)
    for flag in remaining:
        require(flag.startswith("--config."), f"unknown argument {flag}; see --help")
        key, equals, value = flag.removeprefix("--config.").partition("=")
        overrides[key] = value if equals else next(remaining, "--")
        require(equals or not overrides[key].startswith("--"), f"{flag} needs a value")
    return overrides
