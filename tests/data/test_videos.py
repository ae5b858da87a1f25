import io
import json
import struct
import tracemalloc

import av
import jax
import numpy as np
import pytest
from PIL import Image

import cct_jax
from cct_jax._support.errors import InputError
from cct_jax.data.videos import (
    as_uint8_video,
    find_clips,
    float_range,
    read_clip,
    stream_clip,
    stream_with_breaks,
    survey,
)
from tests.data.footage import save_animation, stretches
from tests.data.helpers import noise, save_images, save_npy, save_video, serve, write_files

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
    "notes.npz": lambda path, video: np.savez(path, obs=video, info=np.array({"fps": 25}, object)),
    "fortran.npy": lambda path, video: save_npy(path, np.asfortranarray(video / 255)),
    "a.nut": save_video,
    "a.webp": lambda path, video: save_animation(path, video, lossless=True),
    "a.png": lambda path, video: save_animation(path, video),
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
    save_animation(tmp_path / "turned.png", np.rot90(VIDEO, axes=(1, 2)), exif=exif)
    np.testing.assert_array_equal(read_clip(tmp_path / "turned.png"), VIDEO)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_every_orientation_tag_is_applied(tmp_path, turns, mirrored):
    # The track's matrix multiplies the row (x, y), with y down.
    clockwise, mirror = np.array([[0, 1], [-1, 0]]), np.diag([-1 if mirrored else 1, 1])
    (a, b), (c, d) = mirror @ np.linalg.matrix_power(clockwise, turns) << 16
    path = tmp_path / "phone.mov"
    save_video(path, VIDEO)
    data = bytearray(path.read_bytes())
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
    path.write_bytes(data)
    shown = np.rot90(VIDEO[:, :, ::-1] if mirrored else VIDEO, -turns, axes=(1, 2))
    np.testing.assert_array_equal(read_clip(path), shown)


@pytest.mark.parametrize(("full", "transfer"), [(False, 1), (True, 1), (False, 9)])
def test_bt709_colours_follow_their_tags(tmp_path, full, transfer):
    rgb = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [20, 20, 20]])
    luma = rgb @ [0.2126, 0.7152, 0.0722]
    yuv = np.stack([luma, (rgb[:, 2] - luma) / 1.8556, (rgb[:, 0] - luma) / 1.5748], 1)
    yuv = yuv + np.array([0, 128, 128]) if full else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "0"}, width=16, height=16)
        codec = stream.codec_context
        codec.colorspace, codec.color_trc, codec.color_range = 1, transfer, 1 + full
        for pixel in np.rint(yuv).astype(np.uint8):
            planes = np.repeat(pixel, [256, 64, 64]).reshape(24, 16)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    np.testing.assert_allclose(read_clip(tmp_path / "a.mp4")[:, 8, 8].astype(int), rgb, atol=3)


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
        (VIDEO / 255 - 0.5, "unclear"),
        (np.zeros((20, 12, 8, 8), np.uint8), "swapaxes"),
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
        cct_jax.save_video(path, VIDEO)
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


def test_a_gap_in_padded_numbers_is_not_taken_for_a_clock(tmp_path):
    for number in (58, 59, 100, 101):
        Image.fromarray(VIDEO[0]).save(tmp_path / f"frame_{number:06}.png")
    with pytest.raises(InputError, match="missing frames between frame_000059"):
        read_clip(tmp_path)


def test_several_clips_in_one_array_are_never_joined(tmp_path):
    save_npy(tmp_path / "a.npy", np.stack([VIDEO, GREY]))
    np.testing.assert_array_equal(stretches(tmp_path / "a.npy"), [VIDEO, GREY])
    assert next(stream_with_breaks(tmp_path / "a.npy")).is_fault is False
    with pytest.raises(InputError, match="several clips"):
        read_clip(tmp_path / "a.npy", max_frames=2)


def test_written_mp4_is_what_browsers_play(tmp_path):
    cct_jax.save_video(tmp_path / "new/a.mp4", RAMP[:, :15], fps=12.5)
    data = (tmp_path / "new/a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat") and b"crf=14" in data
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        assert (stream.cctx.codec.name, stream.cctx.pix_fmt) == ("h264", "yuv420p")
        assert stream.average_rate == 12.5
    np.testing.assert_allclose(read_clip(tmp_path / "new/a.mp4").astype(int), RAMP, atol=3)


def test_written_gif_reads_back(tmp_path):
    cct_jax.save_video(tmp_path / "a.gif", RAMP)
    np.testing.assert_array_equal(read_clip(tmp_path / "a.gif"), RAMP)
    assert [path.name for path in tmp_path.iterdir()] == ["a.gif"]


@pytest.mark.parametrize("name", ["a.mkv", "a.npy", "a.NPY"])
def test_lossless_forms_keep_every_pixel_of_bytes_and_floats(tmp_path, name):
    video = noise(0)[:, :5, :7]
    for frames, given in (
        (video, None),
        (video / 127.5 - 1, None),
        (video / 255 - 0.5, (-0.5, 0.5)),
    ):
        path = cct_jax.save_video(tmp_path / name, frames, pixel_range=given)
        np.testing.assert_array_equal(read_clip(path), video)


@pytest.mark.parametrize(
    ("name", "frames", "options", "message"),
    [
        ("a.txt", RAMP, {}, "choose from .mp4"),
        ("a.mp4", RAMP[None], {}, "several clips"),
        ("a.mp4", RAMP / 255 - 0.5, {}, "pixel_range="),
        ("a.gif", RAMP, {"fps": 0}, "fps is 0"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, name, frames, options, message):
    with pytest.raises(InputError, match=message):
        cct_jax.save_video(tmp_path / name, frames, **options)
    assert not list(tmp_path.iterdir())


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


NAMINGS = {
    "stride": lambda t: f"f{5 * t}",
    "negative": lambda t: f"t_{t - 4}",
    "decimal": lambda t: f"{round(0.013 + t * 0.033, 3)}",
    "whole and decimal": lambda t: f"{t / 4:g}",
    "dotted counter": lambda t: f"take1.{t + 1}",
    "jittered seconds": lambda t: f"{1305031102.9 + t / 30 + t % 3 / 300:.6f}",
    "seconds and nanoseconds": lambda t: f"{1305031159 + t // 4}_{t % 4 * 250_000_000:09}",
    "counter and time": lambda t: f"{t:04}_{t * t}ms",
    "clock": lambda t: f"cam2_12-{(55 + t) // 60:02}-{(55 + t) % 60:02}",
    "dotted clock": lambda t: f"9.{(55 + t) // 60:02}.{(55 + t) % 60:02}",
    "compact clock": lambda t: f"IMG_12{(55 + t) // 60:02}{(55 + t) % 60:02}",
    "new year": lambda t: str(
        np.datetime64("2023-12-31T23:59:59.8") + np.timedelta64(40 * t, "ms")
    ),
    "days": lambda t: str(np.datetime64("2024-02-24") + np.timedelta64(t, "D")),
}


@pytest.mark.parametrize("naming", NAMINGS)
def test_images_are_ordered_by_value_and_a_gap_is_a_break(tmp_path, naming):
    paths = [tmp_path / f"{NAMINGS[naming](t)}.png" for t in range(12)]
    for path, frame in zip(paths, VIDEO, strict=True):
        Image.fromarray(frame).save(path)
    np.testing.assert_array_equal(read_clip(tmp_path), VIDEO)
    paths[7].unlink()
    paths[2].write_bytes(b"damaged")
    found = stretches(tmp_path)
    assert [len(stretch) for stretch in found] == [2, 4, 4]
    np.testing.assert_array_equal(np.concatenate(found), np.delete(VIDEO, [2, 7], axis=0))
    Image.fromarray(VIDEO[2]).save(paths[2])
    with pytest.raises(InputError, match=f"missing frames between {paths[6].name}"):
        read_clip(tmp_path)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.MTS", "libx264"),
        ("a.ts", "mpeg2video"),
        ("a.flv", "flv"),
        ("a.h264", "libx264"),
        ("a.m2v", "mpeg2video"),
    ],
)
def test_containers_are_found_by_content(tmp_path, name, codec):
    save_video(tmp_path / name.lower(), RAMP, codec, "yuv420p")
    (tmp_path / name.lower()).rename(tmp_path / name)
    assert survey(tmp_path) == ([tmp_path / name], [])
    np.testing.assert_allclose(read_clip(tmp_path / name).astype(int), RAMP, atol=6)


def test_what_is_not_a_clip_is_counted(tmp_path):
    for number in range(2):
        save_animation(tmp_path / f"out_{number}.webp", VIDEO)
        Image.fromarray(VIDEO[0]).save(tmp_path / f"out_{number}.png")
    save_animation(tmp_path / "out_2.webp", VIDEO[[0, 0]])  # This one is frozen.
    for name in ("logo.gif", "photo.ppm", "photo.tga"):
        Image.fromarray(VIDEO[0]).save(tmp_path / name)
    with av.open(str(tmp_path / "sound.wav"), "w") as container:
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        silence.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000, layout="mono").encode(silence))
    others = {
        "a.txt": b"a line\n" * 2000,
        "a.ts": b"let a = 1",
        "a.bin": bytes(16000),
        "empty": b"",
    }
    write_files(tmp_path, others | {"weights.pt": noise(0, 99).tobytes()})
    found = survey(tmp_path)
    assert found.clips == [tmp_path / f"out_{number}.webp" for number in range(3)]
    assert "passed over 11 files" in found.note()


def test_a_playlist_opens_no_other_file_or_address(tmp_path):
    save_video(tmp_path / "other.ts", RAMP, "libx264", "yuv420p")
    with serve({"a.tar.ts": (tmp_path / "other.ts").read_bytes()}) as server:
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        playlists = {
            "remote.m3u8": hls.format(f"{server.url}/a.tar.ts"),
            "local.m3u8": hls.format("other.ts"),
            "concat.mp4": "ffconcat version 1.0\nfile other.ts\n",
        }
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(InputError, match="not a video"):
                read_clip(tmp_path / name)
        assert not server.downloads


def test_workdirs_and_the_cache_are_never_clips(tmp_path, monkeypatch):
    monkeypatch.setenv("CCT_CACHE_DIR", str(tmp_path / "cache"))
    ours = json.dumps({"format_version": 2, "diffusion": {}}).encode()
    real = "runs/a/rollouts/r/real/0.npy"
    files = dict.fromkeys(["mine/0.npy", real, "runs/a/mine.npy", "cache/features/0.npy"], b"")
    write_files(tmp_path, files | {"runs/a/config.json": ours, "mine/config.json": b'{"fps": 9}'})
    assert find_clips(tmp_path) == [tmp_path / "mine/0.npy"]
    assert find_clips(tmp_path / "runs/a") == [tmp_path / "runs/a/mine.npy"]
    assert find_clips((tmp_path / real).parent) == [tmp_path / real]
    write_files(tmp_path, {"runs/a/checkpoints/5/checkpoint.json": b""})
    (tmp_path / "runs/a/config.json").unlink()
    assert find_clips(tmp_path) == [tmp_path / "mine/0.npy"]


def test_one_range_serves_a_whole_set(tmp_path):
    def decided(*arrays, given=None):
        paths = [tmp_path / f"{i}.npz" for i in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            np.savez(path, video=array, depth=array[..., :1] * 9)
        pixel_range = float_range(paths, "the set", "--range", given)
        return pixel_range, read_clip(paths[0], pixel_range=pixel_range)

    bright, signed = VIDEO // 2 + 128, VIDEO / 127.5 - 1
    for arrays, given, expected, first in (
        ([bright / 127.5 - 1, signed, signed, VIDEO * np.nan], None, (-1, 1), bright),
        ([VIDEO // 64 * 1.0, VIDEO * 1.0], None, (0, 255), VIDEO // 64),
        ([VIDEO / 255 - 0.5], "-0.5..0.5", (-0.5, 0.5), VIDEO),
        ([np.where(VIDEO == 255, 1.1, signed)], (-1, 1), (-1, 1), VIDEO),
        ([VIDEO.astype(np.uint16) * 257], "0,65535", (0, 65535), VIDEO),
        ([VIDEO], None, None, VIDEO),
    ):
        pixel_range, clip = decided(*arrays, given=given)
        assert pixel_range == expected
        np.testing.assert_array_equal(clip, first)
    for arrays in ([VIDEO / 255 - 0.5], [VIDEO / 255, signed, signed], [VIDEO / 255, VIDEO * 1.0]):
        with pytest.raises(InputError, match=r"unclear.*--range="):
            decided(*arrays)
    stray = np.arange(VIDEO.size).reshape(VIDEO.shape) == 0
    for faint, value in ((VIDEO / 255 - 0.5, 0.8), (VIDEO / 200, 9)):
        with pytest.raises(InputError, match="unclear"):
            decided(np.where(stray, value, faint), faint, faint)
    with pytest.raises(InputError, match=r"far outside its range of 0\.\.1"):
        decided(signed, given="0..1")


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_float_arrays_stream(tmp_path, monkeypatch, save):
    monkeypatch.setattr("cct_jax.data.video.array_files.BLOCK_BYTES", 2**14)
    video = np.full((400, 32, 32, 3), 0.2, np.float32)
    video[-1] = -1  # Only the last frame shows the range.
    save(tmp_path / "long", video)
    tracemalloc.start()
    values = [frame[0, 0, 0] for frame in stream_clip(next(tmp_path.iterdir()))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values == [153] * 399 + [0]
    assert peak < video.nbytes / 10
