"""The quickstart's model on your own videos, at 32 pixels.

    cct --config=videos --config.data.path=FOLDER

It rolls out only two short clips, so that a single recording is enough.
"""

from cct_jax.configs import quickstart
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.data.update(name="folder", resolution=32, pauses=0.0)
    config.model.actions = False
    config.rollout.update(num_clips=2, horizon=16)
    return config
