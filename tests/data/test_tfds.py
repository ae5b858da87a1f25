import io
import json
import struct

import numpy as np
import pytest
import tensorflow_datasets as tfds
from google.protobuf import json_format
from PIL import Image
from tensorflow_datasets.core.proto import feature_pb2
from tensorflow_datasets.proto import tf_example_pb2

from cct_jax._support.errors import InputError
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import open_dataset
from tests.data.helpers import noise, save_npy, whole_clips

VIDEOS = [noise(seed, 9 + seed) for seed in range(4)]
VIDEOS[0] |= 128  # As floats in -1..1, it has no negative value.


class ToyVideos(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        movie = tfds.features.Tensor(shape=(None, 8, 8, 3), dtype=np.uint8)
        steps = tfds.features.Sequence(
            {"view": tfds.features.Tensor(shape=(8, 8, 3), dtype=np.uint8)}
        )
        features = tfds.features.FeaturesDict({"movie": movie, "steps": steps, "label": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples([0, 1, 2]), "test": self._generate_examples([3])}

    def _generate_examples(self, numbers):
        return (
            (n, {"movie": VIDEOS[n], "steps": {"view": VIDEOS[n]}, "label": n}) for n in numbers
        )


def open_named(name, path, key=""):
    return open_dataset(
        DataConfig(name, str(path), resolution=8, window=3, context=1, video_key=key)
    )


def assert_holds_the_videos(dataset):
    clips = sorted((video for video, _ in whole_clips(dataset.train)), key=len)
    for video, expected in zip([*clips, whole_clips(dataset.held_out)[0][0]], VIDEOS, strict=True):
        np.testing.assert_array_equal(video, expected)


def test_a_dataset_with_a_video_tensor_opens_by_name(tmp_path):
    builder = ToyVideos(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    assert_holds_the_videos(open_named("toy_videos", tmp_path, "movie"))
    assert_holds_the_videos(open_named("toy_videos", builder.data_dir, "steps/view"))
    with pytest.raises(InputError, match=r"data\.video_key.*movie"):
        open_named("toy_videos:1.0.0", tmp_path)


class ToyFloats(ToyVideos):
    def _info(self):
        movie = tfds.features.Tensor(shape=(None, 8, 8, 3), dtype=np.float32)
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"m": movie})
        )

    def _split_generators(self, dl_manager):
        splits = {"train": [0, 1, 2], "eval": [3], "extra": [1]}
        return {name: self._generate_examples(numbers) for name, numbers in splits.items()}

    def _generate_examples(self, numbers):
        return ((n, {"m": np.float32(VIDEOS[n] / 127.5 - 1)}) for n in numbers)


def test_floats_have_one_range_and_an_eval_split_is_held_out(tmp_path):
    ToyFloats(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    assert_holds_the_videos(open_named("toy_floats", tmp_path))


def test_tfrecords_of_the_video_feature_open_without_tensorflow(tmp_path):
    folder = tmp_path / "pngs/1.0.0"
    folder.mkdir(parents=True)
    splits = []
    for split, videos in {"train": VIDEOS[:3], "test": VIDEOS[3:]}.items():
        with (folder / f"pngs-{split}.tfrecord-00000-of-00001").open("wb") as file:
            for video in videos:
                example = tf_example_pb2.Example()
                for frame in video:
                    Image.fromarray(frame).save(png := io.BytesIO(), "PNG")
                    example.features.feature["video"].bytes_list.value.append(png.getvalue())
                record = example.SerializeToString()
                file.write(struct.pack("<Q4x", len(record)) + record + bytes(4))
        splits.append({"name": split, "shardLengths": [len(videos)]})
    (folder / "dataset_info.json").write_text(json.dumps({"name": "pngs", "splits": splits}))
    video = feature_pb2.Feature(video={"shape": {"dimensions": [-1, 8, 8, 3]}, "dtype": "uint8"})
    features = feature_pb2.Feature(features_dict={"features": {"video": video}})
    (folder / "features.json").write_text(json_format.MessageToJson(features))
    assert_holds_the_videos(open_named("pngs", tmp_path))


def test_tfds_itself_reads_the_prepared_store(tmp_path):
    video = noise(0, 35)
    save_npy(tmp_path / "a.npy", video)
    store = open_named("folder", tmp_path).train.store
    runs = list(tfds.builder_from_directory(store.folder).as_data_source(split="train"))
    assert sorted(np.concatenate([run["frame"] for run in runs])) == list(range(35))
    for run in runs:
        np.testing.assert_array_equal(run["video"], video[run["frame"]])


def test_an_unknown_name_lists_the_known_ones(tmp_path):
    with pytest.raises(InputError, match="'dmlb'; choose from maze, dmlab"):
        open_named("dmlb", tmp_path)
