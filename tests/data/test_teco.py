import hashlib
import json
import shutil
import types

import jax
import numpy as np
import pytest

from cct_jax._support import download
from cct_jax._support.errors import CctError, InputError
from cct_jax._support.files import digest
from cct_jax.data.actions import ACTIONS, UNKNOWN
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import open_dataset
from cct_jax.data.store import StoredClips, prepare
from cct_jax.data.videos import read_clip
from tests.data.helpers import (
    noise,
    npz_bytes,
    save_video,
    serve,
    tar_bytes,
    tar_parts,
    whole_clips,
    write_files,
)

NAMES = [f"train/{i // 5}/{i % 5}" for i in range(20)] + ["test/0/0", "test/0/1"]
VIDEOS = [noise(seed, 33, 32, 32) for seed in range(len(NAMES))]
THEIRS = np.random.default_rng(0).integers(0, 3, (len(NAMES), 33))
FILES = {
    f"dmlab/{name}.npz": npz_bytes(video=video, actions=actions)
    for name, video, actions in zip(NAMES, VIDEOS, THEIRS, strict=True)
}
PARTS = tar_parts("dmlab", FILES)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CCT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr("cct_jax.data.sources.tar_parts.ARCHIVE", "no address")
    return tmp_path / "cache"


def open_teco(path, name="dmlab", resolution=32, **changes):
    return open_dataset(DataConfig(name, str(path), resolution, window=4, context=1, **changes))


def in_our_convention(theirs, names):
    return [UNKNOWN] + [ACTIONS.index(names[action]) for action in theirs]


def assert_is_the_dmlab(dataset, videos=VIDEOS, actions=THEIRS, held_out=2):
    assert dataset.has_actions and len(dataset.held_out.lengths) == held_out
    clips = whole_clips(dataset.train) + whole_clips(dataset.held_out)
    for (video, ours), expected, theirs in zip(clips, videos, actions, strict=True):
        np.testing.assert_array_equal(video, expected)
        assert ours.tolist() == in_our_convention(theirs[:-1], ["left", "right", "forward"])


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_survives_dropped_connections(ranges):
    with serve(PARTS, ["drop", "busy", "drop"], ranges) as server:
        assert_is_the_dmlab(open_teco(server.url))
    assert (server.downloads[1][1] > 0) == ranges
    assert_is_the_dmlab(open_teco(server.url))  # from the cache: the server is gone


def test_a_real_episode_comes_back_pixel_for_pixel(samples):
    episode = samples / "dmlab_episode.npz"
    with np.load(episode) as real:
        video, actions = real["video"], real["actions"]
    files = {
        "dmlab/train/49/624.npz": episode.read_bytes(),
        "dmlab/test/49/624.npz": npz_bytes(video=video[:, ::-1], actions=actions),
    }
    with serve(tar_parts("dmlab", files), [None, "drop"]) as server:
        dataset = open_teco(server.url, resolution=64)
    assert_is_the_dmlab(dataset, [video, video[:, ::-1]], [actions] * 2, held_out=1)


def test_a_later_run_resumes_a_download_that_gave_up():
    with serve(PARTS, [None, "drop"] + ["busy"] * 3) as server:
        with pytest.raises(CctError, match="Run again to resume, or set data"):
            open_teco(server.url)
        server.downloads.clear()
        assert_is_the_dmlab(open_teco(server.url))
    (name, start), last = server.downloads
    assert name == "dmlab.tar.partab" and start > 0 and last == ("dmlab.tar.partac", 0)


@pytest.mark.parametrize("layout", ["archive", "mirror"])
def test_a_part_with_the_wrong_checksum_is_fetched_afresh(layout, monkeypatch):
    md5 = {name: hashlib.md5(part).hexdigest() for name, part in PARTS.items()}
    files = PARTS | {"MD5SUMS": "".join(f"{md5[name]}  {name}\n" for name in PARTS).encode()}
    if layout == "archive":
        files = {}
        for name, part in PARTS.items():
            listing = {"files": [{"name": name, "size": str(len(part)), "md5": md5[name]}]}
            files[f"metadata/dmlab_dataset_{name[-2:]}"] = json.dumps(listing).encode()
            files[f"download/dmlab_dataset_{name[-2:]}/{name}"] = part
    spoiled = next(name for name in files if name.endswith("partab"))
    with serve(files | {spoiled: files[spoiled][::-1]}) as server:
        monkeypatch.setattr("cct_jax.data.sources.tar_parts.ARCHIVE", server.url)
        path = "" if layout == "archive" else server.url
        with pytest.raises(InputError, match=r"partab does not match.*MD5"):
            open_teco(path)
        server.files = files
        assert_is_the_dmlab(open_teco(path))


def test_a_clip_limit_fetches_little_more_than_those_clips(cache):
    with serve(PARTS) as server:
        dataset = open_teco(server.url, max_clips=4)
    assert [name for name, _ in server.downloads] == ["dmlab.tar.partaa"]
    (fetched,) = cache.rglob("dmlab.tar.*")
    assert fetched.stat().st_size < sum(map(len, list(FILES.values())[:4])) + 2**17
    train, held_out = whole_clips(dataset.train), whole_clips(dataset.held_out)
    assert train and held_out
    assert sorted(v.tobytes() for v, _ in train + held_out) == sorted(map(bytes, VIDEOS[:4]))


def test_every_form_on_disk_is_the_same_dataset(tmp_path):
    renamed = {
        name[6:].replace("train", "training").replace("test", "validation"): content
        for name, content in FILES.items()
    }
    shuffled = {"dmlab.tar": tar_bytes(dict(reversed(FILES.items())))}
    forms = [PARTS, shuffled, FILES, renamed]
    paths = [write_files(tmp_path / str(i), files) for i, files in enumerate(forms)]
    datasets = [open_teco(path) for path in [*paths, f"{paths[0]}/dmlab.tar.partaa"]]
    assert_is_the_dmlab(datasets[0])
    shutil.rmtree(paths[0])  # the parts are not needed once prepared
    assert len({dataset.fingerprint for dataset in [*datasets, open_teco(paths[0])]}) == 1


def test_minecraft_keeps_301_frames_and_the_action_into_each(tmp_path, caplog):
    video = noise(0, 301, 4, 4).repeat(32, axis=1).repeat(32, axis=2)
    save_video(tmp_path / "a.mp4", video, "mpeg4", "yuv420p")
    theirs = np.r_[0, np.random.default_rng(0).integers(1, 4, 300)].astype(np.int32)
    mp4, npz = (tmp_path / "a.mp4").read_bytes(), npz_bytes(actions=theirs)
    files = {
        "minecraft/train/4_39/000404.mp4": mp4,
        "minecraft/test/4_39/000404.npz": npz,
        "minecraft/train/4_39/alone.mp4": mp4,
        "minecraft/train/4_39/broken.mp4": b"junk",
        "minecraft/train/4_39/broken.npz": npz,
        "minecraft/train/4_39/000404.npz": npz,
        "minecraft/test/4_39/000404.mp4": mp4,
    }
    with serve(tar_parts("minecraft", files), ["drop"]) as server:
        dataset = open_teco(server.url, "minecraft", 64)
    decoded = read_clip(tmp_path / "a.mp4").astype(np.float32)
    expected = jax.image.resize(decoded, (301, 64, 64, 3), "linear", antialias=True)
    assert dataset.left_out == 301  # The test clip is the training clip.
    store = dataset.train.store
    assert len(store.recordings) == 2
    for frames, ours in whole_clips(StoredClips(store, store.recordings)):
        np.testing.assert_allclose(frames, expected, atol=1.01)
        assert ours.tolist() == in_our_convention(theirs[1:], ["none", "forward", "left", "right"])
    assert "actions of train/4_39/alone.mp4 are missing" in caplog.text
    assert "train/4_39/broken.mp4 is corrupt" in caplog.text
    tree = open_teco(write_files(tmp_path / "tree", files), "minecraft", 64)
    assert tree.fingerprint == dataset.fingerprint


@pytest.mark.parametrize("strange", [THEIRS[0] + 3, THEIRS[0] / 4, np.zeros((33, 2))])
def test_other_actions_are_refused_and_their_frames_are_kept(tmp_path, strange):
    files = FILES | {"dmlab/train/0/0.npz": npz_bytes(video=VIDEOS[0], actions=strange)}
    dataset = open_teco(write_files(tmp_path / "tree", files))
    video, actions = whole_clips(dataset.train)[0]
    assert np.array_equal(video, VIDEOS[0]) and (actions == UNKNOWN).all()
    with pytest.raises(InputError, match=r"train/0/0\.npz are not dmlab's.*model\.actions=False"):
        dataset.require_usable_actions()


def test_a_store_from_the_first_release_is_taken_over(tmp_path, cache, monkeypatch):
    path = write_files(tmp_path / "parts", PARTS)
    folder = open_teco(path).train.store.folder
    index = json.loads((folder / "clips.json").read_text())
    old = {key: index[key] for key in ("resolution", "has_actions", "shards", "skipped")}
    (folder / "clips.json").write_text(json.dumps(old | {"clips": [c[:7] for c in index["clips"]]}))
    parts = sorted((tmp_path / "parts").iterdir())
    states = [(str(p), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in parts]
    home = folder.parents[2]
    (home / digest(states)).mkdir()
    folder.parent.rename(home / digest(states) / folder.parent.name)
    shutil.rmtree(folder.parents[1]), (home / "hashes.json").unlink()

    monkeypatch.delattr(prepare, "CctClips")
    assert_is_the_dmlab(open_teco(path))
    parts[0].chmod(0o400)
    dataset = open_teco(path)
    dataset.require_usable_actions()
    assert len(dataset.seen().pieces) == 20


def test_damaged_data_is_kept_while_its_source_is_out_of_reach(tmp_path):
    path = write_files(tmp_path / "parts", PARTS)
    folder = open_teco(path).train.store.folder
    (folder / "actions.int8").unlink(), shutil.rmtree(path)
    kept = sorted(folder.iterdir())
    with pytest.raises(InputError, match=r"is damaged.*cannot be prepared again.*does not exist"):
        open_teco(path)
    assert sorted(folder.iterdir()) == kept
    assert_is_the_dmlab(open_teco(write_files(tmp_path / "parts", PARTS)))


WHOLE = tar_bytes(FILES)
INCOMPLETE = {
    "last part absent": {name: PARTS[name] for name in list(PARTS)[:2]},
    "middle part absent": {name: PARTS[name] for name in list(PARTS)[::2]},
    "middle part short": PARTS | {"dmlab.tar.partab": PARTS["dmlab.tar.partab"][:-700]},
    "cut between clips": {"dmlab.tar": WHOLE[: WHOLE.index(b"dmlab/test/0/1")]},
    "empty": {"dmlab.tar": b""},
}


@pytest.mark.parametrize("fault", INCOMPLETE)
def test_an_incomplete_tar_never_looks_prepared(tmp_path, fault):
    path = write_files(tmp_path / "parts", INCOMPLETE[fault])
    for _ in range(2):
        with pytest.raises(InputError, match="missing"):
            open_teco(path)


def test_names_in_an_archive_are_never_written_to(tmp_path):
    clip = FILES["dmlab/train/0/0.npz"]
    names = [f"{tmp_path}/absolute.npz", "../" * 6 + "relative.npz"]
    path = write_files(tmp_path / "a", {"dmlab.tar": tar_bytes(FILES | dict.fromkeys(names, clip))})
    assert len(open_teco(path).train.lengths) == 22
    assert not list(tmp_path.rglob("*.npz"))


def test_disk_space_is_checked_before_anything_is_fetched(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10**6))
    with serve(PARTS) as server, pytest.raises(InputError, match="CCT_CACHE_DIR"):
        open_teco(server.url)
    assert not server.downloads


def test_a_wrong_place_is_named(tmp_path):
    with serve({}) as server, pytest.raises(InputError, match=r"partaa answered 404"):
        open_teco(server.url)
    with pytest.raises(InputError, match="typo does not exist"):
        open_teco(tmp_path / "typo")
