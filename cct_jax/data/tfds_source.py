"""Any prepared TFDS dataset with a video feature.

The metadata is read as JSON, because TFDS cannot load a `Video` feature without TensorFlow.
"""

import functools
import io
import itertools
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from google.protobuf.message import DecodeError
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

from cct_jax.data.builder import SourceClip
from cct_jax.data.clips import Dataset
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import DATASETS
from cct_jax.data.prepare import open_prepared, stamp_files
from cct_jax.data.splits import SPLIT_NAMES, named_split
from cct_jax.data.videos import (
    READ_ERRORS,
    Frame,
    as_uint8_video,
    fit_square,
    image_pixels,
    natural_key,
)
from cct_jax.errors import InputError, require, require_choice
from cct_jax.files import read_json

Decoder = Callable[[bytes], Iterable[Frame]]


def open_tfds(config: DataConfig) -> Dataset:
    folder = _find(config)
    info = read_json(folder / "dataset_info.json")
    file_format = info.get("fileFormat", "tfrecord")
    require_choice(f"the file format of {config.name}", file_format, READERS)

    decoders = dict(_video_features(read_json(folder / "features.json")))
    require(decoders, f"{folder / 'features.json'} describes no video feature")
    key = config.video_key or (next(iter(decoders)) if len(decoders) == 1 else "")
    require_choice("data.video_key", key, decoders)

    files, splits = {}, info.get("splits", [])
    for split in [split for split in splits if split["name"] in SPLIT_NAMES] or splits:
        paths = files[split["name"]] = sorted(folder.glob(f"*-{split['name']}.{file_format}-*"))
        require(
            len(paths) == len(split["shardLengths"]),
            f"{folder} has {len(paths)} of the {len(split['shardLengths'])} {split['name']} shards",
        )

    def source(scratch: Path) -> Generator[SourceClip, None, None]:
        for split, paths in files.items():
            records = itertools.chain.from_iterable(map(READERS[file_format], paths))
            for number, record in enumerate(itertools.islice(records, config.max_clips or None)):
                name = f"{split}/{number}"
                frames = functools.partial(_frames, decoders[key], record, name)
                yield SourceClip(name, named_split([split]), frames)

    stamp = stamp_files(itertools.chain(*files.values()))
    return open_prepared(config, f"{folder} ({key})", stamp, source)


def _find(config: DataConfig) -> Path:
    """The folder of `name[/config][:version]`, by default its newest version."""
    root = Path(config.path or tfds.core.constants.get_default_data_dir()).expanduser().resolve()
    if (root / "features.json").exists():
        return root
    name, _, version = config.name.partition(":")
    pattern = f"{version or '*.*.*[0-9]'}/features.json"
    found = [*(root / name).glob(pattern), *(root / name).glob(f"*/{pattern}")] if name else []
    require(
        found,
        f"data.name is {config.name!r}; choose from {', '.join(DATASETS)}, or name a TFDS "
        f"dataset already prepared in {root} (data.path sets the folder)",
    )
    variants = sorted({f"{name}/{path.parent.parent.name}" for path in found})
    require(len(variants) == 1, f"data.name is {name!r}; choose from {', '.join(variants)}")
    return max((path.parent for path in found), key=natural_key)


def _video_features(spec: dict, key: str = "", depth: int = 0) -> Iterator[tuple[str, Decoder]]:
    """The features, inside `depth` sequences, that come to [time, height, width, channels]."""
    for name, inner in spec.get("featuresDict", {}).get("features", {}).items():
        yield from _video_features(inner, f"{key}/{name}".lstrip("/"), depth)
    if "sequence" in spec:
        yield from _video_features(spec["sequence"]["feature"], key, depth + 1)
    elif ("video" in spec and depth == 0) or ("image" in spec and depth == 1):
        yield key, functools.partial(_decode_images, key)
    elif (
        depth <= 1
        and depth + len(spec.get("tensor", {}).get("shape", {}).get("dimensions", [])) == 4
    ):
        tensor = tfds.features.FeatureConnector.from_json(spec)
        features = {key: tfds.features.Sequence(tensor) if depth else tensor}
        yield key, functools.partial(_decode_tensor, key, tfds.features.FeaturesDict(features))


def _decode_images(key: str, record: bytes) -> Iterable[Frame]:
    images = tf_example_pb2.Example.FromString(record).features.feature[key].bytes_list.value
    return (image_pixels(Image.open(io.BytesIO(image))) for image in images)


def _decode_tensor(
    key: str, features: tfds.features.FeaturesDict, record: bytes
) -> Iterable[Frame]:
    return as_uint8_video(features.deserialize_example_np(record)[key], key)


def _frames(decode: Decoder, record: bytes, name: str, resolution: int) -> Iterator[Frame]:
    try:
        yield from (fit_square(frame, resolution) for frame in decode(record))
    except (*READ_ERRORS, DecodeError) as error:
        raise InputError(f"{name} cannot be read: {error}") from error


def _array_records(path: Path) -> Iterator[bytes]:
    with ArrayRecordDataSource(str(path)) as records:
        yield from (records[number] for number in range(len(records)))


def _tfrecords(path: Path) -> Iterator[bytes]:
    """Each record is its length, a 4-byte checksum, the data and another checksum."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(12):
            (length,) = struct.unpack("<Q4x", header.ljust(12))
            require(file.tell() + length + 4 <= size, f"{path} is corrupt or cut short")
            yield file.read(length + 4)[:-4]


READERS = {"array_record": _array_records, "tfrecord": _tfrecords}
