import dataclasses
import itertools
import threading

import numpy as np
import pytest
from scipy import stats

from cct_jax._support.errors import InputError
from cct_jax.data import store
from cct_jax.data.actions import UNKNOWN, actions_into
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import open_dataset
from cct_jax.data.placement import place_clips
from cct_jax.data.windows import count_held_out, held_out_clips, require_held_out, train_batches
from tests.data.helpers import labelled, labels, save_npy

TRAIN, TEST = [33, 3, 17, 50], [20, 301, 20, 75]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for label, length in enumerate(TRAIN + TEST):
        save_npy(
            folder / ("train" if label < 4 else "val") / f"{label}.npy", labelled(label, length)
        )
    config = DataConfig("folder", str(folder), resolution=4, window=5, context=1, memory_gb=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "RECORDS_PER_SHARD", 5)
        yield open_dataset(config), config


def take(data, steps, **options):
    batches = train_batches(*data, **{"seed": 1, "batch_size": 6} | options)
    return np.stack([batch.video for batch in itertools.islice(batches, steps)])


@pytest.mark.parametrize(("skip", "memory_gb"), [(1, 0), (2, 0), (2, 1), (3, 0)])
def test_every_training_window_is_equally_likely(data, skip, memory_gb):
    config = dataclasses.replace(data[1], frame_skip=skip, memory_gb=memory_gb)
    seen = labels(take((open_dataset(config), config), 30, batch_size=50)).reshape(-1, 5, 2)
    assert (np.diff(seen, axis=1) == [0, skip]).all()
    windows, counts = np.unique(seen[:, 0], axis=0, return_counts=True)
    assert windows.tolist() == [[i, t] for i, n in enumerate(TRAIN) for t in range(n - 4 * skip)]
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("skip", [1, 2, 3, 4, 7, 8, 16, 17, 18])
@pytest.mark.parametrize("frames", [1, 2, 15])
def test_a_window_holds_its_frames_wherever_it_starts_in_a_block(data, frames, skip):
    starts = np.array([(1, first) for first in range(33)])
    seen = labels(data[0].held_out.read(starts, frames, skip).video)
    assert (seen[..., 0] == 5).all()
    np.testing.assert_array_equal(seen[..., 1], starts[:, 1:] + skip * np.arange(frames))


def test_a_batch_depends_on_seed_and_step_alone(data):
    whole = take(data, 5)
    np.testing.assert_array_equal(take(data, 2, start_step=3), whole[3:])
    shards = [take(data, 5, shard=shard, num_shards=3) for shard in range(3)]
    np.testing.assert_array_equal(np.concatenate(shards, axis=1), whole)
    assert not np.array_equal(take(data, 5, seed=2), whole)
    with pytest.raises(InputError, match="multiple of 4"):
        train_batches(*data, seed=0, batch_size=6, num_shards=4)


def test_closing_the_batches_ends_their_threads(data):
    before = set(threading.enumerate())
    batches = train_batches(*data, seed=0, batch_size=2)
    assert (next(batches).actions == UNKNOWN).all()
    assert set(threading.enumerate()) - before
    batches.close()
    assert not set(threading.enumerate()) - before


def test_held_out_clips_are_disjoint_and_fill_all_the_room(data):
    for frames in (1, 2, 5, 10, 11, 38, 39, 151):
        count, span = count_held_out(*data, frames), 2 * frames - 1
        assert count == sum(length // span for length in TEST)
        seen = labels(held_out_clips(*data, range(count), frames).video)
        assert (np.diff(seen, axis=1) == [0, 2]).all() and (seen[..., 0] >= 4).all()
        covered = [(clip, t) for clip, start in seen[:, 0] for t in range(start, start + span)]
        assert len(set(covered)) == len(covered)


def test_a_set_read_in_parts_is_the_same_set(data):
    count = count_held_out(*data, 20)
    parts = [held_out_clips(*data, [i], 20, among=count).video[0] for i in range(count)]
    np.testing.assert_array_equal(parts, held_out_clips(*data, range(count), 20).video)


def placed(lengths, span, count):
    keys = np.random.default_rng(0).integers(2**48, size=len(lengths)).tolist()
    return place_clips(np.array(lengths), keys, span, count)


def test_offsets_are_uniform_and_move_only_when_they_no_longer_fit():
    shorter = placed([300] * 1500, 1, 1500)
    for span in (71, 135, 263):  # with room for four clips, two and one
        starts = placed([300] * 1500, span, 1500)
        counts = np.bincount(starts[:, 1])
        assert len(counts) == 301 - span and stats.chisquare(counts).pvalue > 1e-3
        fits = shorter[:, 1] + span <= 300
        np.testing.assert_array_equal(starts[fits], shorter[fits])
        np.testing.assert_array_equal(starts[:, 0], shorter[:, 0])
        shorter = starts


def test_recordings_give_clips_by_their_length_and_in_no_order_of_name():
    lengths = np.repeat([100, 300], 500)
    recordings = placed(lengths, 20, 400)[:, 0]
    counts = np.bincount(recordings // 100)
    assert stats.chisquare(counts, np.repeat([20, 60], 5)).pvalue > 1e-3
    # Recordings that are too short give up their clips, and the others keep their numbers.
    longer, stays = placed(lengths, 101, 400)[:, 0], recordings >= 500
    assert (longer >= 500).all() and (longer[stays] == recordings[stays]).all()


def test_a_shortage_names_the_largest_settings_that_would_do(data):
    require_held_out(*data, 2, 75)
    with pytest.raises(InputError) as error:
        require_held_out(*data, 2, 100)
    assert "4 recordings of 20 to 301 frames" in str(error.value)
    assert "num_clips to 1 or rollout.horizon to 74 or data.frame_skip to 1" in str(error.value)


def test_actions_are_those_since_the_previous_kept_frame():
    into = actions_into(np.arange(10), np.array([1, 4, 7]), 3)
    assert into.tolist() == [[UNKNOWN, UNKNOWN, 1], [2, 3, 4], [5, 6, 7]]
