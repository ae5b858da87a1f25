"""The paper's sixteen runs: four schemes, two backbones and two datasets, with one seed.

    cct --config=study_paper --dry-run
    cct --config=study_paper --config.study.launcher=slurm --config.study.axes.seed=0,1,2

It downloads DMLab and Minecraft (283 GB).
"""

from ml_collections import ConfigDict

from cct_jax.config import SCHEMES
from cct_jax.presets import paper_config


def get_config() -> ConfigDict:
    config = paper_config("dmlab", "unet", "df")
    axes = {
        "dataset": ("dmlab", "minecraft"),
        "backbone": ("unet", "dit"),
        "scheme": tuple(SCHEMES),
        "seed": (0,),
    }
    config.study = ConfigDict({"axes": axes})
    return config
