"""The paper's DiT on DMLab, under the `mask_only` scheme."""

from ml_collections import ConfigDict

from cct_jax.presets import paper_config


def get_config() -> ConfigDict:
    return paper_config("dmlab", "dit", "mask_only")
