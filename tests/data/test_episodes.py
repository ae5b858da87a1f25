import json
import sys

import h5py
import numpy as np
import pytest

from cct_jax._support.errors import CctError, InputError
from cct_jax.data.action_spaces import require_fit
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import open_dataset
from cct_jax.specs import KEY, ActionPart
from tests.data import nine_actions as nine
from tests.data.helpers import labelled, labels, noise, save_npy, save_video, whole_clips


def opened(data, actions=True, **changes):
    return open_dataset(DataConfig(**data | changes), actions)


@pytest.mark.parametrize("writer", nine.WRITERS)
def test_every_layout_gives_whole_episodes_and_the_action_into_each_frame(writer, tmp_path):
    dataset = opened(nine.written(writer, tmp_path))
    assert [len(part.choices) for part in dataset.action_space] == [9]
    found = []
    for video, actions in whole_clips(dataset.train) + whole_clips(dataset.held_out):
        (episode,) = set(nine.episode_of(video).tolist())
        # The frames around a `done` flag may be either episode's.
        kept = slice(int(episode > 0), -1) if writer is nine.hdf5_joined else slice(None)
        np.testing.assert_array_equal(video, nine.VIDEOS[episode, kept])
        assert actions.tolist() == [-1, *nine.lit_cell(video[1:])]
        found.append(episode)
    assert sorted(found) == list(range(nine.EPISODES)) and len(dataset.held_out.lengths) > 1


def test_skipped_frames_keep_their_actions(tmp_path):
    config = DataConfig(**nine.written(nine.dreamer_v2, tmp_path) | {"frame_skip": 3})
    clips = open_dataset(config, actions=True).train
    video, actions = clips.read(np.array([[0, 1]]), 3, 3)
    into = nine.LED_INTO[nine.episode_of(video[0, 0])]
    assert actions[0].tolist() == [[-1, -1, into[1]], into[2:5].tolist(), into[5:8].tolist()]


@pytest.mark.parametrize(
    ("writer", "changes", "message"),
    [
        (nine.npz_taken_at, {"action_timing": ""}, r"0\.npz .*data\.action_timing=taken_at"),
        (nine.hdf5_joined, {"action_timing": ""}, r"log\.h5/0 .*data\.action_timing"),
        (nine.npz_led_into, {"video_key": ""}, "data.video_key chooses from rgb, depth"),
        (nine.npz_led_into, {"video_key": "rbg"}, "'rbg'.*'rgb', 'depth', 'moves'"),
        (nine.npz_led_into, {"action_key": ""}, "no actions; it holds depth, moves"),
        (nine.npz_led_into, {"action_key": "keys"}, "'keys', but 0.npz holds depth, moves"),
        (nine.hdf5_groups, {"video_key": ""}, "obs/cam_0/rgb, obs/cam_1/rgb"),
        (nine.cameras_with_arrays, {"video_key": ""}, "video_key to one of front, top"),
        (nine.lerobot_v3, {"video_key": ""}, "video_key .*images.front, observation.images.top"),
        (nine.rlds, {"action_key": "act"}, "'act', but nine_rlds holds .*steps/action"),
        (nine.npz_taken_at, {"action_names": tuple("abcdefgh")}, r"\d\.npz include 8, but"),
        (nine.dreamer_v2, {"action_kinds": ("discrete",) * 2}, "9 columns"),
    ],
)
def test_what_is_unclear_is_asked(writer, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened(nine.written(writer, tmp_path), **changes)


def test_a_model_without_actions_is_asked_nothing_and_shares_the_frames(tmp_path):
    data = nine.written(nine.npz_taken_at, tmp_path)
    plain = opened(data, actions=False, action_timing="")
    taken, led = (opened(data, action_timing=timing) for timing in ("taken_at", "led_into"))
    assert not plain.has_actions and plain.train.store.folder == taken.train.store.folder
    assert plain.held_out_fingerprint == taken.held_out_fingerprint
    assert len({plain.fingerprint, taken.fingerprint, led.fingerprint}) == 3


def test_dreamers_names_alone_settle_nothing(tmp_path):
    for e, video in enumerate(nine.VIDEOS):
        first = nine.IS_FIRST[: nine.FRAMES]
        steps = {"action": nine.ONE_HOT[nine.TAKEN[e]], "is_first": first, "reward": first}
        np.savez(tmp_path / f"{e}.npz", image=video, **steps)
    with pytest.raises(InputError, match="action_timing"):
        opened(nine.written(lambda folder: {}, tmp_path))


def two_sides(folder, train, test=None, frames=9):
    for side, arrays in {"train": train, "test": test or train}.items():
        (folder / side).mkdir(parents=True, exist_ok=True)
        np.savez(folder / side / "a.npz", video=noise(len(side), frames, 4, 4), **arrays)
    shape = {"resolution": 4, "frame_skip": 1, "window": 3, "context": 1}
    return {"name": "folder", "path": str(folder), **shape}


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros(5), r"test/a\.npz.* number 5, but it has 9 frames"),
        (np.r_[np.zeros(3), np.nan, np.zeros(4)], r"test/a\.npz.* nan, on the way to frame 4"),
        (np.r_[np.zeros(7, int), -2], r"test/a\.npz include -2.*action_kinds=continuous"),
        (np.r_[np.zeros(7, int), 10**6], r"include 1e\+06, but .* 65,536 choices"),
        (np.zeros((8, 2), int), r"action \(2 wide\) in test/a\.npz"),
        (np.array(["up"] * 8), r"test/a\.npz.* are <U2"),
        (np.array([{"up": 1}] * 8), r"a\.npz holds Python objects"),
    ],
)
def test_bad_actions_are_named_with_their_file(actions, message, tmp_path):
    data = two_sides(tmp_path, {"actions": np.arange(8)}, {"actions": actions})
    with pytest.raises(InputError, match=message):
        opened(data)
    assert opened(data, actions=False).train.lengths.tolist() == [9]


def test_a_mixture_is_scaled_by_the_training_side_alone(tmp_path):
    rng = np.random.default_rng(0)
    keys, mouse = rng.random((8, 2)) < 0.5, rng.normal(3, 2, (8, 2)).astype(np.float32)
    slot = nine.ONE_HOT[np.arange(8) % 3, :3]
    train = {"action/keys": keys, "action/mouse": mouse, "action/slot": slot}
    data = two_sides(tmp_path, train, train | {"action/mouse": 100 * mouse})
    dataset = opened(data, action_names=("w", "s", "dx", "dy", "slot"))
    w, _, dx, dy, chosen = dataset.action_space
    assert (w.name, w.choices, dx.choices, chosen.choices) == ("w", KEY, (), ("0", "1", "2"))
    found = [[part.mean, part.spread, part.low, part.high] for part in (dx, dy)]
    expected = [mouse.mean(0), mouse.std(0), mouse.min(0), mouse.max(0)]
    np.testing.assert_allclose(found, np.transpose(expected), rtol=1e-6)
    ((_, actions),) = whole_clips(dataset.train)
    assert np.isnan(actions[0]).all()
    np.testing.assert_array_equal(actions[1:], np.c_[keys, mouse, np.arange(8) % 3])


def test_changed_or_damaged_actions_are_read_again(tmp_path):
    data = nine.written(nine.videos_with_arrays, tmp_path)
    before = opened(data)
    expected = [actions.tolist() for _, actions in whole_clips(before.train)]
    (table,) = before.train.store.derived.glob("actions-*.npy")
    garbled = table.read_bytes()[:-400] + bytes(400)
    table.unlink()
    table.write_bytes(garbled)
    assert [actions.tolist() for _, actions in whole_clips(opened(data).train)] == expected
    save_npy(tmp_path / "walk0.npy", nine.TAKEN[1, :-1])
    assert opened(data).fingerprint != before.fingerprint


def test_a_long_episode_is_not_cut_by_the_split(tmp_path):
    for label in range(3):
        np.savez(tmp_path / f"{label}.npz", video=labelled(label, 3000), actions=np.zeros(2999))
    dataset = opened({"name": "folder", "path": str(tmp_path), "resolution": 4})
    assert (dataset.train.lengths.tolist(), dataset.held_out.lengths.tolist()) == (
        [3000] * 2,
        [3000],
    )


LOG, TIME = np.concatenate([labelled(label, 10) for label in range(12)]), np.arange(120)
MARKS = {
    "at the old episode's last frame": {"done": TIME % 10 == 9},
    "at the new one's first": {"dones": TIME % 10 == 0},
    "a step before the last": {"terminateds": TIME % 10 == 8},
    "in a group": {"data/is_first": TIME % 10 == 0},
    "beside a mark that cuts nothing": {"is_first": TIME == 0, "timeouts": TIME % 10 == 9},
    "as numbers": {"episode": TIME // 10},
    "as ends": {"episode_ends": np.arange(10, 121, 10)},
    "as lengths": {"episode_lengths": np.full(12, 10)},
}


@pytest.mark.parametrize("in_one_file", [True, False])
@pytest.mark.parametrize("marks", MARKS)
def test_no_window_crosses_a_reset_however_it_is_marked(marks, in_one_file, tmp_path):
    arrays = {"obs": LOG, "actions": TIME % 3, **MARKS[marks]}
    if in_one_file:
        np.savez(tmp_path / "log.npz", **arrays)
    for name, array in () if in_one_file else arrays.items():
        np.save(tmp_path / name.rpartition("/")[2], array)
    data = {"name": "folder", "path": str(tmp_path), "resolution": 4, "frame_skip": 1}
    dataset = opened(data, window=4, context=1, action_timing="led_into")
    clips = whole_clips(dataset.train) + whole_clips(dataset.held_out)
    found = [labels(video) for video, _ in clips]
    assert sorted(frames[0, 0] for frames in found if len(frames) > 7) == list(range(12))
    for frames, (_, actions) in zip(found, clips, strict=True):
        assert not np.ptp(frames[:, 0])
        np.testing.assert_array_equal(actions[1:], frames[1:] @ [10, 1] % 3)


def test_groups_are_whole_episodes_on_the_side_that_they_name(tmp_path):
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        for e, video in enumerate(nine.VIDEOS):
            group = file.create_group(f"{'test' if e < 3 else 'train'}/run_0/demo_{e}")
            group["cameras/0/rgb"], group["actions"] = video, nine.TAKEN[e, 1:]
            group["dones"] = np.arange(nine.FRAMES) % 5 == 4  # success, which comes and goes
    dataset = opened(nine.written(lambda folder: {}, tmp_path))
    np.testing.assert_array_equal([v for v, _ in whole_clips(dataset.held_out)], nine.VIDEOS[:3])
    assert dataset.train.lengths.tolist() == [nine.FRAMES] * 21


def test_numbered_cameras_are_no_episodes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["cameras/0/rgb"], file["cameras/1/rgb"] = nine.JOINED, 255 - nine.JOINED
    data = nine.written(lambda folder: {}, tmp_path)
    with pytest.raises(InputError, match="chooses from cameras/0/rgb, cameras/1/rgb"):
        opened(data, actions=False)
    assert opened(data, actions=False, video_key="/cameras/1/rgb").train.lengths.size == 1


def test_a_buffer_with_time_first_is_refused(tmp_path):
    save_npy(
        tmp_path / "a.npy", np.array([labelled(20 * label, 9) for label in range(8)]).swapaxes(0, 1)
    )
    with pytest.raises(InputError, match="swapaxes"):
        opened(nine.written(lambda folder: {}, tmp_path), actions=False)


def test_columns_are_never_joined_under_other_names(tmp_path):
    steps = np.arange(8.0)
    data = two_sides(tmp_path, {"action.turn": steps}, {"action.zoom": steps})
    with pytest.raises(InputError, match=r"turn \(1 wide\) in train.*zoom \(1 wide\) in test"):
        opened(data)
    pan, grip = ActionPart("pan"), ActionPart("grip")
    with pytest.raises(InputError, match=r"model's action is 'pan'.*this data's is 'grip'"):
        require_fit((pan, grip), (grip, pan))


def test_other_files_beside_videos_are_not_taken_for_footage_or_actions(tmp_path):
    for e, video in enumerate(nine.VIDEOS):
        save_npy(
            tmp_path / ("action", "drama")[e % 2] / f"{e // 2}.npy", video[..., 2] ^ video[..., 1]
        )
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["kernel"] = np.random.default_rng(0).normal(size=(5, 5, 8, 3))
    dataset = opened(nine.written(lambda folder: {}, tmp_path), actions=False)
    assert len(dataset.train.store.recordings) == nine.EPISODES


def test_cuts_beside_a_video_must_cover_it(tmp_path):
    save_video(tmp_path / "all.mov", nine.JOINED)
    np.savez(tmp_path / "all.npz", is_first=nine.IS_FIRST, actions=nine.TAKEN.ravel())
    data = nine.written(lambda folder: {"action_timing": "taken_at"}, tmp_path)
    assert set(opened(data).train.lengths.tolist()) == {nine.FRAMES}
    np.savez(tmp_path / "all.npz", is_first=nine.IS_FIRST[:-5])
    with pytest.raises(
        InputError, match=r"all\.mov/23 has 288 frames, but marks its episodes for 283"
    ):
        opened(data, actions=False)


def test_lerobots_own_splits_and_names_count(tmp_path):
    data = nine.written(nine.lerobot_v2, tmp_path, splits={"train": "0:20", "test": "20:24"})
    held_out = [nine.episode_of(video[0]) for video, _ in whole_clips(opened(data).held_out)]
    assert held_out == [20, 21, 22, 23]
    info = json.loads((tmp_path / "meta/info.json").read_text())
    for change, message in [
        ({"video_path": "../{episode_index}.mp4"}, "points outside"),
        ({"codebase_version": "v1.6"}, "is LeRobot v1.6"),
        ({"features": None}, "not laid out as a LeRobot dataset"),
    ]:
        (tmp_path / "meta/info.json").write_text(json.dumps(info | change))
        with pytest.raises(InputError, match=message):
            opened(data)


@pytest.mark.parametrize(
    ("writer", "module", "extra"),
    [(nine.hdf5_joined, "h5py", "hdf5"), (nine.lerobot_v3, "pyarrow.parquet", "lerobot")],
)
def test_a_missing_extra_is_named(writer, module, extra, tmp_path, monkeypatch):
    data = nine.written(writer, tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CctError, match=rf'pip install "\.\[{extra}\]"'):
        opened(data)


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_frames_keep_their_shape_and_may_be_grey(shape, tmp_path):
    grey = noise(0, 40, *shape)[..., 0]
    save_npy(tmp_path / "train/a.npy", grey)
    save_npy(tmp_path / "test/a.npy", noise(1, 9, *shape))
    data = {"name": "folder", "path": str(tmp_path), "resolution": shape, "window": 3, "context": 1}
    dataset = opened(data, actions=False, channels=1)
    np.testing.assert_array_equal(whole_clips(dataset.train)[0][0], grey[..., None])
    luma = noise(1, 9, *shape) @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(whole_clips(dataset.held_out)[0][0][..., 0], luma, atol=1.1)
