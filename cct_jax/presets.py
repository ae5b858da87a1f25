"""Starting points for config files. ml_collections stops here and in `config_files`."""

from ml_collections import ConfigDict

from cct_jax import settings
from cct_jax.config import SCHEMES, RunConfig


def default_config() -> ConfigDict:
    """Every setting at its default: the paper's U-Net under `df`, on the built-in maze."""
    return ConfigDict(settings.as_dict(RunConfig()))


def paper_config(dataset: str, backbone: str, scheme: str) -> ConfigDict:
    config = default_config()
    config.data.name = dataset
    config.model.backbone = backbone
    config.update_from_flattened_dict(SCHEMES[scheme])
    return config
