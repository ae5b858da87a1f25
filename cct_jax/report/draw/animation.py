"""Clips side by side in one animated image, so that they play in step in any browser."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageColor

from cct_jax._support import files
from cct_jax.workdir import records

TILE = 96
GAP = 4
MAX_FRAMES = 512
MILLISECONDS_PER_FRAME = 100
CONTEXT_COLOUR, GENERATED_COLOUR = "#e69f00", "#0072b2"

Clip = UInt8[np.ndarray, "time height width 3"]


def load_clips(rollout: Path, indices: Iterable[int]) -> tuple[list[Clip], list[Clip]]:
    """The real and the generated clip, for each of `indices` at which both are whole."""
    path = rollout / "rollout.json"
    kept = records.manifest(path, records.read_if_whole(path, "rollout") or {})
    real, generated = [], []
    for index in indices:
        pair = [rollout / kind / f"{index:05d}.npy" for kind in ("real", "generated")]
        if all(file in kept and records.is_whole(file, kept[file]) for file in pair):
            real.append(np.load(pair[0], "r"))
            generated.append(np.load(pair[1], "r"))
    return real, generated


def save_animation(rows: Sequence[Sequence[Clip]], context: int, path: Path) -> None:
    """Writes a WebP of a grid of clips over a progress bar, which is orange during the context.

    A clip that is shorter than the others leaves its tile blank once it has ended.
    """
    length = min(MAX_FRAMES, max(len(clip) for row in rows for clip in row))
    pitch = TILE + GAP
    width, height = max(map(len, rows)) * pitch - GAP, len(rows) * pitch + GAP
    pictures = []
    for time in range(length):
        picture = Image.new("RGB", (width, height), "white")
        for y, row in enumerate(rows):
            for x, clip in enumerate(row):
                if time < len(clip):
                    picture.paste(_tile(clip[time]), (x * pitch, y * pitch))
        for colour, frames in ((GENERATED_COLOUR, length), (CONTEXT_COLOUR, context)):
            right = round(width * min(time + 1, frames) / length)
            picture.paste(ImageColor.getrgb(colour), (0, height - GAP, right, height))
        pictures.append(picture)
    with files.atomic_path(path) as scratch:
        options = {"duration": MILLISECONDS_PER_FRAME, "quality": 85, "method": 0}
        pictures[0].save(scratch, "WEBP", save_all=True, append_images=pictures[1:], **options)


def _tile(frame: UInt8[np.ndarray, "height width 3"]) -> Image.Image:
    enlarging = max(frame.shape[:2]) <= TILE // 2
    method = Image.Resampling.NEAREST if enlarging else Image.Resampling.BICUBIC
    return Image.fromarray(np.asarray(frame)).resize((TILE, TILE), method)
