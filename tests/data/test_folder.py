import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cct_jax._support.errors import InputError
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import open_dataset
from cct_jax.data.store import builder, stamps
from cct_jax.data.video.array_files import LazyArray
from cct_jax.data.videos import read_clip
from cct_jax.data.windows import held_out_clips, train_batches
from tests.data.helpers import (
    labelled,
    labels,
    noise,
    save_images,
    save_npy,
    save_video,
    whole_clips,
    write_files,
)


def open_folder(path, **changes):
    settings = {"resolution": 4, "window": 3, "context": 1} | changes
    return open_dataset(DataConfig("folder", str(path), **settings))


def frames_of(clips):
    return {tuple(label) for video, _ in whole_clips(clips) for label in labels(video).tolist()}


def fill(path, numbers, frames=8):
    for number in numbers:
        save_npy(path / f"clip {number}.npy", labelled(number, frames))
    return path


@pytest.fixture
def decoded(monkeypatch):
    """The clips that are decoded from now on."""
    paths, frames = [], LazyArray.frames

    def counting(array, pixel_range):
        paths.append(array.path)
        return frames(array, pixel_range)

    monkeypatch.setattr(LazyArray, "frames", counting)
    return paths


def test_adding_files_moves_no_frame_and_none_is_on_both_sides(tmp_path):
    fill(tmp_path, [200], frames=4000)
    before = open_folder(fill(tmp_path, range(40)))
    after = open_folder(fill(tmp_path, range(40, 150)))
    train, held_out = frames_of(after.train), frames_of(after.held_out)
    assert frames_of(before.train) < train and frames_of(before.held_out) < held_out
    assert not train & held_out and len(train | held_out) == 150 * 8 + 4000
    assert {t for clip, t in held_out if clip == 200} == set(range(3600, 4000))
    assert 5 <= len(after.held_out.lengths) <= 28


def test_one_recording_is_cut_in_time(tmp_path):
    save_npy(tmp_path / "only.npy", labelled(1, 132))
    save_npy(tmp_path / "stray.npy", labelled(2, 2))
    dataset = open_folder(tmp_path)
    assert frames_of(dataset.held_out) == {(1, t) for t in range(66, 132)}
    assert frames_of(dataset.train) == {(1, t) for t in range(66)} | {(2, 0), (2, 1)}
    assert not dataset.has_actions


def test_a_copy_of_a_clip_cannot_leak_into_the_other_side(tmp_path, caplog):
    clean = open_folder(fill(tmp_path, range(30)))
    fill(tmp_path / "backup", range(30))
    assert open_folder(tmp_path).fingerprint == clean.fingerprint
    assert "30 exact copies" in caplog.text


def test_the_users_own_split_is_kept_and_limited(tmp_path):
    fill(tmp_path / "Training/test", range(5))
    fill(tmp_path / "nested/VAL", range(5, 9))
    dataset = open_folder(tmp_path, max_clips=3)
    assert {clip for clip, _ in frames_of(dataset.train)} == {0, 1, 2}
    assert {clip for clip, _ in frames_of(dataset.held_out)} == {5, 6, 7}


def test_the_fingerprint_follows_the_clips_not_their_files(tmp_path):
    original = open_folder(fill(tmp_path / "a", range(20))).fingerprint
    other = shutil.copytree(tmp_path / "a", tmp_path / "elsewhere é")
    (other / "clip 3.npy").unlink(), (other / "clip 4.npy").unlink()
    save_images(other / "clip 3", labelled(3, 8, size=10))
    save_video(other / "clip 4.MOV", labelled(4, 8))
    (other / "._clip 5.npy").write_bytes(b"junk")
    assert open_folder(other).fingerprint == original

    times = (other / "clip 5.npy").stat()
    save_npy(other / "clip 5.npy", labelled(99, 8))
    os.utime(other / "clip 5.npy", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert open_folder(other).fingerprint != original


def test_bad_clips_are_named_counted_and_skipped_on_every_open(tmp_path, caplog):
    fill(tmp_path / "train", [0]), fill(tmp_path / "test", [1]), fill(tmp_path / "train", [2], 4)
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    for _ in range(2):
        caplog.clear()
        open_folder(tmp_path)
        assert "1 unreadable" in caplog.text and "broken.mp4" in caplog.text
        assert "1 clip shorter" in caplog.text and "clip 2.npy" in caplog.text
    with pytest.raises(InputError, match="no training clip has the 9 frames"):
        open_folder(tmp_path, window=5)


def test_a_folder_without_usable_clips_is_an_error(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_folder(tmp_path / "typo")
    with pytest.raises(InputError, match="holds no video files"):
        open_folder(tmp_path)
    (tmp_path / "broken.npz").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"no readable clip.*\n.*broken\.npz"):
        open_folder(tmp_path)


def test_an_interrupted_prepare_is_done_again_and_only_once(tmp_path, monkeypatch, decoded):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder, "write_json", interrupt)
        open_folder(fill(tmp_path, range(6)))
    decoded.clear()
    with ThreadPoolExecutor(3) as pool:
        fingerprints = {dataset.fingerprint for dataset in pool.map(open_folder, [tmp_path] * 3)}
    assert len(fingerprints) == 1 and len(decoded) == 6


def test_only_a_change_of_content_prepares_again(tmp_path, decoded, monkeypatch):
    first = open_folder(fill(tmp_path, range(3))).fingerprint
    (tmp_path / "clip 0.npy").chmod(0o400), os.utime(tmp_path / "clip 1.npy", (1, 1))
    assert open_folder(tmp_path).fingerprint == first and len(decoded) == 3
    monkeypatch.delattr(stamps, "_hash")
    assert open_folder(f"{tmp_path}/").fingerprint == first and len(decoded) == 3


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(min(100, path.stat().st_size // 2))
        file.write(b"\7" * min(600, path.stat().st_size // 2))


@pytest.mark.parametrize("damage", [os.unlink, overwrite, lambda path: os.truncate(path, 9)])
def test_any_damaged_file_of_the_cache_is_made_again(tmp_path, damage):
    def contents():
        dataset = open_folder(tmp_path, memory_gb=0)
        return whole_clips(dataset.train), dataset.seen().samples, dataset.held_out_fingerprint

    home = open_folder(fill(tmp_path, range(3))).train.store.folder.parents[2]
    expected = contents()
    for pattern in (
        "hashes.json",
        "matches-*.json",
        "signatures-*d",
        "clips.json",
        "*.int8",
        "*-of-*",
    ):
        damage(next(home.rglob(pattern)))
        for path in home.rglob("seen-*") if "sign" in pattern else ():
            damage(path)  # It would be read in place of the signatures.
        np.testing.assert_equal(contents(), expected)


def test_damage_met_while_reading_is_repaired_once(tmp_path, decoded):
    clips = open_folder(fill(tmp_path, range(3)), memory_gb=0).train
    expected = whole_clips(clips)
    overwrite(next(clips.store.folder.glob("*.array_record*")))
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(whole_clips, [clips] * 3)), [expected] * 3)
    assert len(decoded) == 6

    overwrite(next(clips.store.folder.glob("*.array_record*")))
    save_npy(tmp_path / "clip 0.npy", labelled(9, 8))
    with pytest.raises(InputError, match=r"is damaged.*has changed since it was opened"):
        whole_clips(clips)


def test_no_window_crosses_a_gap_and_a_clip_stays_on_one_side(tmp_path, caplog):
    for label in range(12):
        save_images(tmp_path / str(label), labelled(label, 16))
        (tmp_path / str(label) / "7.png").unlink()
    (tmp_path / "notes.txt").write_text("not a clip")
    dataset = open_folder(tmp_path, held_out_fraction=0.4)
    sides = [{clip for clip, _ in frames_of(side)} for side in (dataset.train, dataset.held_out)]
    assert sorted([*sides[0], *sides[1]]) == list(range(12))
    assert dataset.train.lengths.tolist() == [7, 8] * len(sides[0])
    for video, _ in whole_clips(dataset.train) + whole_clips(dataset.held_out):
        assert (np.diff(labels(video), axis=0) == [0, 1]).all()
    assert "12 breaks" in caplog.text and "passed over 1 file " in caplog.text


def test_a_broken_recording_that_is_most_of_the_footage_is_cut_at_its_break(tmp_path):
    (
        save_images(tmp_path / "camera", labelled(0, 40)),
        save_npy(tmp_path / "good.npy", labelled(1, 8)),
    )
    (tmp_path / "camera/22.png").write_bytes(b"junk")
    assert frames_of(open_folder(tmp_path).held_out) == {(0, t) for t in range(23, 40)}


def test_floats_are_read_in_one_range_for_the_set(tmp_path):
    videos = [noise(seed, 8, 4, 4) for seed in range(4)]
    videos[0] |= 128  # It has no negative value.
    for number, video in enumerate(videos):
        side = "train" if number < 3 else "test"
        save_npy(tmp_path / f"signed/{side}/{number}.npy", video / 127.5 - 1)
        save_npy(tmp_path / f"half/{side}/{number}.npy", video / 255 - 0.5)
    with pytest.raises(InputError, match=r"data\.pixel_range"):
        open_folder(tmp_path / "half")
    for name, given in (("signed", ""), ("half", "-0.5..0.5")):
        clips = whole_clips(open_folder(tmp_path / name, pixel_range=given).train)
        np.testing.assert_array_equal([video for video, _ in clips], videos[:3])


def test_an_unreadable_test_folder_is_not_replaced_by_training_clips(tmp_path):
    fill(tmp_path / "train", range(5)), write_files(tmp_path, {"test/a.mp4": b"junk"})
    with pytest.raises(InputError, match="no held-out clip could be read"):
        open_folder(tmp_path)


def test_a_setting_says_what_an_unclear_layout_holds_out(tmp_path):
    fill(tmp_path / "train", range(3)), fill(tmp_path / "night", [3]), fill(tmp_path / "val", [4])
    with pytest.raises(InputError, match=r"night beside.*data\.held_out"):
        open_folder(tmp_path)
    dataset = open_folder(tmp_path, held_out="night")
    assert {clip for clip, _ in frames_of(dataset.train)} == {0, 1, 2}
    assert {clip for clip, _ in frames_of(dataset.held_out)} == {3}


@pytest.mark.slow
def test_one_real_recording_gives_training_windows_and_a_rollout_clip(samples, tmp_path):
    config = DataConfig("folder", str(shutil.copy(samples / "bigbuckbunny.mp4", tmp_path)))
    dataset, video = open_dataset(config), read_clip(samples / "bigbuckbunny.mp4", 64)
    clip = held_out_clips(dataset, config, [0], 33).video[0]
    assert any(np.array_equal(clip, video[t::2]) for t in (66, 67))
    for window in next(train_batches(dataset, config, seed=0, batch_size=4)).video:
        assert any(np.array_equal(window, video[t : t + 63 : 2]) for t in range(4))


@pytest.mark.slow
def test_a_killed_prepare_leaves_nothing_that_is_used_or_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("CCT_CACHE_DIR", str(tmp_path / "cache"))
    code = (
        "import os, sys; from cct_jax.data import config, datasets;"
        "from cct_jax.data.store import builder;"
        "builder.write_json = lambda *args: os._exit(9);"
        "datasets.open_dataset(config.DataConfig('folder', sys.argv[1], resolution=4))"
    )
    clips = fill(tmp_path / "clips", range(6))
    assert subprocess.run([sys.executable, "-c", code, clips]).returncode == 9
    (left,) = (tmp_path / "cache").rglob("*.array_record*")
    dataset = open_folder(clips)
    assert len(frames_of(dataset.train) | frames_of(dataset.held_out)) == 6 * 8
    assert not left.exists()
