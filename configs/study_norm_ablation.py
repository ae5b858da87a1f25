"""The paper's Table 4: DF against Full in the U-Net, with and without its leak, on DMLab.

cct --config=study_norm_ablation
"""

from ml_collections import ConfigDict

from cct_jax.presets import paper_config


def get_config() -> ConfigDict:
    config = paper_config("dmlab", "unet", "df")
    config.train.steps = 30_000
    config.rollout.num_clips = 32
    axes = {"norm": ("temporal", "frame"), "scheme": ("df", "full"), "seed": (0,)}
    config.study = ConfigDict({"axes": axes})
    return config
