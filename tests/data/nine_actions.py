"""A world in which each of nine actions lights its own cell, saved in every source's layout.

Each writer takes a folder and gives the settings that open it.
"""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow_datasets as tfds
from PIL import Image

from tests.data.helpers import save_images, save_npy, save_video

HEIGHT, WIDTH, EPISODES, FRAMES = 6, 12, 24, 12
TAKEN = np.random.default_rng(0).integers(9, size=(EPISODES, FRAMES))  # on seeing each frame
LED_INTO = np.roll(TAKEN, 1, axis=1)
ONE_HOT = np.eye(9, dtype=np.float32)


def picture(episode, action):
    """The ground's red names the episode, and its blue keeps it from looking like a copy."""
    frame = np.full((HEIGHT, WIDTH, 3), (5 * episode, 40, 80), np.uint8)
    frame[..., 2] = (
        np.random.default_rng(episode).integers(256, size=(3, 3)).repeat(2, 0).repeat(4, 1)
    )
    row, column = divmod(action, 3)
    frame[2 * row : 2 * row + 2, 4 * column : 4 * column + 4] = 255
    return frame


def lit_cell(frames):
    cells = frames[..., 1].reshape(*frames.shape[:-3], 3, 2, 3, 4).mean((-3, -1))
    return cells.reshape(*cells.shape[:-2], 9).argmax(-1)


def episode_of(frames):
    return frames[..., 0].min((-2, -1)) // 5


VIDEOS = np.array([[picture(e, action) for action in LED_INTO[e]] for e in range(EPISODES)])
JOINED = VIDEOS.reshape(-1, HEIGHT, WIDTH, 3)
IS_FIRST = np.arange(len(JOINED)) % FRAMES == 0


def npz_taken_at(folder):
    for e, video in enumerate(VIDEOS):
        np.savez(folder / f"{e}.npz", obs=video, actions=TAKEN[e], meta={"seed": e})
    return {"action_timing": "taken_at"}


def npz_led_into(folder):
    for e, video in enumerate(VIDEOS):
        np.savez(folder / f"{e}.npz", rgb=video, depth=video[..., 0], moves=LED_INTO[e] * 1.0)
    return {"action_timing": "led_into", "video_key": "rgb", "action_key": "moves"}


def npz_one_action_fewer(folder):
    for e, video in enumerate(VIDEOS):
        done = np.arange(FRAMES - 1) == FRAMES - 2
        np.savez(folder / f"{e}.npz", frames=video / 255, actions=TAKEN[e, :-1, None], done=done)
    return {}


def dreamer_v2(folder):
    first = IS_FIRST[:FRAMES]
    for e, video in enumerate(VIDEOS):
        action = ONE_HOT[LED_INTO[e]] * ~first[:, None]
        np.savez(folder / f"{e}.npz", image=video, action=action, reward=first, is_first=first)
    return {}


def dreamer_v3(folder):
    last = np.roll(IS_FIRST, -1)
    action = ONE_HOT[TAKEN.ravel()] * ~last[:, None]
    marks = {"is_first": IS_FIRST, "is_last": last, "reward": last}
    np.savez_compressed(folder / "chunk.npz", image=JOINED, action=action, **marks)
    return {}


def joined_with_one_action_fewer(folder):
    numbers = np.arange(len(JOINED)) // FRAMES
    np.savez(folder / "all.npz", video=JOINED, action=TAKEN[:, :-1].ravel(), episode_id=numbers)
    return {}


def hdf5_groups(folder):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for e, video in enumerate(VIDEOS):
            file[f"data/demo_{e}/obs/cam_0/rgb"] = video
            file[f"data/demo_{e}/obs/cam_1/rgb"] = 255 - video
            file[f"data/demo_{e}/actions"] = TAKEN[e, :-1]
        file["data"].attrs["env"] = "nine"
    return {"video_key": "obs/cam_0/rgb"}


def hdf5_joined(folder):
    with h5py.File(folder / "log.h5", "w") as file:
        file.create_dataset("observations", data=JOINED, compression="gzip")
        file["actions"], file["terminals"] = TAKEN.ravel(), np.roll(IS_FIRST, -1)
    return {"action_timing": "taken_at"}


def one_array_of_clips(folder):
    save_npy(folder / "videos.npy", VIDEOS)
    save_npy(folder / "actions.npy", ONE_HOT[TAKEN[:, :-1]].astype(np.uint8))
    return {}


def videos_with_arrays(folder):
    for e, video in enumerate(VIDEOS):
        save_video(folder / f"walk{e}.mov", video)
        if e % 4 == 3:
            np.savez(folder / f"walk{e}.npz", actions=TAKEN[e, :-1], depth=video)
        else:
            save_npy(folder / f"walk{e}{('', '_actions', '.actions')[e % 4]}.npy", TAKEN[e, :-1])
    return {}


def images_with_arrays(folder):
    for e, video in enumerate(VIDEOS):
        save_images(folder / str(e), video)
        np.savez(folder / str(e) / "actions.npz", action=TAKEN[e, :-1])
    return {}


def cameras_with_arrays(folder):
    for e, video in enumerate(VIDEOS):
        save_npy(folder / str(e) / "actions.npy", TAKEN[e, :-1])
        save_npy(folder / str(e) / "rewards.npy", TAKEN[e] / 9)
        save_video(folder / str(e) / "front.mov", video)
        save_video(folder / str(e) / "top.mov", 255 - video)
    return {"video_key": "front"}


class NineRlds(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        image = tfds.features.Tensor(shape=(HEIGHT, WIDTH, 3), dtype=np.uint8)
        step = {"observation": {"image": image}, "action": np.int64}
        steps = tfds.features.Dataset(step | {"is_first": np.bool_, "is_last": np.bool_})
        features = tfds.features.FeaturesDict({"steps": steps, "episode_id": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for e, video in enumerate(VIDEOS):
            steps = [
                {
                    "observation": {"image": frame},
                    "action": TAKEN[e, t] if t < FRAMES - 1 else 99,  # The last one is invalid.
                    "is_first": t == 0,
                    "is_last": t == FRAMES - 1,
                }
                for t, frame in enumerate(video)
            ]
            yield e, {"steps": steps, "episode_id": e}


def rlds(folder):
    NineRlds(data_dir=folder, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return {"name": "nine_rlds"}


CAMERAS = {"observation.images.front": VIDEOS, "observation.images.top": 255 - VIDEOS}


def _write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def _steps(episodes):
    return {
        "action": TAKEN[episodes].ravel(),
        "episode_index": np.repeat(episodes, FRAMES),
        "frame_index": np.tile(np.arange(FRAMES), len(episodes)),
    }


def _write_info(folder, version, kind="video", **more):
    features = {camera: {"dtype": kind, "shape": [HEIGHT, WIDTH, 3]} for camera in CAMERAS}
    features["action"] = {"dtype": "int64", "shape": [1], "names": None}
    info = {"codebase_version": version, "fps": 10, "chunks_size": 10, "features": features}
    (folder / "meta").mkdir(exist_ok=True)
    (folder / "meta/info.json").write_text(json.dumps(info | more))
    return {"video_key": "observation.images.front"}


def _png(frame):
    Image.fromarray(frame).save(png := io.BytesIO(), "PNG")
    return {"bytes": png.getvalue(), "path": "frame.png"}


def lerobot_v2(folder, kind="video", **more):
    paths = {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/"
        "episode_{episode_index:06d}.mp4",
    }
    for e in range(EPISODES):
        columns, place = _steps([e]), {"episode_chunk": e // 10, "episode_index": e}
        for camera, videos in CAMERAS.items():
            if kind == "image":
                columns[camera] = list(map(_png, videos[e]))
                continue
            path = folder / paths["video_path"].format(video_key=camera, **place)
            path.parent.mkdir(parents=True, exist_ok=True)
            save_video(path, videos[e])
        _write_table(folder / paths["data_path"].format(**place), columns)
    settings = _write_info(folder, "v2.1", kind, **paths, **more)
    rows = (json.dumps({"episode_index": e, "length": FRAMES}) + "\n" for e in range(EPISODES))
    (folder / "meta/episodes.jsonl").write_text("".join(rows))
    return settings


def lerobot_images(folder):
    return lerobot_v2(folder, "image")


def lerobot_v3(folder):
    """Its tables and its videos are cut into files at different episodes."""
    numbers = np.arange(EPISODES)
    table = {"episode_index": numbers, "length": [FRAMES] * EPISODES}
    table |= {"data/chunk_index": 0 * numbers, "data/file_index": numbers // 7}
    for file in range(4):
        path = folder / f"data/chunk-000/file-{file:03d}.parquet"
        _write_table(path, _steps(numbers[numbers // 7 == file]))
    for camera, videos in CAMERAS.items():
        (folder / f"videos/{camera}/chunk-000").mkdir(parents=True)
        for file, half in enumerate(np.split(videos, 2)):
            save_video(folder / f"videos/{camera}/chunk-000/file-{file:03d}.mp4", np.vstack(half))
        starts = numbers % 12 * FRAMES / 10
        own = {"chunk_index": 0 * numbers, "file_index": numbers // 12, "from_timestamp": starts}
        table |= {f"videos/{camera}/{key}": values for key, values in own.items()}
    _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", table)
    return _write_info(folder, "v3.0")


WRITERS = [
    *(npz_taken_at, npz_led_into, npz_one_action_fewer, dreamer_v2, dreamer_v3),
    *(joined_with_one_action_fewer, hdf5_groups, hdf5_joined, one_array_of_clips),
    *(videos_with_arrays, images_with_arrays, cameras_with_arrays),
    *(rlds, lerobot_v2, lerobot_images, lerobot_v3),
]


def written(writer, folder, **options):
    """The `data` section for it."""
    folder.mkdir(parents=True, exist_ok=True)
    base = {"name": "folder", "path": str(folder), "resolution": (HEIGHT, WIDTH)}
    shape = {"frame_skip": 1, "window": 3, "context": 1, "held_out_fraction": 0.3}
    return base | shape | writer(folder, **options)
