import io

import av
import jax
import numpy as np
import pytest
from PIL import Image

from cct_jax.data.video_writer import write_gif, write_mp4
from cct_jax.data.videos import as_uint8_video, find_clips, read_clip
from cct_jax.errors import InputError
from tests.data.helpers import noise, save_images, save_npy, save_video, write_files

VIDEO = noise(0, 12, 16, 24)
GREY = np.repeat(VIDEO[..., :1], 3, axis=-1)
RGBA = np.concatenate([VIDEO, np.full_like(VIDEO[..., :1], 255)], axis=-1)
RAMP = np.broadcast_to(np.arange(10, 250, 20, dtype=np.uint8)[:, None, None, None], VIDEO.shape)

LOSSLESS = {
    "a.mov": save_video,
    "é b.AVI": save_video,
    "a: b.mkv": lambda path, video: save_video(path, video, "ffv1", "bgr0"),
    "a.NPY": save_npy,
    "named.npz": lambda path, video: np.savez(path, depth=video[..., 0], video=video),
    "unnamed.npz": lambda path, video: np.savez(path, np.arange(12), video[None]),
    "plain": save_images,
    "alpha": lambda path, video: save_images(path, RGBA, "cam2 ({}).PNG"),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_formats_come_back_exactly(tmp_path, name):
    LOSSLESS[name](tmp_path / name, VIDEO)
    assert find_clips(tmp_path) == [tmp_path / name]
    np.testing.assert_array_equal(read_clip(tmp_path / name), VIDEO)
    np.testing.assert_array_equal(read_clip(tmp_path / name, max_frames=5), VIDEO[:5])


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_lossy_formats_decode_as_pyav_does(tmp_path, name, codec):
    save_video(tmp_path / name, VIDEO, codec, "yuv420p")
    with av.open(tmp_path / name) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    np.testing.assert_array_equal(read_clip(tmp_path / name), expected)


def test_clips_are_found_in_natural_order_without_strays(tmp_path):
    clips = ["a/2.mp4", "a/10.MP4", "B/frames", "c.npz"]
    strays = ["._c.npz", "__MACOSX/a/2.mp4", ".git/x.mp4", "notes.txt", "a/2.jpg", "a/10.jpg"]
    images = ["B/frames/1.png", "B/frames/2.png", "B/cover.png", "B/logo2.png"]
    write_files(tmp_path, dict.fromkeys([*clips[:2], "c.npz", *strays, *images], b""))
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_clips(tmp_path) == [tmp_path / name for name in clips]


def test_sixteen_bit_and_rotated_images(tmp_path):
    save_images(tmp_path / "deep", VIDEO[..., 0].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_clip(tmp_path / "deep"), GREY)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    for number, frame in enumerate(VIDEO):
        Image.fromarray(np.rot90(frame)).save(tmp_path / f"{number}.png", exif=exif)
    np.testing.assert_array_equal(read_clip(tmp_path), VIDEO)


def test_a_phone_rotation_tag_is_applied(tmp_path):
    path = tmp_path / "phone.mov"
    save_video(path, np.ascontiguousarray(np.rot90(VIDEO, axes=(1, 2))))
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    portrait = [0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30]  # a quarter turn clockwise
    data[matrix : matrix + 36] = np.array(portrait, ">i4").tobytes()
    path.write_bytes(data)
    np.testing.assert_array_equal(read_clip(path), VIDEO)


def test_the_crop_is_square_on_screen_when_pixels_are_not(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = 2

    video = np.zeros((2, 16, 16, 3), np.uint8)
    video[:, :, 4:12] = 200
    save_video(tmp_path / "a.mov", video, configure=widen)
    assert (read_clip(tmp_path / "a.mov", 4) == 200).all()


def test_resizing_is_antialiased_bilinear_of_the_centre(tmp_path):
    save_npy(tmp_path / "a.npy", VIDEO)
    expected = jax.image.resize(VIDEO[:, :, 4:20].astype(float), (12, 8, 8, 3), "linear")
    np.testing.assert_allclose(read_clip(tmp_path / "a.npy", 8), expected, atol=1)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (VIDEO / 255, VIDEO),
        ((VIDEO / 255).astype(np.float16), VIDEO),
        (VIDEO / 127.5 - 1, VIDEO),
        (VIDEO.astype(np.float32), VIDEO),
        (VIDEO.astype(np.int64)[None], VIDEO[None]),
        (RGBA, VIDEO),
        (VIDEO[..., 0], GREY),
        (VIDEO[..., :1], GREY),
    ],
)
def test_clear_arrays_are_converted(array, expected):
    np.testing.assert_array_equal(as_uint8_video(array, "clip"), expected, strict=True)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (VIDEO.transpose(0, 3, 1, 2), "channels first"),
        (VIDEO.transpose(3, 0, 1, 2), "channels first"),
        (VIDEO[0], "single image"),
        (VIDEO[:0], "shape"),
        (VIDEO / 250 - 0.01, "unclear"),
        (VIDEO / 100, "unclear"),
        (VIDEO.astype(np.uint16) * 257, "unclear"),
        (VIDEO * np.nan, "NaN"),
        (VIDEO > 0, "bool"),
    ],
)
def test_unclear_arrays_are_refused(array, cause):
    with pytest.raises(InputError, match=f"^clip .*{cause}"):
        as_uint8_video(array, "clip")


@pytest.mark.parametrize("name", [name for name in LOSSLESS if "." in name] + ["web.mp4", "a.gif"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_file_cut_short_is_refused_by_name(tmp_path, name, share):
    path = tmp_path / name
    if name == "web.mp4":
        save_video(path, noise(0, 40, 32, 32), "mpeg4", "yuv420p", {"movflags": "faststart"})
    elif name == "a.gif":
        write_gif(path, VIDEO, 10)
    else:
        LOSSLESS[name](path, VIDEO)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_clip(path)


@pytest.mark.parametrize("patterns", [("rgb{}.png", "mask{}.png"), ("1_{}.png", "2_{}.png")])
def test_mixed_image_sequences_are_refused(tmp_path, patterns):
    for pattern in patterns:
        save_images(tmp_path, VIDEO, pattern)
    with pytest.raises(InputError, match="several image sequences"):
        read_clip(tmp_path)


def test_several_clips_in_one_array_are_refused(tmp_path):
    save_npy(tmp_path / "a.npy", np.stack([VIDEO, VIDEO]))
    with pytest.raises(InputError, match="several clips"):
        read_clip(tmp_path / "a.npy")


def test_written_mp4_is_what_browsers_play(tmp_path):
    write_mp4(tmp_path / "new/a.mp4", RAMP[:, :15], 12.5)
    data = (tmp_path / "new/a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12.5)
    np.testing.assert_allclose(read_clip(tmp_path / "new/a.mp4").astype(int), RAMP, atol=3)


def test_written_gif_reads_back(tmp_path):
    write_gif(tmp_path / "a.gif", RAMP, 10)
    np.testing.assert_array_equal(read_clip(tmp_path / "a.gif"), RAMP)
    assert [path.name for path in tmp_path.iterdir()] == ["a.gif"]


def test_tags_that_are_not_utf8_are_no_obstacle(tmp_path):
    path, video = tmp_path / "old camera.avi", noise(0)
    save_video(path, video, configure=lambda stream: stream.container.metadata.update(title="cafX"))
    assert b"cafX" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafX", "café".encode("latin-1")))
    np.testing.assert_array_equal(read_clip(path), video)


def test_a_clip_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    save_npy(tmp_path / "long.npy", VIDEO)
    monkeypatch.setattr("cct_jax.data.videos.MAX_CLIP_BYTES", VIDEO[:11].nbytes)
    np.testing.assert_array_equal(read_clip(tmp_path / "long.npy", max_frames=11), VIDEO[:11])
    with pytest.raises(InputError, match=r"past the limit .*11 frames"):
        read_clip(tmp_path / "long.npy")
