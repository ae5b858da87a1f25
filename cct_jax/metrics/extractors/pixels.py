"""PSNR and SSIM between the two frames of each video in a batch."""

from collections.abc import Callable
from functools import partial

import dm_pix
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.extractors import Extractor, Videos, signed_range, unit_range
from cct_jax.metrics.table import MAX_PSNR

SSIM_WINDOW = 11


class Compare(nn.Module):
    function: Callable
    scale: Callable = unit_range

    def __call__(self, pairs: Videos) -> Float[Array, " batch"]:
        pixels = self.scale(pairs)
        return self.function(pixels[:, 0], pixels[:, 1])


def _finite_psnr(a: Array, b: Array) -> Array:
    return jnp.minimum(dm_pix.psnr(a, b), MAX_PSNR)


_signed_ssim = partial(dm_pix.ssim, max_val=2.0)


def psnr(_: EvalConfig) -> Extractor:
    return Extractor("psnr", Compare(_finite_psnr), f"0..1; per frame, at most {MAX_PSNR:.0f} dB")


def mse(_: EvalConfig) -> Extractor:
    return Extractor("mse", Compare(dm_pix.mse), "0..1")


def ssim(_: EvalConfig) -> Extractor:
    return Extractor("ssim", Compare(dm_pix.ssim), "0..1, range 1", min_size=SSIM_WINDOW)


def signed_ssim(_: EvalConfig) -> Extractor:
    module = Compare(_signed_ssim, signed_range)
    return Extractor("ssim", module, "-1..1, range 2", min_size=SSIM_WINDOW)
