"""A rollout to watch: the truth in the top row, and the model under it."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

from cct_jax.data.video.video_writer import write_gif, write_mp4

PREVIEW_CLIPS = 6
MAX_FRAMES = 512
TILE, GAP, CAPTION = 128, 4, 16
FRAMES_PER_SECOND = 8
_font = functools.cache(ImageFont.load_default)

Clips = Sequence[UInt8[np.ndarray, "time height width 3"]]


def write_preview(folder: Path, real: Clips, generated: Clips, context: int) -> list[Path]:
    times = range(min(len(generated[0]), MAX_FRAMES))
    pictures = np.array([_picture(real, generated, time, context) for time in times])
    gif, mp4 = folder / "preview.gif", folder / "preview.mp4"
    write_gif(gif, pictures, FRAMES_PER_SECOND)
    write_mp4(mp4, pictures, FRAMES_PER_SECOND)
    return [gif, mp4]


def _picture(real: Clips, generated: Clips, time: int, context: int) -> Image.Image:
    picture = Image.new("RGB", (len(real) * (TILE + GAP) - GAP, 2 * (TILE + CAPTION)), "white")
    label = "context" if time < context else f"generated, frame {time - context + 1}"
    for row, (caption, clips) in enumerate([("truth", real), (label, generated)]):
        top = row * (TILE + CAPTION)
        ImageDraw.Draw(picture).text((2, top + 2), caption, "black", _font())
        for column, clip in enumerate(clips):
            if time < len(clip):  # a user's own video may end before the rollout does
                method = Image.Resampling.NEAREST if len(clip[0]) <= TILE else Image.Resampling.BOX
                tile = Image.fromarray(clip[time]).resize((TILE, TILE), method)
                picture.paste(tile, (column * (TILE + GAP), top + CAPTION))
    return picture
