"""Scored frames were never trained on, and footage that only looks alike is still scored."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cct_jax._support.errors import InputError
from cct_jax.data.config import DataConfig
from cct_jax.data.copies.matching import Matcher
from cct_jax.data.copies.seen import Seen
from cct_jax.data.copies.signatures import TERMS, in_levels, sign
from cct_jax.data.datasets import open_dataset
from cct_jax.data.videos import read_clip
from cct_jax.data.windows import require_held_out
from tests.data.helpers import labelled, labels, save_npy, save_video, whole_clips


def scene(seed, frames=40, size=32, low=0, high=255):
    """A smooth random picture that pans."""
    small = np.random.default_rng(seed).integers(low, high, (4, 4 + frames // 4, 3), np.uint8)
    wide = np.asarray(Image.fromarray(small).resize((size + frames, size), Image.BILINEAR))
    return np.stack([wide[:, t : t + size] for t in range(frames)])


def sprite(seed, frames=40):
    """A small square that wanders over one background."""
    video = scene(0, 1).repeat(frames, axis=0)
    path = 14 + np.random.default_rng(seed).integers(-1, 2, (frames, 2)).cumsum(0)
    for frame, (y, x) in zip(video, path.clip(0, 28), strict=True):
        frame[y : y + 4, x : x + 4] = 255
    return video


def faint(seed):
    return scene(seed, low=112, high=144)


def save_lossy(path, video):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_video(path, video, "libx264", "yuv420p")


def config_of(path, resolution=16, **changes):
    return DataConfig("folder", str(path), resolution, window=4, context=1, **changes)


def open_folder(path, resolution=16, **changes):
    return open_dataset(config_of(path, resolution, **changes))


def seen_of(videos):
    return Seen.of([(str(i), 0, len(video)) for i, video in enumerate(videos)], map(sign, videos))


def covered(matcher, video, own=""):
    return {t for match in matcher.find(sign(video), own) for t in range(match.start, match.stop)}


def ranges(clips):
    return [(r.name, r.start, r.start + r.length) for r in clips.recordings]


def test_a_signature_holds_the_pictures_cosine_coefficients():
    wave = 40 * np.sqrt(2) * np.cos(np.pi * 2 * (np.arange(64) + 0.5) / 64)
    video = np.broadcast_to(np.rint(100 + wave)[:, None], (1, 64, 64, 3)).astype(np.uint8)
    expected = [{(0, 0, 0): 100, (0, 0, 2): 40}.get(term, 0) for term in TERMS]
    np.testing.assert_allclose(in_levels(sign(video))[0], expected, atol=0.3)


@pytest.mark.parametrize("make", [scene, sprite, faint])
def test_copies_are_found_and_clips_of_the_same_kind_are_not(make, tmp_path):
    videos = [make(seed) for seed in range(60)]
    matcher = Matcher(seen_of(videos))
    assert not any(covered(matcher, video, str(i)) for i, video in enumerate(videos))
    for video in videos[:3]:
        save_lossy(tmp_path / "copy.mp4", video)
        copy = read_clip(tmp_path / "copy.mp4")
        assert covered(matcher, copy) == set(range(40))
        assert covered(matcher, copy[5:38]) == set(range(33))
        joined = np.concatenate([make(100), copy, make(101)])
        assert set(range(40, 80)) <= covered(matcher, joined) <= set(range(37, 83))


def test_an_excerpt_between_cuts_is_found_and_so_is_half_the_frame_rate():
    video = scene(0, 200)
    matcher = Matcher(seen_of([video]))
    found = covered(matcher, np.concatenate([scene(1), video[61:101], scene(2)]))
    assert set(range(40, 80)) <= found <= set(range(37, 83))
    assert covered(matcher, video[::2]) == set(range(100))


def test_short_excerpts_and_overlapping_chunks_are_found():
    video = scene(0, 100)
    matcher = Matcher(seen_of([video[:60]]))
    assert covered(matcher, video[21:29]) == set(range(8))
    assert covered(matcher, video[41:]) == set(range(19))
    assert not covered(matcher, video[60:])


@pytest.mark.parametrize(("length", "stride"), [(16, 12), (32, 20), (32, 8), (16, 4)])
def test_no_frame_that_sliding_windows_share_is_scored(tmp_path, length, stride):
    video = scene(0, 200)
    for start in range(0, len(video) - length + 1, stride):
        side = "train" if start // stride % 5 else "test"
        save_npy(tmp_path / side / f"{start}.npy", video[start : start + length])
    save_npy(tmp_path / "test/new.npy", scene(1))
    dataset = open_folder(tmp_path)
    train, held_out = (
        {frame.tobytes() for video, _ in whole_clips(side) for frame in video}
        for side in (dataset.train, dataset.held_out)
    )
    assert len(held_out) >= 40 and not train & held_out


@pytest.mark.parametrize(
    "kept",
    [
        np.delete(np.arange(100), 50),
        np.insert(np.arange(100), 50, 50),
        *(np.arange(0, 100, pace).astype(int) for pace in (1.2, 1.25, 1 / 1.2, 3)),
    ],
)
def test_a_copy_with_other_timing_is_found(kept):
    matcher = Matcher(seen_of([scene(seed, 100) for seed in range(5)]))
    assert covered(matcher, scene(0, 100)[kept]) == set(range(len(kept)))


def test_a_still_or_black_stretch_is_no_copy():
    still, black = scene(0)[:1].repeat(120, axis=0), np.zeros((120, 32, 32, 3), np.uint8)
    matcher = Matcher(seen_of([np.concatenate([start, scene(1)]) for start in (still, black)]))
    for start in (still, black):
        assert not covered(matcher, np.concatenate([start, scene(2)]))
        assert not covered(matcher, start)


def test_mazes_are_not_copies_for_all_opening_with_a_spin():
    maze = open_dataset(DataConfig(resolution=16))
    videos = maze.held_out.read(np.array([(episode, 0) for episode in range(40)]), 60, 1).video
    matcher = Matcher(seen_of(videos))
    assert not any(covered(matcher, video, str(i)) for i, video in enumerate(videos))
    assert maze.unseen_by(maze.seen()).left_out == 0
    assert maze.seen() == open_dataset(DataConfig(resolution=8)).seen() != Seen()


def test_real_episodes_match_only_where_one_is_in_another(samples):
    videos = [read_clip(path) for path in sorted(samples.glob("dmlab_windows/*.mp4"))]
    matcher = Matcher(seen_of(videos))
    assert [i for i, video in enumerate(videos) if covered(matcher, video, str(i))] == [10, 53]
    assert np.abs(videos[10].astype(int) - videos[53][25:61]).mean() < 8


def test_twins_go_to_the_same_side(tmp_path):
    for seed in range(10):
        save_npy(tmp_path / f"take{seed}.npy", scene(seed))
        save_lossy(tmp_path / f"take{seed}_small.mp4", scene(seed)[seed % 3 :])
    dataset = open_folder(tmp_path, held_out_fraction=0.3)
    train, held_out = ([n[:5] for n, *_ in ranges(s)] for s in (dataset.train, dataset.held_out))
    assert held_out and train and not set(train) & set(held_out)
    assert len(train + held_out) == 20 and dataset.left_out == 0


def test_a_compilation_of_all_the_clips_leaves_some_to_score(tmp_path):
    for seed in range(5):
        save_npy(tmp_path / f"{seed}.npy", scene(seed))
    save_npy(tmp_path / "all.npy", np.concatenate([scene(seed) for seed in range(5)]))
    dataset = open_folder(tmp_path)
    train, held_out = (
        {frame.tobytes() for video, _ in whole_clips(side) for frame in video}
        for side in (dataset.train, dataset.held_out)
    )
    assert len(held_out) >= 40 and len(train) >= 120 and not train & held_out


def test_copies_in_the_test_folder_are_left_out_and_named_as_the_cause(tmp_path):
    for seed in range(3):
        save_npy(tmp_path / f"train/{seed}.npy", scene(seed))
    save_npy(tmp_path / "test/copy.npy", scene(0))
    with pytest.raises(InputError, match=r"40 held-out frames are left out.*a copy of them"):
        require_held_out(open_folder(tmp_path), config_of(tmp_path), 1, 4)

    save_lossy(tmp_path / "test/joined.mp4", np.concatenate([scene(1), scene(7)]))
    dataset = open_folder(tmp_path)
    assert ranges(dataset.held_out) == [("test/joined.mp4", 40, 80)] and dataset.left_out == 80
    assert dataset.unseen_by(dataset.seen()).held_out_fingerprint == dataset.held_out_fingerprint


def test_the_end_of_a_recording_that_repeats_itself_is_still_held_out(tmp_path):
    save_npy(tmp_path / "loop.npy", np.concatenate([scene(0)] * 4))
    assert ranges(open_folder(tmp_path).held_out) == [("loop.npy", 80, 160)]


@pytest.mark.parametrize(("make", "resolution"), [(labelled, 16), (scene, 8), (scene, 32)])
def test_a_folder_that_grows_scores_nothing_that_was_trained_on(tmp_path, make, resolution):
    clips = tmp_path / "clips"
    save_npy(clips / "clip0.npy", make(0, 100))
    open_folder(clips, resolution).seen().save(tmp_path / "seen")
    for seed in (1, 2):
        save_npy(clips / f"clip{seed}.npy", make(seed, 100))
    grown = open_folder(clips)
    assert ranges(grown.held_out) == [("clip0.npy", 0, 100)]

    unseen = grown.unseen_by(Seen.load(tmp_path / "seen") | grown.seen())
    assert ranges(unseen.held_out) == [("clip0.npy", 50, 100)] and unseen.left_out == 50
    assert unseen.fingerprint == grown.fingerprint
    assert unseen.held_out_fingerprint != grown.held_out_fingerprint


def test_the_held_out_fingerprint_ignores_the_training_side(tmp_path):
    for name, label in (("train/a", 0), ("test/b", 1)):
        save_npy(tmp_path / f"{name}.npy", labelled(label, 9))
    before = open_folder(tmp_path)
    save_npy(tmp_path / "train/c.npy", labelled(2, 9))
    after = open_folder(tmp_path)
    assert after.held_out_fingerprint == before.held_out_fingerprint
    assert after.fingerprint != before.fingerprint
    assert labels(whole_clips(after.held_out)[0][0])[0, 0] == 1


def test_a_union_is_the_same_in_any_order_and_survives_saving(tmp_path):
    a, b = seen_of([scene(0), scene(1, 9)]), seen_of([scene(0), scene(2, 70)])
    both = a | Seen(frozenset(["maze 1"])) | b
    assert a | b == b | a | a | Seen() != a and len(both.pieces) == 3
    both.save(tmp_path / "seen")
    loaded = Seen.load(tmp_path / "seen")
    assert loaded == both != a | b
    for video in (scene(0), scene(1, 9), scene(2, 70)):
        assert len(covered(Matcher(loaded), video)) == len(video)
    (tmp_path / "seen").write_bytes((tmp_path / "seen").read_bytes()[:-99])
    with pytest.raises(InputError, match="damaged"):
        Seen.load(tmp_path / "seen")


def test_a_record_of_version_1_still_finds_its_footage():
    """That file holds `seen_of([scene(0)])`, and is never regenerated."""
    assert len(covered(Matcher(Seen.load(Path(__file__).parent / "seen_v1.npz")), scene(0))) == 40
