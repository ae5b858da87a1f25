"""The user's own folder of clips."""

import functools
from collections import Counter
from collections.abc import Generator, Iterable
from pathlib import Path

from cct_jax.data.builder import SourceClip
from cct_jax.data.clips import Dataset
from cct_jax.data.config import DataConfig
from cct_jax.data.prepare import open_prepared, stamp_files
from cct_jax.data.splits import named_split
from cct_jax.data.videos import find_clips, image_sequences, stream_clip
from cct_jax.errors import require


def open_folder(config: DataConfig) -> Dataset:
    require(config.path, "data.name is 'folder', so set data.path to the folder of your videos")
    root = Path(config.path).expanduser().resolve()
    paths = find_clips(root)
    require(paths, f"{root} holds no video files, npz or npy arrays, or numbered images")

    def source(scratch: Path) -> Generator[SourceClip, None, None]:
        yield from first_of_each_split((_clip(root, path) for path in paths), config.max_clips)

    return open_prepared(config, str(root), stamp_files(_files(paths)), source)


def first_of_each_split(clips: Iterable[SourceClip], limit: int) -> Iterable[SourceClip]:
    seen: Counter[str] = Counter()
    for clip in clips:
        seen[clip.split] += 1
        if not limit or seen[clip.split] <= limit:
            yield clip


def _clip(root: Path, path: Path) -> SourceClip:
    parts = path.relative_to(root).parts or (path.name,)
    return SourceClip("/".join(parts), named_split(parts), functools.partial(stream_clip, path))


def _files(clips: list[Path]) -> Iterable[Path]:
    for clip in clips:
        for files in image_sequences(sorted(clip.iterdir())) if clip.is_dir() else [[clip]]:
            yield from files
