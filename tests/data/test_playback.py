import av
import numpy as np
import pytest

from cct_jax._support.errors import InputError
from cct_jax.data.video.frame_times import frame_period, holds
from cct_jax.data.videos import frame_rate, read_clip
from tests.data.footage import save_animation, save_timed, stretches
from tests.data.helpers import noise

GREYS = np.broadcast_to(np.arange(10, 250, 20, np.uint8)[:, None, None, None], (12, 16, 16, 3))


def numbers(video):
    return (video.mean((1, 2, 3)) // 20).astype(int).tolist()


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx"), ("a.ts", "libx264")]
)
def test_variable_rate_video_keeps_its_pauses(tmp_path, name, codec):
    slots = np.array([0, 1, 2, 3, 10, 11, 12, 20, 21, 22, 23, 24])
    save_timed(tmp_path / name, GREYS, slots * 1000 / 30, codec)
    on_screen = np.searchsorted(slots, range(25), "right") - 1
    assert numbers(read_clip(tmp_path / name)) == on_screen.tolist()
    assert frame_rate(tmp_path / name) == pytest.approx(30, 0.01)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
@pytest.mark.parametrize("shown", [[0, 1, 2, 3, 3, 3, 3, 4, 5, 5], [0, 0, 1, 2, *[3] * 20]])
def test_animations_keep_their_pauses(tmp_path, name, shown):
    save_animation(tmp_path / name, GREYS[shown])  # Pillow merges equal frames.
    assert numbers(read_clip(tmp_path / name)) == shown
    assert frame_rate(tmp_path / name) == pytest.approx(10)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.flv"])
def test_jitter_neither_repeats_nor_drops_frames(tmp_path, name):
    jitter = np.random.default_rng(0).uniform(0, 12, 12)
    save_timed(tmp_path / name, GREYS, np.arange(12) * 1001 / 30 + jitter)
    assert numbers(read_clip(tmp_path / name)) == list(range(12))


@pytest.mark.parametrize("seed", range(5))
def test_steady_clocks_are_left_alone_and_changes_of_rate_are_followed(seed):
    rng = np.random.default_rng(seed)
    for times in (
        np.rint(np.arange(9000) * 1001 / 60),
        np.rint(np.arange(300) * 100 / 24),
        np.arange(9000) + rng.uniform(-0.3, 0.3, 9000),
        np.cumsum(rng.uniform(0.85, 1.15, 9000)),
    ):
        assert set(holds(np.diff(times), frame_period(np.diff(times)))) == {1}
    durations = np.repeat([1, *rng.uniform(1.6, 4, 3), 0.4], [200, 50, 50, 50, 20])
    assert frame_period(durations) == 1
    assert np.abs(np.cumsum(holds(durations, 1) - durations)).max() < 1


def test_frames_that_arrived_in_bursts_are_not_multiplied(tmp_path):
    save_timed(tmp_path / "a.mkv", GREYS, [100 * (t // 3) + t % 3 for t in range(12)])
    assert numbers(read_clip(tmp_path / "a.mkv")) == list(range(12))


def test_an_endless_pause_is_a_break(tmp_path):
    save_timed(tmp_path / "a.mkv", GREYS, 40 * np.r_[0:5, 90_000:90_007])
    assert [len(stretch) for stretch in stretches(tmp_path / "a.mkv")] == [5, 7]
    with pytest.raises(InputError, match="pauses for 89,996 frames"):
        read_clip(tmp_path / "a.mkv")


@pytest.mark.parametrize(
    ("codec", "options", "part"),
    [
        ("libx264", {"bf": "0", "sc_threshold": "0"}, "whole"),
        ("libx264", {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}, "whole"),
        ("libx264", {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}, "end"),
        ("mpeg4", {"bf": "2", "sc_threshold": "1000000000"}, "end"),
        ("libx265", {"x265-params": "log-level=none:scenecut=0:pools=none"}, "whole"),
    ],
)
def test_the_stretches_around_a_damaged_frame_are_exact(tmp_path, codec, options, part):
    path = tmp_path / "camera.mp4"
    save_timed(path, noise(0, 48, 32, 32), 40 * np.arange(48), codec, g="12", **options)
    intact = read_clip(path)
    with av.open(str(path)) as container:
        packet = list(container.demux())[17]
    start = packet.pos + (0 if part == "whole" else packet.size // 2)
    data = bytearray(path.read_bytes())
    data[start : packet.pos + packet.size] = bytes(packet.pos + packet.size - start)
    path.write_bytes(data)
    before, after = stretches(path)
    assert len(before) >= 12
    assert len(after) == 24
    np.testing.assert_array_equal(before, intact[: len(before)])
    np.testing.assert_array_equal(after, intact[24:])
    with pytest.raises(InputError, match=r"camera\.mp4 is corrupt"):
        read_clip(path)


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_frames_that_a_container_loses_in_silence_are_no_pause(tmp_path, name):
    path = tmp_path / name
    save_timed(path, noise(0, 48, 32, 32), 40 * np.arange(48), g="12", sc_threshold="0")
    intact = read_clip(path)
    with av.open(str(path)) as container:
        packet = list(container.demux())[18]
    data = bytearray(path.read_bytes())
    start = data.index(bytes(packet)[:60]) - (8 if name == "a.mkv" else 0)
    data[start : start + 100] = bytes(100)
    path.write_bytes(data)
    before, after = stretches(path)
    assert len(before) >= 12
    np.testing.assert_array_equal(before, intact[: len(before)])
    np.testing.assert_array_equal(after, intact[24:])


def test_a_matroska_file_that_lost_only_its_last_frames_is_cut_short(tmp_path):
    path = tmp_path / "a.mkv"
    save_timed(path, noise(0, 48, 16, 16), 40 * np.arange(48))
    path.write_bytes(path.read_bytes()[:-200])
    assert 40 < len(stretches(path)[0]) < 48
    with pytest.raises(InputError, match="cut short"):
        read_clip(path)
