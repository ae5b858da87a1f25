"""The table of datasets."""

import pkgutil

from cct_jax._support import part_names
from cct_jax.data.clips import Dataset
from cct_jax.data.config import DataConfig

__all__ = ["DATASETS", "Dataset", "open_dataset"]

# Each is a function from DataConfig to Dataset, imported only when it is used.
DATASETS = {
    "maze": "cct_jax.data.sources.maze:open_maze",
    "dmlab": "cct_jax.data.sources.teco:open_dmlab",
    "minecraft": "cct_jax.data.sources.teco:open_minecraft",
    "folder": "cct_jax.data.sources.folder:open_folder",
}
FROM_OUTSIDE = "cct_jax.data.sources.outside:open_outside"
ANY_OTHER_NAME = "cct_jax.data.sources.tfds_source:open_tfds"


def open_dataset(config: DataConfig) -> Dataset:
    """Opens `config.name`, preparing it first if the cache does not hold it yet."""
    otherwise = FROM_OUTSIDE if part_names.is_outside(config.name) else ANY_OTHER_NAME
    return pkgutil.resolve_name(DATASETS.get(config.name, otherwise))(config)
