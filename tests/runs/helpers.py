import numpy as np
import pytest

from cct_jax import main
from cct_jax.workdir import Workdir, checkpoints
from tests.helpers import smoke

CONFIG = smoke(model__actions=True, train__ema_decay=0.9)


def cct(*flags):
    main.main(list(map(str, flags)))


def refusal(*flags):
    with pytest.raises(SystemExit) as stop:
        cct(*flags)
    assert str(stop.value).startswith("error: ")
    return str(stop.value)


def newest(workdir):
    return checkpoints.restore_newest(Workdir(workdir))


def write_clips(folder, **splits):
    """Smooth random clips of 80 frames, by seed: `write_clips(folder, train=[0, 1], test=[2])`."""
    clips = {}
    for split, seeds in splits.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            coarse = np.random.default_rng(seed).integers(256, size=(80, 4, 4, 3), dtype=np.uint8)
            clips[seed] = coarse.repeat(2, 1).repeat(2, 2)
            np.save(folder / split / f"{seed}.npy", clips[seed])
    return clips
