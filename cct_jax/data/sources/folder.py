"""The user's own folder of clips."""

import functools
import logging
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

from cct_jax._support.errors import require
from cct_jax._support.files import digest
from cct_jax.data.clips import Dataset
from cct_jax.data.config import DataConfig
from cct_jax.data.sources.layout import UNUSED, assign_sides
from cct_jax.data.store.encoding import SourceClip
from cct_jax.data.store.prepare import open_prepared
from cct_jax.data.store.stamps import content_stamp, file_states
from cct_jax.data.videos import (
    READER_VERSION,
    float_range,
    image_sequences,
    stream_with_breaks,
    survey,
)

log = logging.getLogger(__name__)


def open_folder(config: DataConfig) -> Dataset:
    require(config.path, "data.name is 'folder', so set data.path to the folder of your videos")
    root = Path(config.path).expanduser().resolve()
    found = survey(root)
    require(found.clips, f"{root} holds no video files, npz or npy arrays, or numbered images")
    if found.passed_over:
        log.warning("%s", found.note())
    sides = choose_clips(root, found.clips, config)

    def stamp(home: Path) -> str:
        contents = content_stamp(file_states(_files(sides)), home)
        return digest([READER_VERSION, list(sides.values()), contents])

    def source(scratch: Path) -> Generator[SourceClip, None, None]:
        pixel_range = float_range(sides, str(root), "data.pixel_range", config.pixel_range)
        if pixel_range:
            log.info("reading floats as %s", pixel_range)
        for path, side in sides.items():
            name = "/".join(path.relative_to(root).parts) or path.name
            frames = functools.partial(stream_with_breaks, path, pixel_range=pixel_range)
            yield SourceClip(name, side, frames)

    return open_prepared(config, str(root), stamp, source)


def choose_clips(root: Path, clips: Sequence[Path], config: DataConfig) -> dict[Path, str]:
    """The clips to prepare, each with the side that the layout or `data.held_out` puts it on."""
    places = []
    for path in clips:
        parts = path.relative_to(root).parts
        places.append(parts if parts and not path.is_dir() else (*parts, ""))
    chosen, counts = {}, Counter[str]()
    for path, side in zip(clips, assign_sides(places, config.held_out, root), strict=True):
        counts[side] += 1
        if side != UNUSED and counts[side] <= (config.max_clips or len(clips)):
            chosen[path] = side
    return chosen


def _files(clips: Iterable[Path]) -> Iterable[Path]:
    for clip in clips:
        for files in image_sequences(sorted(clip.iterdir())) if clip.is_dir() else [[clip]]:
            yield from files
