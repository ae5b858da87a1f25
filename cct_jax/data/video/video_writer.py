"""Writes a clip in the form that its suffix names."""

import os
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cct_jax._support.errors import require, require_choice, require_range
from cct_jax._support.files import atomic_path
from cct_jax._support.threads import map_ahead, usable_cores
from cct_jax.data.video.pixels import Clip, as_uint8_video, parse_range


def save_video(
    path: str | os.PathLike, frames: Any, *, fps: float = 10, pixel_range: Any = None
) -> Path:
    """Saves one clip. Score only the lossless forms.

    Args:
        path: ends in .mp4, .gif or .webp to watch, or in .mkv or .npy to keep every pixel.
        frames: [time, height, width, channels], as bytes, or as floats in 0..1, -1..1 or 0..255.
        fps: frames a second.
        pixel_range: the values of black and white, such as (-1, 1), where the floats leave that
            unclear.

    Returns:
        The file's path.
    """
    path = Path(path).expanduser()
    require_choice(f"the suffix of {path}", path.suffix.lower(), WRITERS)
    require_range("fps", fps, 0.1, 1000)
    given = None if pixel_range is None else parse_range(pixel_range, "pixel_range")
    clip = as_uint8_video(frames, "frames", given, setting="pixel_range")
    require(
        clip.ndim == 4,
        f"frames has shape {clip.shape}, which is several clips; save one, or put them side by "
        "side with np.concatenate(frames, axis=2)",
    )
    with atomic_path(path) as scratch:
        WRITERS[path.suffix.lower()](scratch, clip, float(fps))
    return path


def _write_mp4(path: Path, clip: Clip, fps: float) -> None:
    """H.264 in yuv420p, as browsers need. It has even sides, so an odd one repeats its edge."""
    _, height, width, _ = clip.shape
    clip = np.pad(clip, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    _encode(path, clip, fps, "libx264", "yuv420p", {"movflags": "faststart"}, crf="14")


def _write_mkv(path: Path, clip: Clip, fps: float) -> None:
    _encode(path, clip, fps, "ffv1", "bgr0", {})


def _encode(
    path: Path,
    clip: Clip,
    fps: float,
    codec: str,
    pixels: str,
    of_file: dict[str, str],
    **of_codec: str,
) -> None:
    import av

    with av.open(str(path.absolute()), "w", options=of_file) as file:
        stream: Any = file.add_stream(codec, Fraction(fps).limit_denominator(1001), of_codec)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *clip.shape[1:3], pixels
        for frame in clip:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


def _write_gif(path: Path, clip: Clip, fps: float) -> None:
    # Choosing the palettes is most of the work, and `save` would do it on one core.
    first, *rest = map_ahead(Image.Image.quantize, map(Image.fromarray, clip), usable_cores())
    milliseconds = max(20, 10 * round(100 / fps))  # Browsers slow down anything shorter.
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)


def _write_webp(path: Path, clip: Clip, fps: float) -> None:
    first, *rest = map(Image.fromarray, clip)
    first.save(path, save_all=True, append_images=rest, duration=1000 / fps, quality=85, method=0)


def _write_npy(path: Path, clip: Clip, fps: float) -> None:
    with path.open("wb") as file:  # Given a name in capitals, NumPy would add its own suffix.
        np.save(file, clip)


WRITERS = {
    ".mp4": _write_mp4,
    ".gif": _write_gif,
    ".webp": _write_webp,
    ".mkv": _write_mkv,
    ".npy": _write_npy,
}
