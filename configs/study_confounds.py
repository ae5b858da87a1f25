"""Do the schemes' effects survive the two places where the paper's text and its code differ?

The text has no loss weight and rolls out in blocks; the code it builds on weights by fused SNR and
rolls out frame by frame. The two protocols share their checkpoints.

    cct --config=study_confounds --dry-run
"""

from ml_collections import ConfigDict

from cct_jax.config import SCHEMES
from cct_jax.presets import paper_config


def get_config() -> ConfigDict:
    config = paper_config("dmlab", "unet", "df")
    axes = {
        "weighting": ("none", "fused_snr"),
        "protocol": ("block", "frame"),
        "scheme": tuple(SCHEMES),
        "seed": (0,),
    }
    config.study = ConfigDict({"axes": axes})
    return config
