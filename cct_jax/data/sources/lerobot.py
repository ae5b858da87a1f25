"""A LeRobot dataset. Version 2 has files for each episode, and version 3 joins many in one."""

import contextlib
import functools
import io
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cct_jax._support import extras
from cct_jax._support.errors import InputError, require
from cct_jax._support.files import read_json
from cct_jax.data.config import TAKEN_AT, DataConfig
from cct_jax.data.recorded_actions import Recorded, action_keys
from cct_jax.data.sources.footage import Episode, Footage
from cct_jax.data.sources.layout import BY_HASH, TEST, TRAIN, named_sides
from cct_jax.data.videos import (
    Frame,
    PixelRange,
    fit_frame,
    image_pixels,
    is_hidden,
    reading,
    stream_with_breaks,
)
from cct_jax.specs import Resolution

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
V3_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
V3_PATHS = {
    "data_path": f"data/{V3_FILE}.parquet",
    "video_path": f"videos/{{video_key}}/{V3_FILE}.mp4",
}

Row = dict[str, Any]  # what the metadata says of one episode


def is_root(path: Path) -> bool:
    return (path / INFO).is_file() and b"codebase_version" in (path / INFO).read_bytes()


def files_in(root: Path) -> list[Path]:
    paths = (path for kind in ("meta", "data", "videos") for path in (root / kind).rglob("*"))
    return sorted(path for path in paths if path.is_file() and not is_hidden(path.name))


def footage_in(root: Path, name: str, side: str, config: DataConfig) -> list[Footage]:
    with _as_specified(root):
        return list(_Robot(root, config).footage(name, side))


class _Robot:
    def __init__(self, root: Path, config: DataConfig) -> None:
        self.root, self.config, self.info = root, config, V3_PATHS | read_json(root / INFO)
        version, features = self.info["codebase_version"], self.info["features"]
        require(version in VERSIONS, f"{root} is LeRobot {version}; we read {', '.join(VERSIONS)}")
        self.is_joined = version == "v3.0"
        cameras = [key for key in features if features[key]["dtype"] in ("video", "image")]
        self.camera = config.video_key or (cameras[0] if len(cameras) == 1 else "")
        require(cameras, f"{root / INFO} lists no camera")
        require(
            self.camera in cameras,
            f"set data.video_key to one of the cameras of {root}: {', '.join(cameras)}",
        )
        self.others = [key for key in features if key not in cameras]
        # Episodes come in the order of their files, and one file holds many.
        self._columns = functools.lru_cache(2)(self._read_columns)

    def footage(self, name: str, side: str) -> Iterator[Footage]:
        in_videos = self.info["features"][self.camera]["dtype"] == "video"
        by_video, sides = defaultdict(list), self._sides(side)
        for row in self._episodes():
            number = row["episode_index"]
            own_side = next((found for span, found in sides if number in span), None)
            if own_side is None:
                continue
            episode = Episode(f"{name}/{number}", own_side, functools.partial(self._actions, row))
            if not in_videos:
                yield Footage(functools.partial(self._images, row), [episode])
                continue
            if self.is_joined:
                first = round(row[f"videos/{self.camera}/from_timestamp"] * self.info["fps"])
                episode = episode._replace(span=range(first, first + row["length"]))
            by_video[self._path("video_path", row, f"videos/{self.camera}")].append(episode)
        for video, episodes in by_video.items():
            in_order = sorted(
                episodes, key=lambda episode: episode.span.start if episode.span else 0
            )
            yield Footage(functools.partial(stream_with_breaks, video), in_order)

    def _sides(self, otherwise: str) -> list[tuple[range, str | None]]:
        """Its own splits count if it has both sides, and does not lie in a held-out folder."""
        splits = self.info.get("splits", {})
        sides = named_sides([(split, "") for split in splits])
        if otherwise == TEST or self.config.held_out == BY_HASH or not {TRAIN, TEST} <= set(sides):
            return [(range(2**62), otherwise)]
        spans = [range(*map(int, span.split(":"))) for span in splits.values()]
        return sorted(zip(spans, sides, strict=True), key=lambda pair: pair[1] != TEST)

    def _episodes(self) -> list[Row]:
        if not self.is_joined:
            lines = (self.root / "meta/episodes.jsonl").read_bytes().splitlines()
            return [json.loads(line) for line in lines if line.strip()]
        rows = []
        for path in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
            file = self._parquet().ParquetFile(path)
            wanted = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
            rows += file.read(wanted).to_pylist()
        require(rows, f"{self.root / 'meta/episodes'} lists no episode")
        return rows

    def _path(self, template: str, row: Row, prefix: str) -> Path:
        number = row["episode_index"]
        place = {"episode_index": number, "video_key": self.camera}
        if self.is_joined:
            place |= {key: row[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        else:
            place["episode_chunk"] = number // self.info["chunks_size"]
        relative = Path(self.info[template].format(**place))
        is_inside = not relative.is_absolute() and ".." not in relative.parts
        require(is_inside, f"{self.root / INFO} points outside the dataset, to {relative}")
        return self.root / relative

    def _steps(self, row: Row, keys: list[str]) -> Any:
        """The episode's rows of the table, in order."""
        table = self._columns(self._path("data_path", row, "data"), tuple(keys))
        own = np.flatnonzero(table["episode_index"].to_numpy() == row["episode_index"])
        return table.take(own).sort_by("frame_index")

    def _read_columns(self, path: Path, keys: tuple[str, ...]) -> Any:
        with reading(path):
            wanted = dict.fromkeys(["episode_index", "frame_index", *keys])
            return self._parquet().ParquetFile(path).read(list(wanted))

    def _actions(self, row: Row) -> Recorded:
        keys = action_keys(self.others, self.config.action_key, self.root)
        with _as_specified(self.root):
            steps, features = self._steps(row, keys), self.info["features"]
            arrays = {key: np.array(steps[key].to_pylist()) for key in keys}
            return Recorded(arrays, TAKEN_AT, {key: _labels(features[key]) for key in keys})

    def _images(self, row: Row, resolution: Resolution, _: PixelRange | None) -> Iterator[Frame]:
        with _as_specified(self.root), reading(self.root):
            for image in self._steps(row, [self.camera])[self.camera].to_pylist():
                yield fit_frame(image_pixels(Image.open(io.BytesIO(image["bytes"]))), resolution)

    def _parquet(self) -> Any:
        return extras.need("pyarrow.parquet", "lerobot", self.root)


def _labels(feature: dict[str, Any]) -> list[str]:
    """A list of names; or a dict that holds such a list, or that gives each name its column."""
    names = feature.get("names") or []
    if isinstance(names, dict) and all(isinstance(column, int) for column in names.values()):
        return sorted(names, key=names.__getitem__)
    lists = list(names.values()) if isinstance(names, dict) else [names]
    return [str(name) for own in lists if isinstance(own, list) for name in own]


@contextlib.contextmanager
def _as_specified(root: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{root} is not laid out as a LeRobot dataset ({cause})") from error
