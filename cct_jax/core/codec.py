"""Between the pixels of a clip and the video that is diffused."""

from dataclasses import dataclass

import jax.numpy as jnp

from cct_jax.specs import Pixels, Video


@dataclass(frozen=True)
class Codec:
    """Pixels in -1..1. The model takes the shape of its video from what `encode` returns."""

    def encode(self, pixels: Pixels) -> Video:
        return jnp.asarray(pixels, jnp.float32) / 127.5 - 1

    def decode(self, video: Video) -> Pixels:
        return jnp.round((jnp.clip(video, -1, 1) + 1) * 127.5).astype(jnp.uint8)
