"""Five measures of temporal consistency over per-frame features; each gives one value a clip."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from cct_jax._support.errors import require

Frames = Real[ArrayLike, "*clips time dim"]
Target = Real[ArrayLike, "*_clips _time _dim"]  # `trajectory` names a wrong shape
PerClip = Float[Array, "*clips"]

# The gain compares thirds of the adjacent pairs, so it needs three pairs.
MIN_FRAMES = 4


def unit(vectors: Real[ArrayLike, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Scales to length 1. A zero vector stays zero, so its cosine with anything is 0."""
    vectors = jnp.asarray(vectors, jnp.float32)
    length = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / jnp.where(length == 0, 1, length)


def cosine(
    a: Real[ArrayLike, "*#batch dim"], b: Real[ArrayLike, "*#batch dim"]
) -> Float[Array, "*batch"]:
    return (unit(a) * unit(b)).sum(-1)


def adjacent_similarity(frames: Frames) -> Float[Array, "*clips time-1"]:
    frames = _frames(frames, 2, "consistency")
    return cosine(frames[..., :-1, :], frames[..., 1:, :])


def identity_profile(
    frames: Frames, reference: Real[ArrayLike, "*clips dim"]
) -> Float[Array, "*clips time"]:
    return cosine(_frames(frames, 1, "identity"), jnp.asarray(reference)[..., None, :])


def consistency(frames: Frames) -> PerClip:
    """Mean cosine between adjacent frames. A frozen clip scores the best value, 1."""
    return adjacent_similarity(frames).mean(-1)


def identity(frames: Frames, reference: Real[ArrayLike, "*clips dim"]) -> PerClip:
    """Mean cosine between each frame and the clip's reference vector."""
    return identity_profile(frames, reference).mean(-1)


def smoothness(frames: Frames) -> PerClip:
    """Mean length of the second difference; lower is smoother, and a frozen clip scores 0.

    It grows with the features' scale. Pass `unit(frames)` to compare across models.
    """
    second_difference = jnp.diff(_frames(frames, 3, "smoothness"), n=2, axis=-2)
    return jnp.linalg.norm(second_difference, axis=-1).mean(-1)


def trajectory(frames: Frames, target: Target) -> PerClip:
    """Mean cosine between each frame and the target's frame at the same time."""
    frames, target = _frames(frames, 1, "trajectory"), jnp.asarray(target)
    require(
        frames.shape[-2:] == target.shape[-2:],
        f"trajectory needs a target shaped like the frames, {frames.shape}; got {target.shape}",
    )
    return cosine(frames, target).mean(-1)


def gain(frames: Frames) -> PerClip:
    """Consistency over the last third of the adjacent pairs, minus that over the first third."""
    similarity = adjacent_similarity(_frames(frames, MIN_FRAMES, "gain"))
    third = similarity.shape[-1] // 3
    return similarity[..., -third:].mean(-1) - similarity[..., :third].mean(-1)


def all_metrics(
    frames: Frames, reference: Real[ArrayLike, "*clips dim"], target: Target
) -> dict[str, PerClip]:
    return {
        "consistency": consistency(frames),
        "identity": identity(frames, reference),
        "smoothness": smoothness(frames),
        "trajectory": trajectory(frames, target),
        "gain": gain(frames),
    }


def _frames(frames: Frames, at_least: int, metric: str) -> Float[Array, "*clips time dim"]:
    frames = jnp.asarray(frames, jnp.float32)
    require(
        frames.ndim >= 2 and frames.shape[-2] >= at_least,
        f"{metric} needs [..., time, dim] features of {at_least} or more frames; "
        f"got shape {frames.shape}",
    )
    return frames
