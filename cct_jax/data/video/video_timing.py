"""Reads a video's packets without decoding them, for its rate, its pauses and what it has lost."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cct_jax.data.video.frame_times import Durations, frame_period, holds
from cct_jax.data.video.video_files import has_flag, open_video

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer

BURST = 1 / 250  # seconds
MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
MATROSKA_HEADERS = 128  # the most bytes between two packets


@dataclass(frozen=True)
class Timing:
    rate: float | None = None  # frames a second
    holds: dict[int | None, int] = field(default_factory=dict)  # by timestamp, where it is not 1
    before_losses: frozenset[int] = frozenset()  # timestamps of packets after which some are lost
    is_cut_short: bool = False


@dataclass
class _Packets:
    """Those of the video track, in stored order. The last two fields are of all tracks."""

    shown_at: list[int] = field(default_factory=list)
    decoded_at: list[int | None] = field(default_factory=list)
    all_have_times: bool = True
    last_duration: int = 0
    before_skipped_bytes: set[int] = field(default_factory=set)
    end_seconds: float = 0.0
    ends_damaged: bool = False


def schedule(stamps: list[int], durations: Durations) -> Timing:
    period = frame_period(durations)
    if period < min(BURST, durations.mean() / 3):
        # These are the times at which a network camera's frames arrived, several at once.
        return Timing(float(1 / durations.mean()))
    counts = zip(stamps, holds(durations, period), durations / period, strict=False)
    # Of two packets with nearly one timestamp, either may be a reference that is never shown.
    return Timing(1 / period, {t: n for t, n, span in counts if n > 1 or (n == 0 and span > 0.05)})


def video_timing(path: Path) -> Timing:
    with open_video(path) as (container, stream):
        packets = _scan(container, stream)
        timing = _constant_rate(packets, container, stream)
        return replace(
            timing,
            before_losses=_before_losses(packets, timing, container),
            is_cut_short=_is_cut_short(packets, container, path),
        )


def _scan(container: "InputContainer", stream: "VideoStream") -> _Packets:
    import av

    found, position = _Packets(), 0
    with contextlib.suppress(av.InvalidDataError):  # Decoding meets this too, and reports it.
        for packet in filter(lambda packet: packet.size, container.demux()):
            found.ends_damaged = packet.is_corrupt
            start = max(position, packet.pos or 0)
            if start > position + MATROSKA_HEADERS and position:
                found.before_skipped_bytes.update(found.shown_at[-1:])
            # An alpha plane is stored after its packet, and is not counted in the size.
            position = (
                0 if packet.has_sidedata("matroska_block_additional") else start + packet.size
            )
            if packet.pts is not None:
                end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                found.end_seconds = max(found.end_seconds, end)
            if packet.stream is not stream or packet.is_discard:
                continue
            if packet.pts is None:
                found.all_have_times = False
            else:
                found.shown_at.append(packet.pts)
                found.decoded_at.append(packet.dts)
                found.last_duration = packet.duration or 0
    return found


def _constant_rate(packets: _Packets, container: "InputContainer", stream: "VideoStream") -> Timing:
    if has_flag(container, "no_timestamps"):
        return Timing()
    stamps = sorted(set(packets.shown_at))
    clock_restarts = (np.diff([t for t in packets.decoded_at if t is not None]) < 0).any()
    if len(stamps) < 2 or clock_restarts or not packets.all_have_times:
        return Timing(float(stream.average_rate or stream.guessed_rate or 0) or None)
    durations = np.diff(stamps)
    # Where frames are stored out of order, a packet's duration may be that of another frame.
    if stamps == packets.shown_at and packets.last_duration > 1.5 * durations.min():
        durations = np.r_[durations, packets.last_duration]
    return schedule(stamps, durations * float(stream.time_base or 1))


def _before_losses(
    packets: _Packets, timing: Timing, container: "InputContainer"
) -> frozenset[int]:
    """Two containers skip damage in silence, and the frames that they lose look like a pause."""
    pauses = sum(count > 1 for count in timing.holds.values())
    if pauses and "matroska" in container.format.name:
        return frozenset(packets.before_skipped_bytes)
    # A broadcast has a constant rate, unless pauses are common in it.
    if not has_flag(container, "ts_discont") or not 0 < pauses <= max(
        1, len(packets.shown_at) / 10
    ):
        return frozenset()
    times = zip(packets.shown_at, packets.decoded_at, strict=True)
    stamps, decoded = np.array([(t, t if at is None else at) for t, at in times]).T
    steps = np.diff(decoded)
    return frozenset(stamps[:-1][steps > 1.75 * np.median(steps)].tolist())


def _is_cut_short(packets: _Packets, container: "InputContainer", path: Path) -> bool:
    import av

    if packets.ends_damaged:
        return True
    if "matroska" in container.format.name:
        return _matroska_size(path) > path.stat().st_size
    if container.format.name == "apng":
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 1024))
            return b"IEND" not in file.read()
    # Other containers may only estimate their duration, and a broadcast's clock may jump.
    promised = 0 if has_flag(container, "ts_discont") else (container.duration or 0) / av.time_base
    return 0 < packets.end_seconds < 0.9 * promised - 0.25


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
