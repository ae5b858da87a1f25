import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from cct_jax.metrics import batching, weights
from cct_jax.metrics.extractors import Extractor, unit_range


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


def blotches(clips, frames, height, width, seed=0):
    """Noise with structure at two scales, so that frames differ in more than their grain."""
    coarse = noise(clips, frames, 4, 4, seed=seed)
    rows, columns = np.arange(height) * 4 // height, np.arange(width) * 4 // width
    return coarse[:, :, rows][:, :, :, columns] // 4 * 3 + noise(clips, frames, height, width) // 4


def save_clips(folder, clips, name="{:05}.npy"):
    folder.mkdir(parents=True)
    for index, clip in enumerate(clips):
        np.save(folder / name.format(index), clip)
    return folder


def run(extractor, videos, tensors=None):
    """The extractor's output, on its real weights or on `tensors` as a checkpoint names them."""
    if tensors is None:
        params = weights.obtain(extractor).load()
    else:
        params = unflatten_dict(weights.to_parameters(extractor, tensors), sep="/")
    return batching.run(extractor.module, batching.replicate(params), videos, len(videos), 64)


class Ends(nn.Module):
    """A video's features are the mean colours of its first and last frames, less a half."""

    def __call__(self, videos):
        colours = unit_range(videos).mean((2, 3)) - 0.5
        return jnp.concatenate([colours[:, 0], colours[:, -1]], axis=-1)


def ends(videos):
    colours = videos.mean((2, 3)) / 255 - 0.5
    return np.concatenate([colours[:, 0], colours[:, -1]], axis=-1)


def use_toy(monkeypatch, target, **changes):
    """Replaces an extractor, such as "i3d.kinetics", with one whose output a test can predict."""
    toy = dataclasses.replace(Extractor("toy", Ends(), "none"), **changes)
    monkeypatch.setattr(f"cct_jax.metrics.extractors.{target}", lambda _: toy)


def textbook_frechet(x, y):
    a, b = np.cov(x, rowvar=False), np.cov(y, rowvar=False)
    cross = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum()
    return np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(a + b) - 2 * cross
