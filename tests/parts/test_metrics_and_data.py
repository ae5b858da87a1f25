import numpy as np
import pytest

import cct_jax
from cct_jax import InputError
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import open_dataset
from cct_jax.metrics.protocol import EvalConfig, load_features, summary
from cct_jax.testing import check_dataset, check_metric
from tests.data.helpers import whole_clips

METRICS = """
    import numpy as np

    class Gap:
        better = "lower"
        def distance(self, generated, real):
            return (generated - real).mean((1, 2, 3))

    class Brightness:
        better = "lower"
        def features(self, videos):
            return 1 * videos.mean((1, 2, 3, 4))[:, None]

    class Undecided:
        distance = Gap.distance

    class Pooled(Gap):
        def distance(self, generated, real):
            return np.abs(generated - real).mean()

    class Normalised(Gap):
        def distance(self, generated, real):
            return generated.mean((1, 2, 3)) / generated.mean()

    class Unbounded(Gap):
        bounds = (5, 6)

    class Broken(Gap):
        def distance(self, generated, real):
            return {}["missing"]
"""
DATA = """
    import numpy as np
    from cct_jax import NamedClip

    class Saved:
        def clips(self, config):
            buffer = np.empty((6, 8, 8, 3), np.uint8)
            for index, video in enumerate(np.load(config.path)):
                buffer[:] = video
                yield NamedClip(str(index), buffer, [index] * 6, "test" if index == 2 else "train")

    class Listed(Saved):
        def files(self, config):
            return [config.path]

    class Unseeded:
        def clips(self, config):
            yield "a", np.random.default_rng().integers(256, size=(6, 8, 8, 3), dtype=np.uint8)

    class Floats:
        def clips(self, config):
            yield "a", np.zeros((6, 8, 8, 3))
"""


def test_outside_metrics_meet_closed_forms_and_their_cache_follows_the_source(lab, tmp_path):
    lab.write(metrics=METRICS)
    real = np.random.default_rng(0).integers(150, size=(6, 4, 8, 8, 3), dtype=np.uint8)
    generated = real + np.array([10, 20, 30, 40], np.uint8)[:, None, None, None]
    gap, brightness = names = ("lab.metrics:Gap", "lab.metrics:Brightness")
    config = EvalConfig(metrics=names, horizons=(), segment=2, resamples=20, batch_frames=10)

    def score():
        path = tmp_path / "features.npz"
        return cct_jax.score_videos(generated, real, context=0, config=config, features_path=path)

    scores = score()
    assert scores[gap]["interval"] == pytest.approx([25 / 255] * 2)
    assert scores[gap]["drift"]["value"] == pytest.approx(20 / 255)
    # The Frechet distance between a set and its shifted copy is the square of the shift.
    assert scores[brightness]["value"] == pytest.approx((25 / 255) ** 2, rel=1e-4)
    assert brightness in summary(scores)

    lab.edit("metrics", "1 * videos", "2 * videos")
    lab.restart()
    again = score()
    assert again[brightness]["value"] == pytest.approx((50 / 255) ** 2, rel=1e-4)
    assert again[gap] == scores[gap]
    (lab.folder / "lab/metrics.py").unlink()
    lab.restart()
    assert load_features(tmp_path / "features.npz").statistic(gap) == pytest.approx(25 / 255)


@pytest.mark.parametrize(
    ("check", "name", "message"),
    [
        (check_metric, "lab.metrics:Undecided", "`better` of .* is None"),
        (check_metric, "lab.metrics:Pooled", r"must give \[batch\], but gave shape \(\)"),
        (check_metric, "lab.metrics:Normalised", "mixes the rows"),
        (check_metric, "lab.metrics:Unbounded", "outside its `bounds`"),
        (check_metric, "lab.metrics:Broken", r"KeyError: 'missing' \(.*metrics.py, line \d+\)"),
        (check_dataset, "lab.data:Unseeded", "other clips each time"),
        (check_dataset, "lab.data:Floats", "clip 'a' of .* is float64"),
        (check_dataset, "lab.metrics:Gap", r"a method clips\(config\)"),
    ],
)
def test_a_broken_contract_is_named(lab, check, name, message):
    lab.write(metrics=METRICS, data=DATA)
    with pytest.raises(InputError, match=message):
        check(name)


@pytest.mark.parametrize("name", ["lab.data:Saved", "lab.data:Listed"])
def test_a_dataset_is_stored_as_it_is_yielded_and_follows_its_content(lab, tmp_path, name):
    lab.write(data=DATA)
    path, fingerprints = tmp_path / "clips.npy", set()
    config = DataConfig(name, str(path), resolution=8, frame_skip=1, window=2, context=1)
    for seed in (0, 1):
        videos = np.random.default_rng(seed).integers(256, size=(3, 6, 8, 8, 3), dtype=np.uint8)
        np.save(path, videos)
        dataset = open_dataset(config, actions=True)
        np.testing.assert_array_equal([v for v, _ in whole_clips(dataset.train)], videos[:2])
        ((video, actions),) = whole_clips(dataset.held_out)
        assert np.array_equal(video, videos[2]) and set(actions[1:].flat) == {2}
        fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 2
