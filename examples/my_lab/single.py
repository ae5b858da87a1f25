"""One run with all four of my_lab's parts: seconds on a CPU."""

from ml_collections import ConfigDict

import cct_jax


def get_config() -> ConfigDict:
    config = cct_jax.get_config("smoke")
    config.data.name = "my_lab.data:Balls"
    config.model.backbone = "my_lab.backbone:CausalConv(width=8)"
    config.scheme.objective = "my_lab.levels:LogitNormal"
    config.eval.metrics = ("my_lab.metrics:EdgeError", "psnr")
    config.train.held_out_every = 0
    return config
