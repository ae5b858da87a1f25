"""The settings that a checkpoint's tensors cannot tell, from the config that it may have stored."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from cct_jax._support.errors import InputError, require
from cct_jax.importer.stored_config import read_hyperparameters

# Our name for each of the reference's, in its algorithm's config or in its dataset's.
NAMES = {
    "n_frames": "data.window",
    "context_frames": "data.context",
    "context_length": "data.context",
    "frame_skip": "data.frame_skip",
    "resolution": "data.resolution",
    "causal": "model.causal",
    "use_linear_attn": "model.unet.linear_attention",
}
# The reference's frame skip is ours for both of its datasets, and these are not.
NEEDED = ("data.window", "data.context", "data.resolution")
ONLY = {"frame_stack": 1, "objective": "pred_v"}  # what our U-Net and sampler can stand for
REFERENCE = (
    "The reference's own configs have window 16, context 2, frame skip 2 and resolution 64 for "
    "DMLab, and 10, 2, 2 and 128 for Minecraft"
)


def stored_settings(source: Path, given: Collection[str], has_schedule: bool) -> dict[str, Any]:
    """Those that are not `given`. Raises if one is needed and the file does not settle it."""
    found: dict[str, set] = defaultdict(set)
    for name, value in _leaves(read_hyperparameters(source)):
        found[NAMES.get(name, name)].add(value)
    assumed = has_schedule or "diffusion.alpha_bar" in given
    for name, value in (ONLY if assumed else ONLY | {"beta_schedule": "cosine"}).items():
        for other in found[name] - {value}:
            raise InputError(f"{source} has {name}={other}, and can be imported only with {value}")

    wanted = [key for key in dict.fromkeys(NAMES.values()) if key not in given]
    unsettled = [k for k in wanted if len(found[k]) > 1 or (k in NEEDED and not found[k])]
    flags = " ".join(
        f"--config.{key}={'|'.join(sorted(map(str, found[key]))) or 'N'}" for key in unsettled
    )
    require(not unsettled, f"{source} does not say how it was trained; give {flags}. {REFERENCE}")
    return {key: found[key].pop() for key in wanted if found[key]}


def _leaves(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif isinstance(value, int | float | str):
            yield name.rpartition(".")[2], value
