"""Any prepared TFDS dataset with a video feature, read without TensorFlow."""

import functools
import io
import itertools
import struct
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from google.protobuf.message import DecodeError
from PIL import Image
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.proto import tf_example_pb2

from cct_jax.data.builder import SourceClip
from cct_jax.data.clips import Dataset
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import DATASETS
from cct_jax.data.prepare import open_prepared, stamp_files
from cct_jax.data.splits import SPLIT_NAMES, named_split
from cct_jax.data.videos import READ_ERRORS, Frame, as_uint8_video, fit_square, image_pixels
from cct_jax.errors import InputError, require, require_choice


def open_tfds(config: DataConfig) -> Dataset:
    builder = _find(config)
    key = _video_key(builder.info.features, config.name)
    file_format = getattr(builder.info.file_format, "value", "tfrecord")
    require_choice(f"the file format of {config.name}", file_format, READERS)
    splits = [split for split in builder.info.splits if split in SPLIT_NAMES] or builder.info.splits
    files = {split: list(map(Path, builder.info.splits[split].filepaths)) for split in splits}
    for path in itertools.chain(*files.values()):
        require(path.exists(), f"{path} is missing from the TFDS dataset {config.name}")

    def source(scratch: Path) -> Generator[SourceClip, None, None]:
        for split, paths in files.items():
            records = itertools.chain.from_iterable(map(READERS[file_format], paths))
            for number, record in enumerate(itertools.islice(records, config.max_clips or None)):
                name = f"{split}/{number}"
                frames = functools.partial(_frames, builder.info.features, key, record, name)
                yield SourceClip(name, named_split([split]), frames)

    stamp = stamp_files(itertools.chain(*files.values()))
    return open_prepared(config, str(Path(builder.data_dir).resolve()), stamp, source)


def _find(config: DataConfig) -> Any:
    root = Path(config.path).expanduser() if config.path else None
    if root and (root / "dataset_info.json").exists():
        return tfds.builder_from_directory(root)
    try:
        return read_only_builder.builder_from_files(config.name, data_dir=root)
    except ValueError as error:
        raise InputError(
            f"data.name is {config.name!r}; choose from {', '.join(DATASETS)}, or name a TFDS "
            f"dataset already prepared in {root or 'TFDS_DATA_DIR'} (data.path sets the folder)"
        ) from error


def _video_key(features: Any, name: str) -> str:
    """The only top-level feature shaped like a video, or of several the one named `video`."""
    keys = [
        key
        for key, feature in features.items()
        if isinstance(feature.shape, tuple) and len(feature.shape) == 4
    ]
    require(
        len(keys) == 1 or "video" in keys,
        f"{name} needs one feature of shape [time, height, width, channels], or one named "
        f"'video'; it has {len(keys)} among {', '.join(features)}",
    )
    return "video" if "video" in keys else keys[0]


def _frames(features: Any, key: str, record: bytes, name: str, resolution: int) -> Iterator[Frame]:
    feature = features[key]
    try:
        if isinstance(getattr(feature, "feature", None), tfds.features.Image):
            images = (
                tf_example_pb2.Example.FromString(record).features.feature[key].bytes_list.value
            )
            video: Any = [image_pixels(Image.open(io.BytesIO(image))) for image in images]
        else:
            example = tfds.features.FeaturesDict({key: feature}).deserialize_example_np(record)
            video = as_uint8_video(example[key], name)
    except InputError:
        raise
    except (*READ_ERRORS, DecodeError) as error:
        raise InputError(f"{name} is corrupt: {error}") from error
    return (fit_square(frame, resolution) for frame in video)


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
