"""Finds the clips in a folder, and says what else lies there."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from cct_jax._support.errors import require
from cct_jax._support.files import cache_dir, read_json
from cct_jax._support.wording import counted
from cct_jax.data.video.array_files import ARRAY_SUFFIXES
from cct_jax.data.video.image_sequences import name_pattern
from cct_jax.data.video.pixels import READ_ERRORS
from cct_jax.data.video.video_files import holds_video

# These are clips even if damaged, so that the damage is reported. Others are judged by content.
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg"),
    *(".m2ts", ".flv", ".wmv", ".ogv", ".y4m"),
}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff"}
ANIMATION_SUFFIXES = {".gif", ".png", ".webp"}
CACHE_FOLDERS = ("", "data", "features", "weights", "xla")
WORKDIR_FOLDERS = {"cells", "checkpoints", "jobs", "probes", "report", "rollouts", "runs"}


class Survey(NamedTuple):
    clips: list[Path]  # in natural order
    passed_over: list[Path]  # files that are in no clip, and each workdir or cache as one entry

    def note(self) -> str:
        """A line for the user, or nothing if every file is in a clip."""
        count = len(self.passed_over)
        names = ", ".join(path.name for path in self.passed_over[:3]) + (
            ", ..." if count > 3 else ""
        )
        return f"passed over {counted(count, 'file')} besides the clips: {names}" if count else ""


def natural_key(name: object) -> tuple[list[Any], str]:
    """Sorts 2 before 10, whatever the case and however accents are encoded."""
    text = unicodedata.normalize("NFC", str(name))
    pieces = re.split(r"(\d+)", text.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], text


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "$RECYCLE.BIN", "@eaDir")


def find_clips(root: Path) -> list[Path]:
    """Every clip at or below `root`, in natural order."""
    return survey(root).clips


def survey(root: Path) -> Survey:
    """What cct_jax itself wrote below `root` is passed over: it holds copies of held-out clips."""
    require(root.exists(), f"{root} does not exist")
    if not root.is_dir():
        return Survey([root], [])
    clips, visited = [], set()
    passed_over: list[Path] = []
    caches = {cache_dir(kind).resolve() for kind in CACHE_FOLDERS}
    walk = os.walk(root, onerror=lambda e: passed_over.append(Path(e.filename)), followlinks=True)
    for folder, folders, files in walk:
        here = Path(folder)
        place, is_workdir = here.resolve(), _is_workdir(here, files)
        is_ours = here != root and (is_workdir or place in caches)
        if is_ours:
            passed_over.append(here)
        if is_ours or place in visited:  # A link may lead back to a folder already read.
            folders.clear()
            continue
        visited.add(place)
        written = WORKDIR_FOLDERS.intersection(folders) if is_workdir else set()
        passed_over += [here / name for name in written]
        folders[:] = sorted(name for name in folders if not is_hidden(name) and name not in written)
        paths = [here / name for name in files if not is_hidden(name)]
        singles, sequences = _classify(paths)
        clips += [*singles, here] if sequences else singles
        passed_over += set(paths).difference(singles, *sequences)

    def in_order(paths: list[Path]) -> list[Path]:
        return sorted(paths, key=lambda path: natural_key(path.relative_to(root).as_posix()))

    return Survey(in_order(clips), in_order(passed_over))


def image_sequences(paths: list[Path]) -> list[list[Path]]:
    """Groups of still images whose names differ only in their numbers."""
    return _classify([path for path in paths if not is_hidden(path.name)])[1]


def _classify(paths: list[Path]) -> tuple[list[Path], list[list[Path]]]:
    """The files of one folder that are clips themselves, and its sequences of images."""
    arrays, videos, alike = [], [], defaultdict(list)
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in ARRAY_SUFFIXES:
            arrays.append(path)
        elif suffix in IMAGE_SUFFIXES | ANIMATION_SUFFIXES:
            alike[name_pattern(path), suffix].append(path)
        elif suffix in VIDEO_SUFFIXES or (path.is_file() and holds_video(path)):
            videos.append(path)
    for (_, suffix), group in alike.items():
        # Opening every frame of a long sequence would be slow, so its ends speak for it.
        is_gif = suffix == ".gif"
        tried = group if is_gif else {min(group), max(group)}
        # A still among animations is a clip too: Pillow saves a frozen one as a single frame.
        if suffix in ANIMATION_SUFFIXES and any(_is_animated(path, is_gif) for path in tried):
            videos += group
    stems = {path.stem for path in videos}
    sequences: dict[str, list[Path]] = defaultdict(list)
    for (pattern, suffix), group in alike.items():
        if suffix in IMAGE_SUFFIXES and "/" in pattern:
            # An image with a video's name is its thumbnail.
            sequences[pattern] += [path for path in group if path.stem not in stems]
    return arrays + videos, [group for group in sequences.values() if len(group) > 1]


def _is_animated(path: Path, if_damaged: bool) -> bool:
    try:
        with Image.open(path) as image:
            return getattr(image, "is_animated", False) and image.format != "MPO"
    except (*READ_ERRORS, IndexError):
        return if_damaged


def _is_workdir(folder: Path, files: list[str]) -> bool:
    """Whether it is a run, a study, a benchmark, or one rollout of a run."""
    for name in {"config.json", "rollout.json"}.intersection(files):
        try:
            record = read_json(folder / name)
        except OSError, ValueError:
            continue
        ours = {"diffusion", "consistency", "study", "rollout", "step"}
        if isinstance(record, dict) and "format_version" in record and ours & record.keys():
            return True
    return any(folder.glob("checkpoints/*/checkpoint.json"))
