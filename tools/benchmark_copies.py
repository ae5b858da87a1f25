"""Measures the search for copied footage: its misses, its false matches, and its cost.

    python tools/benchmark_copies.py accuracy [--clips FOLDER]
    python tools/benchmark_copies.py scale --train 39375 --held-out 625

`accuracy` uses drawn clips that are hard to tell apart, and the square videos in FOLDER.
`scale` uses random walks as the signatures of 300-frame clips.
"""

import argparse
import functools
import io
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cct_jax.data.config import DataConfig
from cct_jax.data.copies.matching import Matcher
from cct_jax.data.copies.seen import Seen
from cct_jax.data.copies.signatures import TERMS, UNITS_PER_LEVEL, Signatures, sign
from cct_jax.data.datasets import open_dataset
from cct_jax.data.videos import find_clips, fit_frame, read_clip

Video = np.ndarray
Rng = np.random.Generator
CLIPS, COPIES = 300, 20


def pan(rng: Rng, low: int = 0, high: int = 255) -> Video:
    small = Image.fromarray(rng.integers(low, high, (4, 14, 3), np.uint8))
    wide = np.asarray(small.resize((72, 32), Image.Resampling.BILINEAR))
    return np.stack([wide[:, t : t + 32] for t in range(40)])


def digits(rng: Rng) -> Video:
    video, font = np.zeros((20, 64, 64, 3), np.uint8), ImageFont.load_default(26)
    for _ in range(2):
        image = Image.new("RGB", (28, 28))
        ImageDraw.Draw(image).text((6, -2), str(rng.integers(10)), "white", font)
        digit = np.asarray(image.rotate(rng.uniform(-25, 25), Image.Resampling.BILINEAR))
        place, angle = rng.uniform(0, 36, 2), rng.uniform(0, 2 * np.pi)
        for t, frame in enumerate(video):
            y, x = _bounced(place + 3.6 * t * np.array([np.sin(angle), np.cos(angle)]), 36)
            frame[y : y + 28, x : x + 28] |= digit
    return video


def pong(rng: Rng) -> Video:
    video = np.tile(np.uint8([144, 72, 17]), (100, 64, 64, 1))
    speed, bat = np.array([rng.uniform(-1.5, 1.5), rng.choice([-1.5, 1.5])]), 30
    for t, frame in enumerate(video):
        y, x = _bounced(28 + t * speed, 58) + 3
        bat = np.clip(bat + 2 * rng.integers(-1, 2), 4, 56)
        frame[y : y + 2, x], frame[bat : bat + 6, 58:60], frame[y - 3 : y + 3, 4:6] = 236, 186, 213
    return video


def cart_pole(rng: Rng) -> Video:
    (x, speed, angle, spin), skill, frames = rng.uniform(-0.05, 0.05, 4), rng.uniform(0, 0.7), []
    while len(frames) < 10 or (abs(angle) < 0.21 and len(frames) < 100):
        image, at = Image.new("RGB", (192, 192), "white"), 96 + 60 * x
        pen = ImageDraw.Draw(image)
        pen.rectangle((at - 12, 137, at + 12, 151), "black")
        pen.line((at, 140, at + 60 * np.sin(angle), 140 - 60 * np.cos(angle)), "tan", 5)
        frames.append(np.asarray(image.reduce(3)))
        push = np.sign(angle + spin / 2) if rng.random() < skill else rng.choice([-1, 1])
        x, speed = x + 0.02 * speed, speed + 0.195 * push
        angle, spin = angle + 0.02 * spin, spin + 0.315 * angle - 0.293 * push
    return np.stack(frames)


def fixed_camera(rng: Rng) -> Video:
    """Someone walks by, after a while of nothing but the sensor's noise."""
    video = resized(pan(np.random.default_rng(0))[:1], 64).repeat(100, axis=0)
    y, wait, speed = rng.integers(20, 45), rng.integers(40), rng.uniform(0.5, 1.5)
    colour = rng.integers(255, size=3)
    for t, frame in enumerate(video[wait:]):
        frame[y : y + 14, max(int(t * speed) - 5, 0) : int(t * speed)] = colour
    return (video + rng.integers(-3, 4, video.shape, np.int16)).clip(0, 255).astype(np.uint8)


def grid(rng: Rng) -> Video:
    """A few dozen states, so that any two episodes share most of their frames."""
    video, place = np.full((60, 32, 32, 3), 40, np.uint8), np.zeros(2, int)
    for frame in video:
        y, x = 6 * place
        frame[y : y + 6, x : x + 6] = 255, 0, 0
        place[rng.integers(2)] += rng.integers(-1, 2)
        place = place.clip(0, 4)
    return video


def maze(rng: Rng) -> Video:
    mazes = open_dataset(DataConfig(resolution=32)).train
    return mazes.read(np.array([[rng.integers(2**32), 0]]), 128, 1).video[0]


def _bounced(place: np.ndarray, room: int) -> np.ndarray:
    return np.abs((place + room) % (2 * room) - room).astype(int)


def resized(video: Video, size: int) -> Video:
    return np.stack([fit_frame(frame, size) for frame in video])


def encoded(video: Video, crf: int = 23) -> Video:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 25, {"crf": str(crf), "threads": "1"})
        stream.height, stream.width = video.shape[1:3]
        for frame in video:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue()), "r") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


KINDS: dict[str, Callable[[Rng], Video]] = {
    "pan": pan,
    "faint pan": functools.partial(pan, low=112, high=144),
    "maze": maze,
    "digits": digits,
    "fixed camera": fixed_camera,
    "pong": pong,
    "grid": grid,
    "cart-pole": cart_pole,
}
CHANGES: dict[str, Callable[[Video], Video]] = {
    "same": lambda video: video,
    "crf 23": encoded,
    "crf 23, trimmed": lambda video: encoded(video)[len(video) // 5 :],
    "crf 30": functools.partial(encoded, crf=30),
    "half size": lambda video: resized(video, video.shape[1] // 2),
    "half size, crf 23": lambda video: encoded(resized(video, video.shape[1] // 2)),
    "30 to 24 a second, crf 23": lambda video: encoded(np.delete(video, np.s_[4::5], 0)),
    "8 pixels": lambda video: resized(video, 8),
}


def accuracy(videos: list[Video]) -> dict[str, object]:
    """A copy is missed unless all its frames are found."""
    signed = [sign(video) for video in videos]
    matcher = Matcher(_seen(signed))
    false = [_found(matcher, own, str(number)) for number, own in enumerate(signed)]
    misses = {
        name: sum(_found(matcher, sign(change(video))) < 1 for video in videos[:COPIES])
        for name, change in CHANGES.items()
    }
    return {"clips": len(videos), "matched to another": sum(map(bool, false)), "misses": misses}


def scale(train: int, held_out: int) -> dict[str, float]:
    """Every tenth held-out clip is a noisy copy."""

    def walk(seed: int) -> Signatures:
        steps = np.random.default_rng(seed).standard_normal((300, len(TERMS)), np.float32)
        return (steps.cumsum(0) * UNITS_PER_LEVEL).astype(np.int16)

    seen = Seen.of([(str(seed), 0, 300) for seed in range(train)], map(walk, range(train)))
    noise = np.random.default_rng(0).normal(0, UNITS_PER_LEVEL / 5, (300, len(TERMS)))
    start = time.process_time()
    matcher = Matcher(seen)
    indexed = time.process_time()
    clips = (walk(i if i % 10 == 0 else train + i) + noise.astype("i2") for i in range(held_out))
    found = np.array([_found(matcher, clip) for clip in clips])
    return {
        "kept_mb": round((seen.samples.nbytes + seen.pieces.nbytes) / 1e6),
        "index_cpu_seconds": round(indexed - start, 1),
        "search_cpu_seconds": round(time.process_time() - indexed, 1),
        "peak_memory_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3),
        "misses": int((found[::10] < 1).sum()),
        "false_matches": int(np.delete(found, np.s_[::10]).astype(bool).sum()),
    }


def _seen(signed: list[Signatures]) -> Seen:
    return Seen.of([(str(number), 0, len(own)) for number, own in enumerate(signed)], signed)


def _found(matcher: Matcher, signed: Signatures, own_digest: str = "") -> float:
    matches = matcher.find(signed, own_digest)
    return len({t for match in matches for t in range(match.start, match.stop)}) / len(signed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "scale"])
    parser.add_argument("--clips", type=Path)
    parser.add_argument("--train", type=int, default=39_375)
    parser.add_argument("--held-out", type=int, default=625)
    flags = parser.parse_args()
    if flags.what == "scale":
        print(json.dumps(scale(flags.train, flags.held_out)))
        return
    if flags.clips:
        print("yours", json.dumps(accuracy([read_clip(path) for path in find_clips(flags.clips)])))
    for name, draw in KINDS.items():
        rng = np.random.default_rng(0)
        print(name, json.dumps(accuracy([draw(rng) for _ in range(CLIPS)])))


if __name__ == "__main__":
    main()
