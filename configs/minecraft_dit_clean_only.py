"""The paper's DiT on Minecraft, under the `clean_only` scheme."""

from ml_collections import ConfigDict

from cct_jax.presets import paper_config


def get_config() -> ConfigDict:
    return paper_config("minecraft", "dit", "clean_only")
