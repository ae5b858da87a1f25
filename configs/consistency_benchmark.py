"""The synthetic temporal-consistency benchmark: Table 1, its controls and Figures 1 to 6.

    python -m cct_jax.main --config=configs/consistency_benchmark.py

It trains and downloads nothing, and takes under a minute on two CPU cores.
"""

import ml_collections

from cct_jax._support import settings
from cct_jax.consistency.config import ConsistencyConfig


def get_config() -> ml_collections.ConfigDict:
    return ml_collections.ConfigDict({"consistency": settings.as_dict(ConsistencyConfig())})
