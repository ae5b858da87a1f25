"""Plays a video or an animation at a constant frame rate, with its pauses."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from cct_jax.data.frame_times import Durations, frame_period, holds
from cct_jax.data.pixels import Break, Picture, image_pixels
from cct_jax.data.video_files import Screen, has_flag, intact_frames, open_video

MAX_HOLD = 1000  # frames; a longer pause is a break in the recording
BURST = 1 / 250  # seconds
MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


@dataclass(frozen=True)
class Timing:
    rate: float | None = None  # frames a second
    holds: dict[int | None, int] = field(default_factory=dict)  # by timestamp, where it is not 1
    is_cut_short: bool = False


def play(path: Path) -> Iterator[Picture | Break]:
    timing = read_timing(path)
    for timestamp, shown in _webp_frames(path) if _is_webp(path) else _video_frames(path):
        count = timing.holds.get(timestamp, 1)
        if count > MAX_HOLD:
            yield shown
            yield Break(f"{path} pauses for {count:,} frames, past the limit of {MAX_HOLD:,}")
        else:
            yield from itertools.repeat(shown, count)
    if timing.is_cut_short:
        yield Break(f"{path} is cut short: it ends sooner than its header says")


def read_timing(path: Path) -> Timing:
    """For a video this reads the packets and decodes none."""
    if not _is_webp(path):
        return _video_timing(path)
    with Image.open(path) as image:
        # Pillow gives a frame's duration once it is loaded. Browsers show 0 as 100 ms.
        loaded = (frame for frame in ImageSequence.Iterator(image) if frame.load())
        durations = np.array([frame.info.get("duration") or 100 for frame in loaded]) / 1000
    return Timing(*_schedule(list(range(len(durations))), durations))


def _schedule(stamps: list[int], durations: Durations) -> tuple[float, dict[int | None, int]]:
    period = frame_period(durations)
    if period < min(BURST, durations.mean() / 3):
        # These are the times at which a network camera's frames arrived, several at once.
        return float(1 / durations.mean()), {}
    counts = zip(stamps, holds(durations, period), durations / period, strict=False)
    # Of two packets with nearly one timestamp, either may be a reference that is never shown.
    return 1 / period, {t: n for t, n, length in counts if n > 1 or (n == 0 and length > 0.05)}


def _video_timing(path: Path) -> Timing:
    import av

    with open_video(path) as (container, stream):
        shown, decoded, end, last_duration, is_cut_short = [], [], 0.0, 0, False
        with contextlib.suppress(av.InvalidDataError):  # Decoding meets this too, and reports it.
            for packet in filter(lambda packet: packet.size, container.demux()):
                is_cut_short = packet.is_corrupt  # Only the last packet's counts.
                if packet.pts is not None:
                    end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
                if packet.stream is stream and not packet.is_discard:
                    shown.append(packet.pts)
                    decoded.append(packet.dts)
                    last_duration = packet.duration or 0
        tick = float(stream.time_base or 0)
        if "matroska" in container.format.name:
            is_cut_short |= _matroska_size(path) > path.stat().st_size
        elif container.format.name == "apng":
            is_cut_short |= b"IEND" not in _tail(path)
        elif end and not has_flag(container, "ts_discont"):
            # Other containers may only estimate their duration.
            is_cut_short |= end < 0.9 * (container.duration or 0) / av.time_base - 0.25
        if has_flag(container, "no_timestamps"):
            return Timing(is_cut_short=is_cut_short)
        declared = float(stream.average_rate or stream.guessed_rate or 0) or None

    stamps = sorted({stamp for stamp in shown if stamp is not None})
    clock_restarts = (np.diff([stamp for stamp in decoded if stamp is not None]) < 0).any()
    if len(stamps) < 2 or None in shown or clock_restarts:
        return Timing(declared, is_cut_short=is_cut_short)
    durations = np.diff(stamps)
    # Where frames are stored out of order, a packet's duration may be that of another frame.
    if stamps == shown and last_duration > 1.5 * durations.min():
        durations = np.r_[durations, last_duration]
    return Timing(*_schedule(stamps, durations * tick), is_cut_short)


def _matroska_size(path: Path) -> int:
    """The size that the header promises, or 0. FFmpeg ends a cut file without a word."""
    with path.open("rb") as file:
        head = file.read(256)
    before, _, after = head.partition(MATROSKA_SEGMENT)
    if not after or not after[0]:
        return 0
    length = 9 - after[0].bit_length()
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(after[:length]) & unknown
    return 0 if size == unknown else len(before) + len(MATROSKA_SEGMENT) + length + size


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1024))
        return file.read()


def _video_frames(path: Path) -> Iterator[tuple[int | None, Picture | Break]]:
    with open_video(path) as (container, stream):
        screen = None
        for frame in intact_frames(container, stream, path):
            if isinstance(frame, Break):
                yield None, frame
                continue
            screen = screen or Screen(stream, frame, path)
            # Interlaced video has a constant rate, and may have a packet for each field.
            yield None if frame.interlaced_frame else frame.pts, screen.show(frame)


def _is_webp(path: Path) -> bool:
    """FFmpeg decodes animated WebP only from version 9."""
    with path.open("rb") as file:
        return file.read(12)[8:] == b"WEBP"


def _webp_frames(path: Path) -> Iterator[tuple[int | None, Picture | Break]]:
    with Image.open(path) as image:
        for index, frame in enumerate(ImageSequence.Iterator(image)):
            yield index, Picture(image_pixels(frame))
