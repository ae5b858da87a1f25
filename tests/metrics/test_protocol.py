import json
import os
import socket
import subprocess
import sys
import tracemalloc

import dm_pix
import jax
import numpy as np
import pytest

from cct_jax._support.errors import InputError
from cct_jax.metrics import batching
from cct_jax.metrics.comparison import shuffled
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.protocol import load_features, missing_weights, score, summary
from tests.metrics.helpers import blotches, ends, noise, save_clips, textbook_frechet, use_toy

TEMPORAL = ("consistency", "identity", "smoothness", "trajectory", "gain")
GENERATED, REAL, REFERENCE = (blotches(5, 14, 12, 16, seed) for seed in (1, 2, 3))


def config(*metrics, **changes):
    return EvalConfig(metrics, **{"horizons": (4, 8, 64), "segment": 4, "resamples": 50} | changes)


def estimates(block):
    """A block's estimates, each with the frames it covers in a clip with 2 of context."""
    yield block, slice(2, None)
    for last, estimate in block["horizons"].items():
        yield estimate, slice(2, 2 + int(last))
    for estimate in block["segments"]:
        yield estimate, slice(1 + estimate["frames"][0], 2 + estimate["frames"][1])


def test_pixel_metrics_follow_their_definitions_on_every_span():
    def errors(a, b):
        return ((a / 255 - b / 255) ** 2).mean((2, 3, 4))

    def ssim(a, b, scale, shift):
        a, b = (np.concatenate(x / np.float32(255) * scale + shift) for x in (a, b))
        return np.asarray(dm_pix.ssim(a, b, max_val=scale)).reshape(5, -1)

    settings = config("psnr", "psnr_pooled", "ssim", "ssim_signed")
    scores = score(GENERATED, REAL, context=2, config=settings, reference=REFERENCE)
    for name, per_frame, reduce in (
        ("psnr", errors, lambda x: -10 * np.log10(x).mean()),
        ("psnr_pooled", errors, lambda x: -10 * np.log10(x.mean())),
        ("ssim", lambda a, b: ssim(a, b, 1, 0), np.mean),
        ("ssim_signed", lambda a, b: ssim(a, b, 2, -1), np.mean),
    ):
        for block, clips in ((scores[name], GENERATED), (scores[name]["floor"], REFERENCE)):
            assert list(block["horizons"]) == ["4", "8"]
            assert [part["frames"] for part in block["segments"]] == [[1, 4], [5, 8], [9, 12]]
            values = per_frame(clips, REAL)
            for estimate, window in estimates(block):
                assert estimate["value"] == pytest.approx(reduce(values[:, window]), abs=1e-5)
                assert estimate["interval"][0] < estimate["value"] < estimate["interval"][1]
            first, *_, last = (part["value"] for part in block["segments"])
            assert block["drift"]["value"] == pytest.approx(last - first)
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


def test_each_window_is_scored_against_the_matching_true_window(monkeypatch):
    use_toy(monkeypatch, "i3d.kinetics")
    fvd = score(GENERATED, REAL, context=2, config=config("fvd"), reference=REFERENCE)["fvd"]
    for block, clips in ((fvd, GENERATED), (fvd["floor"], REFERENCE)):
        for estimate, window in estimates(block):
            expected = textbook_frechet(ends(clips[:, window]), ends(REAL[:, window]))
            assert estimate["value"] == pytest.approx(expected, 1e-4)


def test_consistency_metrics_and_their_controls(monkeypatch):
    use_toy(monkeypatch, "dinov2.small", min_frames=4)
    angles = 0.2 * np.arange(14) + np.arange(5)[:, None]

    def circling(angles):
        colours = np.stack([np.cos(angles), np.sin(angles), 0 * angles], -1)
        return np.rint(127.5 + 127 * colours).astype(np.uint8)[:, :, None, None]

    scores = score(circling(angles + 1), circling(angles), context=2, config=config(*TEMPORAL))
    since_context = 0.2 * np.arange(2, 14) - 0.1
    expected = {  # generated, real, frozen
        "consistency": (np.cos(0.2), np.cos(0.2), 1),
        "identity": (np.cos(since_context + 1).mean(), np.cos(since_context).mean(), np.cos(0.1)),
        "smoothness": (2 - 2 * np.cos(0.2), 2 - 2 * np.cos(0.2), 0),
        "trajectory": (np.cos(1), 1, np.cos(since_context - 0.1).mean()),
        "gain": (0, 0, 0),
    }
    for name, values in expected.items():
        blocks = scores[name], *(scores[name]["controls"][each] for each in ("real", "frozen"))
        assert [block["value"] for block in blocks] == pytest.approx(values, abs=3e-3), name
    identity, consistency = (scores[name]["controls"] for name in ("identity", "consistency"))
    assert identity["shuffled"]["value"] == pytest.approx(identity["real"]["value"], abs=1e-6)
    assert consistency["shuffled"]["interval"][1] < consistency["real"]["interval"][0]
    assert scores["curves"]["identity"]["real"]["value"] == pytest.approx(
        np.cos(since_context), abs=3e-3
    )
    assert "  frozen" in summary(scores)

    scores = score(circling(angles + 1), circling(angles), config=config("identity", "gain"))
    assert "context is 0" in scores["identity"]["reason"]
    assert scores["gain"]["value"] == pytest.approx(0, abs=3e-3)


def test_curves_expose_freezing_and_fading():
    real = np.zeros((2, 6, 2, 2, 3), np.uint8)
    real[:, ::2, 0], real[:, 1::2, 1] = 255, 255
    generated = real.copy()
    generated[:, 2:4], generated[:, 4:] = real[:, 1:2], 51
    curves = score(generated, real, context=2, config=config())["curves"]
    for name, of_generated, of_real in (
        ("motion", [0, 0, 0.5, 0], 1),
        ("colour_shift", [0, 0, 0.3, 0.3], 0),
        ("contrast", [0.5, 0.5, 0, 0], 0.5),
    ):
        assert curves[name]["frames"] == [1, 2, 3, 4]
        assert curves[name]["generated"]["value"] == pytest.approx(of_generated)
        assert curves[name]["real"]["value"] == pytest.approx([of_real] * 4)
    assert score(generated, real, context=0, config=config())["curves"]["motion"]["frames"][0] == 2


def test_identical_clips_and_a_single_frame_stay_finite():
    scores = score(REAL, REAL, context=13, config=config("psnr", "psnr_pooled"))
    json.dumps(scores, allow_nan=False)
    assert scores["psnr"]["value"] == scores["psnr_pooled"]["value"] == 100
    assert (scores["psnr"]["horizons"], scores["psnr"]["segments"]) == ({}, [])
    assert "two segments" in scores["psnr"]["drift"]["reason"]
    json.dumps(score(REAL[:, :1], REAL[:, 1:2], config=config("psnr")), allow_nan=False)


def test_a_metric_that_cannot_be_computed_says_why_and_spares_the_rest():
    settings = config("fvd", "jedi", "lpips", "psnr")
    scores = score(GENERATED, REAL, context=6, config=settings)
    assert scores["psnr"]["value"] > 0
    assert "no reference" in scores["psnr"]["floor"]["reason"]
    for name, cause in (("fvd", "at least 9 frames"), ("jedi", "CCT_WEIGHTS_DIR"), ("lpips", "31")):
        assert scores[name]["value"] is None
        assert cause in scores[name]["reason"]
        assert scores[name]["reason"] in summary(scores)
    assert list(missing_weights(settings)) == ["fvd", "jedi", "lpips"]


def test_a_reference_that_repeats_a_real_clip_gives_no_floor():
    reference = np.concatenate([REFERENCE[:4], REAL[:1]])
    floor = score(GENERATED, REAL, config=config("psnr"), reference=reference)["psnr"]["floor"]
    assert floor["value"] is None
    assert "repeats 1 of the real" in floor["reason"]


def test_running_out_of_memory_spares_the_rest(monkeypatch):
    def run(*args, original=batching.run):
        if args[-1] == "ssim":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return original(*args)

    monkeypatch.setattr(batching, "run", run)
    scores = score(GENERATED, REAL, config=config("ssim", "psnr"))
    assert "batch_frames" in scores["ssim"]["reason"]
    assert scores["psnr"]["value"] > 0


def test_spans_too_short_for_the_extractor_are_left_out(monkeypatch):
    use_toy(monkeypatch, "i3d.kinetics", min_frames=5)
    fvd = score(GENERATED, REAL, context=2, config=config("fvd"))["fvd"]
    assert (list(fvd["horizons"]), fvd["segments"]) == (["8"], [])
    assert "too short" in fvd["drift"]["reason"]


def test_the_form_of_the_input_and_the_batch_size_do_not_matter(tmp_path):
    expected = score(GENERATED, REAL, config=config("psnr"))
    del expected["protocol"]["ranges"]
    np.save(tmp_path / "all.npy", GENERATED)
    np.savez(tmp_path / "all.npz", GENERATED / 127.5 - 1)
    folder = save_clips(tmp_path / "folder", GENERATED / 255)
    for form, ranges in (
        (folder, {"generated": [0, 1]}),
        (str(tmp_path / "all.npy"), {}),
        (tmp_path / "all.npz", {"generated": [-1, 1]}),
        (list(GENERATED), {}),
    ):
        scores = score(form, REAL, config=config("psnr"))
        assert scores["protocol"].pop("ranges") == ranges
        assert scores == expected
    for batch_frames in (1, 7):
        curves = score(GENERATED, REAL, config=config("psnr", batch_frames=batch_frames))["curves"]
        found, wanted = (c["psnr"]["generated"]["value"] for c in (curves, expected["curves"]))
        assert found == pytest.approx(wanted, abs=1e-4)


def test_a_bright_clip_in_a_signed_array_keeps_its_range():
    bright = np.concatenate([GENERATED[:4], GENERATED[4:] // 2 + 128])
    for form in (bright / 127.5 - 1, list(bright / 127.5 - 1)):
        assert score(form, bright, config=config("psnr"))["psnr"]["value"] == 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"generated": GENERATED[:1], "real": REAL[:1]}, "at least 2"),
        ({"generated": GENERATED[0]}, "expected several clips"),
        ({"generated": GENERATED[:4], "pairing": "order"}, "holds 4 clips and real holds 5"),
        ({"generated": GENERATED[:, 2:]}, "12 frames of 16x12 and real clips have 14"),
        ({"generated": [*GENERATED[:4], GENERATED[4, 1:]]}, "generated clip 4 has 13 frames"),
        ({"generated": GENERATED / 100}, "range is unclear"),
        ({"generated": GENERATED / 255 - 0.5}, "--generated-range="),
        ({"real_range": (1, 0)}, "black and white"),
        ({"generated": np.concatenate([REAL[:, :3], GENERATED[:, 3:]], 1)}, "--context=3"),
        ({"generated": GENERATED * np.nan}, "NaN"),
        ({"generated": np.moveaxis(GENERATED, -1, 2)}, "channels first"),
        ({"generated": iter(GENERATED)}, "give a folder"),
        ({"reference": REFERENCE[:3]}, "reference holds 3"),
        ({"context": 14}, "leaves none"),
        ({"context": -1}, "at least 0"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        score(**{"generated": GENERATED, "real": REAL} | arguments, config=config("psnr"))


def test_saved_features_give_the_same_scores(monkeypatch, tmp_path):
    use_toy(monkeypatch, "i3d.kinetics")
    settings, path = config("fvd", "psnr_pooled"), tmp_path / "features.npz"
    scores = score(
        GENERATED, REAL, context=2, config=settings, reference=REFERENCE, features_path=path
    )
    features = load_features(path)
    assert features.real_digest == scores["protocol"]["real_digest"]
    for name in settings.metrics:
        entry = scores[name]
        spans = {"whole": entry, 8: entry["horizons"]["8"], (5, 8): entry["segments"][1]}
        for span, estimate in (spans | {"drift": entry["drift"]}).items():
            assert features.statistic(name, span) == pytest.approx(estimate["value"])
        assert features.statistic(name, source="floor") == pytest.approx(entry["floor"]["value"])
        subset = score(GENERATED[1:4], REAL[1:4], context=2, config=settings)[name]["value"]
        assert features.statistic(name, "whole", [1, 2, 3]) == pytest.approx(subset, 1e-4)
    with pytest.raises(InputError, match="not measured on frames 1 to 7"):
        features.statistic("fvd", 7)


def test_sets_of_unequal_size_get_distances_and_a_floor(monkeypatch, tmp_path):
    use_toy(monkeypatch, "i3d.kinetics")
    real, path = blotches(30, 14, 12, 16, 4), tmp_path / "features.npz"
    options = {"context": 2, "config": config("fvd", "psnr"), "features_path": path}
    scores = score(GENERATED, real, reference=REFERENCE, **options)
    for block, clips in ((scores["fvd"], GENERATED), (scores["fvd"]["floor"], REFERENCE)):
        for estimate, window in estimates(block):
            expected = textbook_frechet(ends(clips[:, window]), ends(real[:, window]))
            assert estimate["value"] == pytest.approx(expected, 1e-4)
    assert "generated holds 5 clips and real holds 30" in scores["psnr"]["reason"]
    features = load_features(path)
    assert features.statistic("fvd") == pytest.approx(scores["fvd"]["value"])
    with pytest.raises(InputError, match="clips of both"):
        features.statistic("fvd", "whole", range(5))

    scores = score(GENERATED, real, **options)
    lent, rest = np.split(real[shuffled(30), 2:], [5])
    expected = textbook_frechet(ends(lent), ends(rest))
    assert scores["fvd"]["floor"]["value"] == pytest.approx(expected, 1e-4)
    assert "5 of the real clips against the other 25" in summary(scores)
    assert score(GENERATED, real[:9], **options)["fvd"]["floor"]["value"] is None
    score(GENERATED, real[:9], reference=real[9:], **options)
    assert load_features(path).rows("floor") == 5 + 9


def test_real_features_are_cached_by_content(monkeypatch, weights_dir):
    use_toy(monkeypatch, "i3d.kinetics")
    counts, run = [], batching.run
    monkeypatch.setattr(batching, "run", lambda *args: counts.append(args[3]) or run(*args))

    def extracted(real, context=0):
        counts.clear()
        settings = config("fvd", horizons=(), segment=64)
        return score(GENERATED, real, context=context, config=settings)["fvd"], sum(counts)

    first, _ = extracted(REAL)
    assert extracted(REAL.copy()) == (first, 5)
    assert extracted(REAL, context=1)[1] == extracted(REAL ^ 1)[1] == 10
    for path in (weights_dir.parent / "cache" / "features").iterdir():
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert extracted(REAL) == (first, 10)


def test_memory_does_not_grow_with_the_clips():
    class Lazy:
        def __init__(self, count, seed):
            self.count, self.seed = count, seed

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            return noise(4, 96, 96, seed=(self.seed, index))

    def peak(count):
        tracemalloc.start()
        score(Lazy(count, 0), Lazy(count, 1), config=config("psnr", batch_frames=8))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(4)  # compiles
    assert peak(64) - peak(4) < 0.1 * 2 * 60 * noise(4, 96, 96).nbytes


@pytest.mark.parametrize("room", ["enough", "a set too large", "a disk that fills"])
def test_computed_clips_are_read_once_if_there_is_room_to_keep_them(room, monkeypatch):
    reads, write = [], os.pwrite

    class Lazy:
        def __len__(self):
            return len(GENERATED)

        def __getitem__(self, index):
            reads.append(index)
            return GENERATED[index]

    def filling(descriptor, data, offset):
        if len(reads) == 2:
            raise OSError("no space left")
        return write(descriptor, data[:-1] if len(reads) == 4 else data, offset)

    if room == "a set too large":
        monkeypatch.setattr("cct_jax.metrics.clips.MAX_SPOOL_BYTES", GENERATED.nbytes - 1)
    elif room == "a disk that fills":
        monkeypatch.setattr(os, "pwrite", filling)
    chosen = config("psnr", "psnr_pooled")
    assert score(Lazy(), REAL, config=chosen) == score(GENERATED, REAL, config=chosen)
    read_again = {"enough": set(), "a set too large": set(range(5)), "a disk that fills": {1, 3}}
    assert set(reads[5:]) == read_again[room]


ONE_OF_TWO_HOSTS = """
import sys, jax, numpy as np
address, process = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
assert jax.device_count() == 2 * jax.local_device_count()
if process == 1:
    from cct_jax.metrics.protocol import EvalConfig, score
    clips = np.zeros((3, 2, 4, 4, 3), np.uint8)
    print(score(clips + 51, clips, config=EvalConfig(("psnr",)))["psnr"]["value"])
"""


@pytest.mark.slow
def test_one_process_of_several_can_score_alone():
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", ONE_OF_TWO_HOSTS, f"127.0.0.1:{free.getsockname()[1]}"]
    other = subprocess.Popen([*command, "0"])
    try:
        printed = subprocess.check_output([*command, "1"], timeout=120)
    finally:
        other.kill()
        other.wait()
    assert float(printed) == pytest.approx(-20 * np.log10(0.2))
