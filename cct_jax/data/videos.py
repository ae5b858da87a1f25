"""Finds and reads clips as people save them: video files, arrays and folders of images."""

import contextlib
import itertools
import os
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from cct_jax.data.array_files import map_npy, read_member
from cct_jax.errors import InputError, require

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg"}
ARRAY_SUFFIXES = {".npz", ".npy"}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff"}
VIDEO_KEYS = ("video", "frames")
MAX_CLIP_BYTES = 4 * 2**30
# What NumPy and Pillow raise on a damaged file.
READ_ERRORS = (OSError, ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error)

Frame = UInt8[np.ndarray, "height width 3"]


def natural_key(name: object) -> tuple[list[Any], str]:
    """Sorts 2 before 10, whatever the case and however accents are encoded."""
    text = unicodedata.normalize("NFC", str(name))
    pieces = re.split(r"(\d+)", text.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], text


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "$RECYCLE.BIN", "@eaDir")


def find_clips(folder: Path) -> list[Path]:
    """Every clip at or below `folder`, in natural order."""
    require(folder.exists(), f"{folder} does not exist")
    if not folder.is_dir():
        return [folder]
    clips, visited = [], set()
    for root, folders, files in os.walk(folder, followlinks=True):
        here = Path(root)
        if here.resolve() in visited:  # a link back to a folder already read
            folders.clear()
            continue
        visited.add(here.resolve())
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        paths = [here / name for name in files if not is_hidden(name)]
        clips += [path for path in paths if _is_clip_file(path)]
        if image_sequences(paths):
            clips.append(here)
    return sorted(clips, key=lambda path: natural_key(path.relative_to(folder).as_posix()))


def read_clip(
    path: Path, resolution: int | None = None, max_frames: int | None = None
) -> UInt8[np.ndarray, "time height width 3"]:
    """A clip's frames: upright, and with `resolution` centre-cropped to a square of that size."""
    with contextlib.closing(stream_clip(path, resolution)) as stream:
        frames = list(itertools.islice(stream, 1))
        require(frames, f"{path} holds no frames")
        limit = MAX_CLIP_BYTES // frames[0].nbytes
        frames += itertools.islice(stream, min(limit, (max_frames or limit + 1) - 1))
    require(
        len(frames) <= limit,
        f"{path} is past the limit of {MAX_CLIP_BYTES / 2**30:g} GiB for one decoded clip "
        f"({limit:,} frames of this size); read fewer frames, or at a lower resolution",
    )
    require(len({frame.shape for frame in frames}) == 1, f"{path} has frames of different sizes")
    return np.stack(frames)


def stream_clip(path: Path, resolution: int | None = None) -> Generator[Frame, None, None]:
    """`read_clip` a frame at a time, for recordings too long to hold."""
    require(path.exists(), f"{path} does not exist")
    file_frames = _array_frames if path.suffix.lower() in ARRAY_SUFFIXES else _video_frames
    frames = _image_frames(path) if path.is_dir() else file_frames(path)
    try:
        for frame, pixel_aspect in frames:
            yield frame if resolution is None else fit_square(frame, resolution, pixel_aspect)
    except InputError:
        raise
    except READ_ERRORS as error:
        raise InputError(f"{path} is corrupt or unreadable: {error}") from error


def fit_square(frame: Frame, resolution: int, pixel_aspect: float = 1.0) -> Frame:
    """The central square as it is displayed, resized with antialiased bilinear filtering."""
    height, width = frame.shape[:2]
    rows = max(1, min(height, round(width * pixel_aspect)))
    columns = max(1, min(width, round(height / pixel_aspect)))
    top, left = (height - rows) // 2, (width - columns) // 2
    square = frame[top : top + rows, left : left + columns]
    if rows == columns == resolution:
        return square
    size = (resolution, resolution)
    return np.asarray(Image.fromarray(square).resize(size, Image.Resampling.BILINEAR))


def as_uint8_video(array: Any, name: str) -> UInt8[np.ndarray, "*batch time height width 3"]:
    """Validates an array and converts it to RGB bytes. Alpha is dropped."""
    video = np.asarray(array)
    layout = f"{name} has shape {video.shape}; expected [time, height, width, channels]"
    require(video.ndim >= 3 and video.size, layout)
    if video.ndim == 3:
        require(video.shape[-1] > 4, f"{layout}, and this looks like a single image")
        video = video[..., None]
    if video.shape[-1] not in (1, 3, 4):
        channels_first = {1, 3, 4} & set(video.shape[-4:-2])
        advice = "; it looks channels first, so move that axis to the end" if channels_first else ""
        raise InputError(f"{layout} with 1, 3 or 4 channels{advice}")
    video = _to_bytes(video[..., :3], name)
    return video if video.shape[-1] == 3 else np.repeat(video, 3, axis=-1)


def _to_bytes(video: np.ndarray, name: str) -> np.ndarray:
    if video.dtype == np.uint8:
        return video
    is_integer = video.dtype.kind in "iu"
    require(is_integer or "float" in video.dtype.name, f"{name} holds {video.dtype}, not pixels")
    video = video.astype(np.float32)
    low, high = float(video.min()), float(video.max())
    require(np.isfinite([low, high]).all(), f"{name} holds NaN or infinite values")
    slack = 1e-3  # rounding error, too small to change a byte
    # Values a little outside 0..1 could be an unclipped 0..1, or a faint clip in another range.
    if low >= -slack and high <= 255 + slack and (is_integer or high > 8):
        scaled = video
    elif not is_integer and low >= -slack and high <= 1 + slack:
        scaled = video * 255
    elif not is_integer and -1 - slack <= low < -0.25 and high <= 1 + slack:
        scaled = (video + 1) * 127.5
    else:
        raise InputError(
            f"{name} has values from {low:.4g} to {high:.4g}, so its range is unclear; "
            "save it as uint8, or clip it to 0..1"
        )
    return np.rint(scaled).astype(np.uint8)


def image_pixels(image: Image.Image) -> Frame:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("32-bit images have no fixed range")
    return np.asarray(image.convert("RGB"))


def _is_clip_file(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES | ARRAY_SUFFIXES


def image_sequences(paths: list[Path]) -> list[list[Path]]:
    """Groups of images whose names differ only in their numbers. Thumbnails are left out."""
    videos = {path.stem for path in paths if path.suffix.lower() in VIDEO_SUFFIXES}
    groups = defaultdict(list)
    for path in paths:
        is_image = path.suffix.lower() in IMAGE_SUFFIXES and not is_hidden(path.name)
        if is_image and path.stem not in videos:
            groups[re.sub(r"\d+", "/", path.stem.casefold())].append(path)
    return [group for pattern, group in groups.items() if "/" in pattern and len(group) > 1]


def _image_frames(folder: Path) -> Iterator[tuple[Frame, float]]:
    sequences = image_sequences(list(folder.iterdir()))
    require(sequences, f"{folder} holds no numbered images")
    paths = sorted(itertools.chain(*sequences), key=lambda path: natural_key(path.name))
    numbers: Iterable = zip(*(map(int, re.findall(r"\d+", p.stem)) for p in paths), strict=True)
    require(
        len(sequences) == 1 and any(len(set(column)) == len(paths) for column in numbers),
        f"{folder} mixes several image sequences ({paths[0].name} ... {paths[-1].name}); "
        "give each clip a folder of its own",
    )
    for path in paths:
        try:
            with Image.open(path) as image:
                yield image_pixels(image), 1.0
        except READ_ERRORS as error:
            raise InputError(f"{path} is corrupt or unreadable: {error}") from error


def _array_frames(path: Path) -> Iterator[tuple[Frame, float]]:
    if zipfile.is_zipfile(path):
        with np.load(path) as arrays:
            keys = [key for key in VIDEO_KEYS if key in arrays]
            keys = keys or [key for key in arrays if np.ndim(read_member(arrays, key)) >= 3]
            require(
                len(keys) == 1,
                f"{path} holds the arrays {list(arrays)}; it needs one video, named 'video'",
            )
            array = read_member(arrays, keys[0])
    else:
        array = map_npy(path)
    video = as_uint8_video(array, str(path))
    require(
        np.prod(video.shape[:-4]) == 1,
        f"{path} has shape {array.shape}, which is several clips; save one clip per file",
    )
    for frame in video.reshape(video.shape[-4:]):
        yield frame, 1.0


def _video_frames(path: Path) -> Iterator[tuple[Frame, float]]:
    import av

    # Before version 19, PyAV raises on tags that are not UTF-8 unless told otherwise.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(str(path.absolute()), "r", **lenient) as container:
            stream = container.streams.best("video")
            require(stream is not None, f"{path} has no video track")
            assert isinstance(stream, av.VideoStream)
            aspect, end = float(stream.sample_aspect_ratio or 1), 0.0
            for packet in container.demux():
                require(not packet.is_corrupt, f"{path} is corrupt or cut short")
                if packet.pts is not None:
                    end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
                if packet.stream is not stream:
                    continue
                for frame in stream.decode(packet):
                    require(not frame.is_corrupt, f"{path} is corrupt: a frame is damaged")
                    turns = round(frame.rotation / 90)
                    pixels = np.rot90(frame.to_ndarray(format="rgb24"), turns)
                    yield pixels, 1 / aspect if turns % 2 else aspect
            promised = (container.duration or 0) / av.time_base
            require(
                not end or end >= 0.9 * promised - 0.25,
                f"{path} is cut short: it ends after {end:.1f} of {promised:.1f} seconds",
            )
    except av.FFmpegError as error:
        raise InputError(f"{path} is corrupt or not a video: {error.strerror}") from error
