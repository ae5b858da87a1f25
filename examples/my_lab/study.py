"""Logit-normal noise levels against Diffusion Forcing's uniform ones, over two seeds."""

from pathlib import Path

from ml_collections import ConfigDict

import cct_jax


def get_config() -> ConfigDict:
    config = cct_jax.get_config(Path(__file__).with_name("single.py"))
    axes = {"scheme": ("df", "my_lab.levels:LogitNormal"), "seed": (0, 1)}
    config.study = ConfigDict({"axes": axes, "metrics": config.eval.metrics})
    return config
