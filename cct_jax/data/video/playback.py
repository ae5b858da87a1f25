"""Plays a video or an animation at a constant frame rate, with its pauses."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from cct_jax.data.video.pixels import Break, Picture, image_pixels
from cct_jax.data.video.video_files import Screen, intact_frames, open_video
from cct_jax.data.video.video_timing import Timing, schedule, video_timing

MAX_HOLD = 1000  # frames; a longer pause is a break in the recording

Stamped = tuple[int | None, Picture | Break]


def play(path: Path) -> Iterator[Picture | Break]:
    timing = read_timing(path)
    frames = _webp_frames(path) if _is_webp(path) else _video_frames(path, timing)
    held, repeats = None, 0
    for timestamp, shown in itertools.chain(frames, [(None, None)]):
        # A frame before a break is not repeated: its pause may be the frames that were lost.
        if held and not isinstance(shown, Break):
            if repeats < MAX_HOLD:
                yield from itertools.repeat(held, repeats)
            else:
                limit = f"past the limit of {MAX_HOLD:,}"
                yield Break(f"{path} pauses for {repeats + 1:,} frames, {limit}")
        held, repeats = shown, timing.holds.get(timestamp, 1) - 1
        if shown and repeats >= 0:
            yield shown
    if timing.is_cut_short:
        yield Break(f"{path} is cut short: it ends sooner than its header says")


def read_timing(path: Path) -> Timing:
    if not _is_webp(path):
        return video_timing(path)
    with Image.open(path) as image:
        # Pillow gives a frame's duration once it is loaded. Browsers show 0 as 100 ms.
        loaded = (frame for frame in ImageSequence.Iterator(image) if frame.load())
        durations = np.array([frame.info.get("duration") or 100 for frame in loaded]) / 1000
    return schedule(list(range(len(durations))), durations)


def _video_frames(path: Path, timing: Timing) -> Iterator[Stamped]:
    with open_video(path) as (container, stream):
        screen = None
        for frame in intact_frames(container, stream, path, timing.before_losses):
            if isinstance(frame, Break):
                yield None, frame
                continue
            screen = screen or Screen(stream, frame, path)
            # Interlaced video has a constant rate, and may have a packet for each field.
            yield None if frame.interlaced_frame else frame.pts, screen.show(frame)


def _is_webp(path: Path) -> bool:
    """FFmpeg decodes animated WebP only from version 9."""
    with path.open("rb") as file:
        return file.read(12)[8:] == b"WEBP"


def _webp_frames(path: Path) -> Iterator[Stamped]:
    with Image.open(path) as image:
        for index, frame in enumerate(ImageSequence.Iterator(image)):
            yield index, Picture(image_pixels(frame))
