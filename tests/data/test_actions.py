import dataclasses

import numpy as np
import pytest

from cct_jax._support.errors import InputError
from cct_jax.data.actions import UNKNOWN, actions_into
from cct_jax.data.clips import Batch, Dataset
from cct_jax.data.config import DataConfig
from cct_jax.data.store.encoding import SourceClip
from cct_jax.data.store.prepare import open_prepared
from tests.data.helpers import labelled, whole_clips

GOOD = np.array([-1, 0, 1, 2, 3, 1, 2, 3])
STRANGE = {
    "4": GOOD + 1,
    "-2": GOOD - 1,
    "255": GOOD + 256,  # As int8 these are the good ones.
    "-0.5": GOOD + 0.5,
    "shape": np.stack([GOOD, GOOD], axis=1),
}


def stored(actions, origin):
    def source(scratch):
        for label, side in enumerate(["train", "test"]):
            yield SourceClip(side, side, lambda size, i=label: labelled(i, 8), lambda: actions)

    config = DataConfig("mine", resolution=4, window=3, context=1)
    return open_prepared(config, str(origin), lambda home: "fixed", source)


@pytest.mark.parametrize("actions", [GOOD, GOOD.astype(float)])
def test_whole_ids_are_kept(actions, tmp_path):
    dataset = stored(actions, tmp_path)
    dataset.require_usable_actions()
    assert whole_clips(dataset.train)[0][1].tolist() == GOOD.tolist()


@pytest.mark.parametrize("cause", STRANGE)
def test_other_actions_are_refused_and_never_cut_to_fit(cause, tmp_path):
    dataset = stored(STRANGE[cause], tmp_path)
    assert (whole_clips(dataset.train)[0][1] == UNKNOWN).all()
    with pytest.raises(InputError, match=rf"actions of train .*{cause}.*model\.actions=False"):
        dataset.require_usable_actions()


@dataclasses.dataclass
class OwnClips:
    action: float

    def random_starts(self, rng, count, frames, skip):
        return np.zeros((count, 2), int)

    def read(self, starts, frames, skip):
        kept = starts[:, 1:] + np.arange(frames)
        return Batch(None, actions_into(np.full(kept.shape, self.action), kept, skip))


@pytest.mark.parametrize("action", [7, 0.25, 2**32])
def test_a_dataset_of_ones_own_is_checked_too(action):
    Dataset(OwnClips(3), OwnClips(3), True, "own").require_usable_actions()
    with pytest.raises(InputError, match=f"include {action}"):
        Dataset(OwnClips(action), OwnClips(3), True, "own").require_usable_actions()
