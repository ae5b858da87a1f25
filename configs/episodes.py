"""A small world model of your own episodes, with their actions.

    cct --config=episodes --config.data.path=FOLDER

Then `cct-play runs/episodes` plays it.
"""

from cct_jax.configs import quickstart
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.data.update(name="folder", resolution=32, pauses=0.0, window=3, context=2)
    config.diffusion.stabilization = 50
    config.scheme.weighting = "fused_snr"
    config.rollout.update(solver="ddim", steps=4, horizon=8, num_clips=16, batch_size=16)
    config.eval.update(horizons=(4, 8), segment=4)
    return config
