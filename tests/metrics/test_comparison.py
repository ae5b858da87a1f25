from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cct_jax._support.errors import InputError
from cct_jax.data.videos import read_clip
from cct_jax.metrics.clips import ClipSet
from cct_jax.metrics.comparison import compare
from cct_jax.metrics.copied_context import copied_frames
from cct_jax.metrics.pairing import partners
from tests.data.footage import save_animation, save_timed
from tests.data.helpers import save_images, save_npy
from tests.metrics.helpers import noise


def pans(seed, clips=4, frames=12, size=32):
    """Smooth random pictures that move a pixel a frame."""
    pictures = (Image.fromarray(small) for small in noise(clips, 6, 9, seed=seed))
    wide = np.stack([p.resize((size + frames, size), Image.Resampling.BILINEAR) for p in pictures])
    return np.stack([wide[:, :, t : t + size] for t in range(frames)], axis=1)


REAL, OTHER = pans(0), pans(1)
TIME = np.arange(1, 13)[:, None, None, None]


def with_noise(clips, deviation):
    grain = np.random.default_rng(0).normal(size=clips.shape) * deviation
    return np.rint(clips + grain).clip(0, 255).astype(np.uint8)


def through_codec(clips, folder):
    for index, clip in enumerate(clips):
        save_timed(folder / f"{index}.mp4", clip, 40 * np.arange(len(clip)), crf="23")
    return folder


def compared(generated, real, **changes):
    options = {"context": 0, "pairing": "names", "needs_pairs": True, "any_rate": False} | changes
    return compare(ClipSet(generated, "generated"), ClipSet(real, "real"), None, **options)


LOSSES = {
    "none": lambda clips, folder: clips,
    "codec": through_codec,
    "resize": lambda clips, folder: [
        [np.asarray(Image.fromarray(frame).reduce(2).resize((32, 32))) for frame in clip]
        for clip in clips
    ],
    "autoencoder": lambda clips, folder: with_noise(clips * 0.97 + 5, 4),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("context", [0, 1, 4])
def test_copied_context_is_found_through_a_loss(tmp_path, loss, context):
    astray = np.where(context < TIME, 0.4 + 0.02 * TIME, 0)
    rollouts = np.rint(REAL * (1 - astray) + OTHER * astray).astype(np.uint8)
    generated = ClipSet(LOSSES[loss](rollouts, tmp_path), "generated")
    assert copied_frames(generated, ClipSet(REAL, "real"), is_paired=True) == context
    test_set = ClipSet(np.concatenate([pans(2), REAL[::-1]]), "real")
    assert copied_frames(generated, test_set, is_paired=False) == context


@pytest.mark.parametrize("growth", [0, 3, 2 * TIME, 3 * TIME**0.5, TIME**2 / 2, 1.5**TIME])
@pytest.mark.parametrize("is_still", [False, True])
def test_an_error_that_only_grows_is_not_context(growth, is_still):
    real = REAL[:, [0] * 12] if is_still else REAL
    assert copied_frames(ClipSet(with_noise(real, growth), "a"), ClipSet(real, "b"), True) == 0


def test_context_that_is_exact_only_at_first_is_found_whole():
    deviation = np.select([TIME == 1, TIME <= 4], [0, 2], 20 + TIME)
    assert copied_frames(ClipSet(with_noise(REAL, deviation), "a"), ClipSet(REAL, "b"), True) == 4


def test_one_lossy_frame_is_found_before_an_error_that_doubles():
    deviation = np.where(TIME == 1, 3, np.minimum(2.5 * 2.0**TIME, 40))
    assert copied_frames(ClipSet(with_noise(REAL, deviation), "a"), ClipSet(REAL, "b"), True) == 1


def test_a_codec_alone_or_a_cut_in_one_clip_is_not_context(tmp_path):
    real, generated = ClipSet(REAL, "real"), with_noise(REAL, 2)
    assert copied_frames(ClipSet(through_codec(REAL, tmp_path), "a"), real, True) == 0
    generated[0, 5:] = OTHER[0, 5:]
    assert copied_frames(ClipSet(generated, "a"), real, True) == 0


@pytest.mark.parametrize(
    ("generated", "real"),
    [
        ("walk_gen walk_fast_gen run_gen run_away_gen", "walk walk_fast run run_away"),
        ("walk_gen walk_fast_gen", "walk walk_fast"),
        ("walkGen walk_fastGen", "walk walk_fast"),
        ("pred_1 pred_2 pred_10", "gt-001 gt-002 gt-010"),
        ("s0_clip0_v2 s0_clip1_v2", "0 1"),
        ("a/0/pred a/1/pred b/0/pred", "a/0/gt a/1/gt b/0/gt"),
        ("0_a_red_car 1_two_cats 2_3_dogs", "0 1 2"),
        ("Cafe\u0301 bar", "caf\u00e9 Bar"),
        ("a A", "a A"),
    ],
)
def test_names_pair_by_what_is_their_own(generated, real):
    generated, real = generated.split(), real.split()
    assert partners(generated[::-1], real) == list(range(len(real)))[::-1]


@pytest.mark.parametrize(
    ("generated", "real"),
    [
        ("pred_1 pred_2 pred_3", "gt_0 gt_1 gt_2"),
        ("pred_10 pred_11", "gt_0 gt_1"),
        ("0 1", "beach city"),
        ("0_a 0_b 1_a", "0 1 2"),
        ("a a b", "a b c"),
        ("s1_take2 s2_take1", "s1_take1 s2_take2"),
        ("0_run 1_walk 2_jump", "0_jump 1_run 2_walk"),
    ],
)
def test_names_that_leave_doubt_do_not_pair(generated, real):
    assert partners(generated.split(), real.split()) is None


def test_pairs_cross_forms_and_unrelated_names_still_make_sets(tmp_path):
    for name, clip in zip(["cam", "cam-2"], REAL, strict=False):
        save_images(tmp_path / "real" / name, clip)
        save_npy(tmp_path / "generated" / f"{name}.npy", clip)
    folders = tmp_path / "generated", tmp_path / "real"
    sets = compared(*folders)
    np.testing.assert_array_equal(list(sets.generated), list(sets.real))
    (tmp_path / "generated/cam.npy").rename(tmp_path / "generated/other.npy")
    assert "have no one partner" in compared(*folders, needs_pairs=False).no_pairs


def test_unequal_frame_rates_are_refused(tmp_path):
    def at(*rates):
        folder = tmp_path / "-".join(map(str, rates))
        for index, rate in enumerate(rates):
            save_timed(folder / f"{index}.mkv", REAL[index % 4], np.arange(12) * 1000 / rate)
        return folder

    unequal = [((8, 8), (24, 24)), ((25, 25), (25, 24)), ((8, 8), (24, 30, 24))]
    for generated, real in [*unequal, ((8, 8), (24, 24, 6, 24, 24))]:
        with pytest.raises(InputError, match=r"frames a second and .* has 24"):
            compared(at(*generated), at(*real))
    for index in range(2):
        save_animation(tmp_path / f"{index}.gif", REAL[index], duration=1000 / 30)
    gifs = [tmp_path / "0.gif", tmp_path / "1.gif"]
    for sets in (
        compared(at(8, 8), at(24, 24), any_rate=True),
        compared(at(29.97, 24), at(30, 24)),
        compared(at(25, 25), at(24, 30, 24)),
        compared(gifs, at(30, 30)),
    ):
        np.testing.assert_array_equal(sets.generated[0], read_clip(Path(sets.generated.label(0))))
