"""A small action-conditioned DiT on the built-in maze, from nothing to a report.

    cct --config=quickstart

It downloads nothing, and takes under five minutes on two CPU cores.
"""

from ml_collections import ConfigDict

from cct_jax.presets import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(resolution=24, frame_skip=1, window=4, context=2)
    config.model.update(backbone="dit", actions=True)
    config.model.dit.update(width=128, depth=3, heads=4, patch=6)
    config.train.update(steps=3000, warmup_steps=100, learning_rate=2e-3, ema_decay=0.995)
    config.train.update(checkpoint_every=1000, held_out_every=250, precision="float32")
    config.rollout.update(solver="dpm++", steps=12, horizon=32, num_clips=16, batch_size=16)
    config.eval.update(metrics=("psnr", "ssim"), horizons=(8, 16, 32), segment=8)
    return config
