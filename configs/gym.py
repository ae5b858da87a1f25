"""A small world model of a Gymnasium environment, from episodes of random play.

    cct --config=gym --config.data.gym.env=Pendulum-v1 --config.data.frame_skip=2

It needs the `gym` extra, and takes a few minutes on two CPU cores.
"""

from cct_jax.configs import episodes
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = episodes.get_config()
    # A token must be wider than its patch, or noise is left in the frames. In grey, large ones fit.
    config.data.update(name="gym", channels=1, held_out_fraction=0.2)
    config.model.dit.update(patch=8, depth=3)
    config.train.steps = 12_000
    config.rollout.update(num_clips=64, batch_size=64)
    return config
