"""Clips side by side in one animated image, so that they play in step in any browser."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageColor, ImageDraw, ImageFont

from cct_jax.data.video.pixels import Clip, Frame, as_rgb
from cct_jax.data.video.video_writer import save_video
from cct_jax.workdir import records

CLIPS_SHOWN = 6  # of one rollout
MAX_FRAMES = 512
TILE, GAP, CAPTION = 96, 4, 16
CONTEXT_COLOUR, GENERATED_COLOUR = "#e69f00", "#0072b2"
_font = functools.cache(ImageFont.load_default)

AnyClip = UInt8[np.ndarray, "_time _height _width _channels"]  # The truth may end sooner.


def load_clips(rollout: Path, indices: Iterable[int]) -> tuple[list[AnyClip], list[AnyClip]]:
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


def write_preview(
    folder: Path, real: Sequence[AnyClip], generated: Sequence[AnyClip], context: int
) -> list[Path]:
    pictures = side_by_side([real, generated], context, ["truth", "model"])
    return [save_video(folder / f"preview.{suffix}", pictures) for suffix in ("gif", "mp4")]


def side_by_side(
    rows: Sequence[Sequence[AnyClip]], context: int, labels: Sequence[str] = ()
) -> Clip:
    """A grid of clips over a progress bar, which is orange during the context.

    A clip that is shorter than the others leaves its tile blank once it has ended.
    """
    length = min(MAX_FRAMES, max(len(clip) for row in rows for clip in row))
    caption = CAPTION if labels else 0
    rows_high, columns_wide = next(clip for row in rows for clip in row).shape[1:3]
    tall = min(max(round(TILE * rows_high / columns_wide), 1), 4 * TILE)
    across, down = TILE + GAP, caption + tall + GAP
    width, height = max(map(len, rows)) * across - GAP, len(rows) * down + GAP
    pictures = np.empty((length, height, width, 3), np.uint8)
    for time in range(length):
        picture = Image.new("RGB", (width, height), "white")
        moment = "context" if time < context else f"frame {time - context + 1}"
        for y, label in enumerate(labels):
            ImageDraw.Draw(picture).text((2, y * down + 2), f"{label}, {moment}", "black", _font())
        for y, row in enumerate(rows):
            for x, clip in enumerate(row):
                if time < len(clip):
                    picture.paste(_tile(as_rgb(clip[time]), tall), (x * across, y * down + caption))
        for colour, frames in ((GENERATED_COLOUR, length), (CONTEXT_COLOUR, context)):
            right = round(width * min(time + 1, frames) / length)
            picture.paste(ImageColor.getrgb(colour), (0, height - GAP, right, height))
        pictures[time] = np.asarray(picture)
    return pictures


def _tile(frame: Frame, height: int) -> Image.Image:
    enlarging = max(frame.shape[:2]) <= TILE // 2
    method = Image.Resampling.NEAREST if enlarging else Image.Resampling.BICUBIC
    return Image.fromarray(np.asarray(frame)).resize((TILE, height), method)
