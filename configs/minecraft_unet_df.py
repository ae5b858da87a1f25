"""The paper's U-Net on Minecraft, under the `df` scheme."""

from ml_collections import ConfigDict

from cct_jax.presets import paper_config


def get_config() -> ConfigDict:
    return paper_config("minecraft", "unet", "df")
