"""Writes clips for people to watch. Both formats are lossy: score the arrays, not these."""

from fractions import Fraction
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from cct_jax._support.files import atomic_path
from cct_jax._support.threads import map_ahead, usable_cores

Video = UInt8[np.ndarray, "time height width 3"]


def write_mp4(path: Path, frames: Video, fps: float) -> None:
    """H.264 in yuv420p, as browsers need. It has even sides, so an odd one repeats its edge."""
    import av

    _, height, width, _ = frames.shape
    frames = np.pad(frames, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    with (
        atomic_path(path) as scratch,
        av.open(str(scratch.absolute()), "w", "mp4", options={"movflags": "faststart"}) as file,
    ):
        stream = file.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "14"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = "yuv420p"
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


def write_gif(path: Path, frames: Video, fps: float) -> None:
    # Choosing the palettes is most of the work, and `save` would do it on one core.
    images = map(Image.fromarray, np.asarray(frames))
    first, *rest = map_ahead(Image.Image.quantize, images, usable_cores())
    milliseconds = max(20, 10 * round(100 / fps))  # browsers slow down anything shorter
    with atomic_path(path) as scratch:
        first.save(scratch, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
