"""A whole study on models too small to learn anything: about a minute, and no download.

cct --config=study_smoke
"""

from cct_jax.configs import smoke
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.train.held_out_every = 0  # one program fewer to compile
    axes = {"protocol": ("block", "frame"), "scheme": ("df", "full"), "seed": (0, 1)}
    config.study = ConfigDict({"axes": axes})
    return config
