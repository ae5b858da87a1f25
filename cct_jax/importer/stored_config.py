"""Reads the config that a checkpoint stores beside its tensors, running nothing from the file."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors

from cct_jax._support.tensor_files import Inert, reading, unpickle

MAX_DEPTH = 8  # stored objects may refer to each other in circles


def read_hyperparameters(path: Path) -> dict[str, Any]:
    """Lightning's `hyper_parameters`, or a safetensors file's metadata, as nested plain values."""
    with reading(path):
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "numpy") as stored:
                return {key: _from_text(text) for key, text in (stored.metadata() or {}).items()}
        top = _members(unpickle(path)[0])
        return _plain({key: top[key] for key in top if str(key).endswith("hyper_parameters")})


def _from_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def _members(node: Any) -> dict:
    """Of a dictionary, an OmegaConf config, or an object such as a Namespace."""
    if not isinstance(node, Inert):
        return node if isinstance(node, dict) else {}
    state = node.state if isinstance(node.state, dict) else {}
    return node.entries or _members(state.get("_content", state))


def _plain(node: Any, depth: int = 0) -> Any:
    """None for whatever is neither a section nor a number or text."""
    if isinstance(node, int | float | str):
        return node
    if depth > MAX_DEPTH:
        return None
    members = _members(node)
    if "_val" not in members:
        public = (key for key in members if isinstance(key, str) and not key.startswith("_"))
        return {key: _plain(members[key], depth + 1) for key in public}
    # An OmegaConf value, which may refer to another as "${dataset.n_frames}".
    value = members["_val"]
    if not (isinstance(value, str) and ("${" in value or value == "???")):
        return _plain(value, depth + 1)
    if not (link := re.fullmatch(r"\$\{([\w.]+)\}", value)):
        return None
    for _ in range(MAX_DEPTH):
        node = node.state.get("_parent") or node
    for key in link[1].split("."):
        node = _members(node).get(key)
    return _plain(node, depth + 1)
