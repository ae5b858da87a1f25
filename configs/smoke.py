"""Every stage on a model too small to learn anything: seconds, and no download.

cct --config=smoke
"""

from ml_collections import ConfigDict

from cct_jax.presets import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(resolution=8, window=4, context=2)
    config.model.backbone = "dit"
    config.model.dit.update(width=16, depth=1, heads=2, patch=2)
    config.model.unet.update(width=8, multipliers=(1,), heads=1, head_dim=8)
    config.train.update(steps=20, warmup_steps=5, learning_rate=3e-3, checkpoint_every=10)
    config.train.update(held_out_every=10, precision="float32")
    config.rollout.update(steps=4, horizon=6, num_clips=4)
    config.eval.update(metrics=("psnr", "psnr_pooled"), horizons=(2, 4), segment=2)
    return config
