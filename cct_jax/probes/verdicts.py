"""What an influence matrix says: frame-causal, causal by chunks, or leaking."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from cct_jax._support.errors import require
from cct_jax.metrics.recordings import Recordings
from cct_jax.probes.influence import Matrix


def leak_summary(matrix: Matrix) -> dict[str, Any]:
    """Causal mass is the mean on and below the diagonal, and acausal mass the mean above it.

    Where time is shortened, the diagonal is a staircase; see `chunk_summary`.
    """
    if len(matrix) != matrix.shape[1]:
        return chunk_summary(matrix)
    return _masses(matrix, np.triu(np.ones_like(matrix, bool), 1))


def over_draws(matrices: Sequence[Matrix]) -> dict[str, Any]:
    """The summary of their mean, with 95% t intervals over the draws if there are several."""
    mean, each = np.mean(matrices, axis=0), list(map(leak_summary, matrices))
    found = leak_summary(mean) | {"matrix": mean.tolist(), "draws": each}
    if len(each) == 1:
        return found
    masses = {
        name: np.array([one[name] for one in each]) for name in ("causal_mass", "acausal_mass")
    }
    if found["ratio"] is not None:  # To first order, a ratio of means varies as this does.
        surplus = masses["acausal_mass"] - found["ratio"] * masses["causal_mass"]
        masses["ratio"] = found["ratio"] + surplus / found["causal_mass"]
    intervals = {
        name: Recordings.one_each(len(values)).mean(values)["interval"]
        for name, values in masses.items()
    }
    return found | {
        "intervals": {name: [max(low, 0.0), high] for name, (low, high) in intervals.items()}
    }


def chunk_summary(matrix: Matrix) -> dict[str, Any]:
    """For an encoder, or a whole autoencoder: does an output see past the end of its own chunk?

    Chunks have `chunk` frames, and the first has `first_chunk`: as many, or frame 0 alone.
    """
    outputs, inputs = matrix.shape
    require(outputs <= inputs, f"the matrix has {outputs} outputs for only {inputs} frames")
    found = [
        _by_chunks(matrix, size, first)
        for size in range(1, inputs)
        for first in sorted({1, size})
        if _fits(outputs, inputs, size, first)
    ]
    exact = [each for each in found if (inputs - each["first_chunk"]) % each["chunk"] == 0]
    for each in found:
        # Where the shapes allow other chunks, too long ones would excuse a look ahead.
        is_certain = outputs == inputs or exact == [each] or _sees_to_the_end(matrix, each)
        if each["verdict"] == "frame-causal" and is_certain:
            by_chunks = {"verdict": f"causal by chunks of {each['chunk']}"}
            return each | by_chunks if each["chunk"] > 1 else each
    for each in exact + found:
        if each["verdict"] == "leaks":
            return each
    return _masses(matrix, np.zeros_like(matrix, bool)) | {"chunk": None, "first_chunk": None}


def _fits(outputs: int, inputs: int, size: int, first: int) -> bool:
    if outputs == inputs:  # One chunk of nearly everything would excuse any leak.
        return 2 * size <= inputs
    return bool(_chunk_of(inputs, size, first)[-1] == outputs - 1)


def _chunk_of(frames: int, size: int, first: int) -> Int[np.ndarray, " frames"]:
    return (np.arange(frames) + size - first) // size


def _by_chunks(matrix: Matrix, size: int, first: int) -> dict[str, Any]:
    chunks = _chunk_of(matrix.shape[1], size, first)
    own = chunks if len(matrix) == len(chunks) else np.arange(len(matrix))
    return _masses(matrix, chunks > own[:, None]) | {"chunk": size, "first_chunk": first}


def _sees_to_the_end(matrix: Matrix, chunks: dict[str, Any]) -> bool:
    """One boundary alone would fit some length of chunk wherever it lay."""
    outputs = np.arange(len(matrix) - 1)
    return len(outputs) > 1 and bool(
        matrix[outputs, chunks["first_chunk"] - 1 + chunks["chunk"] * outputs].all()
    )


def _masses(matrix: Matrix, later: Bool[np.ndarray, "output_time input_time"]) -> dict[str, Any]:
    causal = float(matrix[~later].mean())
    acausal = float(matrix[later].mean()) if later.any() else 0.0
    # A model that ignores its input, as a fresh AdaLN-Zero one does, passes any leak test.
    verdict = "leaks" if acausal else "frame-causal" if causal and later.any() else "inconclusive"
    ratio = acausal / causal if causal else None
    return {"causal_mass": causal, "acausal_mass": acausal, "ratio": ratio, "verdict": verdict}
