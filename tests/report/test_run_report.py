import json

import numpy as np
import pytest

from cct_jax._support import settings
from cct_jax.config import RunConfig
from cct_jax.metrics import protocol
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.recordings import Recordings
from cct_jax.probes import context
from cct_jax.probes.verdicts import leak_summary
from cct_jax.report import losses
from cct_jax.report.run_report import write_run_report
from cct_jax.workdir import Workdir, records
from cct_jax.workdir.lineage import NO_DATASET
from cct_jax.workdir.log import read_log
from tests.report.helpers import Html, read_table

CONFIG = settings.replace(RunConfig(), {"data.path": "<script>clips</script>"})


@pytest.fixture
def folder(tmp_path):
    folder = Workdir(tmp_path / "<i>run")
    folder.save_config(CONFIG)
    return folder


def add_rollout(folder, name, steps):
    real, generated, other = np.random.default_rng(steps).integers(
        256, size=(3, 3, 6, 8, 8, 3), dtype=np.uint8
    )
    record = {
        "name": name,
        "step": 7,
        "weights": "live",
        "data": {"name": "maze", "context": 2},
        "source": "maze",
        **NO_DATASET,
        "config": {"rollout.steps": steps},
        "settings": settings.as_dict(CONFIG.rollout) | {"steps": steps},
        "network_calls": 13,
        "refinement_calls": 3,
    }
    for kind, clips in (("real", real), ("generated", generated)):
        (folder.rollouts / name / kind).mkdir(parents=True)
        np.save(folder.rollouts / name / kind / "00000.npy", clips[0])
    records.write(
        folder.rollouts / name / "rollout.json", record, folder.rollouts.glob(f"{name}/*/*")
    )
    config = EvalConfig(("psnr",), horizons=(2,), segment=2, resamples=20)
    scores = protocol.score(generated, real, context=2, config=config, reference=other)
    scores |= {"rollout": record, "config": {}}
    records.write(folder.rollouts / name / "scores/a.json", scores)
    return scores


def test_a_run_with_only_a_config_has_a_report(folder):
    html = Html(write_run_report(folder.root).path)
    assert "no checkpoint yet" in html.text
    assert "<i>run" in html.text
    assert not {"h2", "img", "script", "i"} & set(html.tags)


def test_every_stage_is_shown_with_the_numbers_that_it_saved(folder):
    add_rollout(folder, "a", steps=5)
    scores = add_rollout(folder, "b", steps=10)
    psnr = scores["psnr"]
    controls = {"controls": dict.fromkeys(("real", "frozen", "shuffled"), psnr["floor"])}
    scores |= {"fvd": {"value": None, "reason": "no weights"}, "identity": psnr | controls}
    records.write(folder.metrics_file, scores)
    matrix = np.array([[1, 0.02], [1, 1]])
    found = leak_summary(matrix) | {"matrix": matrix.tolist()}
    noise = np.random.default_rng(0).normal(0, 0.01, (3, 2, 8))
    probe = {key: settings.as_dict(getattr(CONFIG, key)) for key in ("model", "data")} | {
        "step": 7,
        "weights": "live",
        "name": "p",
        "checksum": "c",
        "config": {},
        **NO_DATASET,
        "settings": {"method": "directional"},
        "frames": found,
        "levels": found,
        "leaking_layers": {"down_0/norm": "GroupNorm"},
        "context_test": context.summarise(
            noise + np.array([1, 1, 2])[:, None, None], 2, 700, Recordings.one_each(noise.shape[-1])
        ),
    }
    records.write(folder.probe_file, probe)
    folder.train_log.write_text(
        '{"step": 1, "loss": 2}\n{"step": 2, "loss": null, "skipped": true}\n'
    )

    html = Html(write_run_report(folder.root).path)
    for text in (
        "trained to step 7",
        "FVD was not scored: no weights",
        "3 of them refinement",
        "down_0/norm",
        "1 of 2 steps",
    ):
        assert text in html.text
    assert "paper 1.6" not in html.text  # the paper has no values for the maze
    generated, floor = read_table(folder.root, "scores")
    assert float(generated["Frames 1-4"]) == psnr["value"]
    assert float(generated["Drift high"]) == psnr["drift"]["interval"][1]
    assert float(floor["Frames 1-2"]) == psnr["floor"]["horizons"]["2"]["value"]
    assert float(read_table(folder.root, "leak")[0]["Ratio (%)"]) == pytest.approx(2)
    for name, column, expected in [
        ("all_rollouts", "Rollout", ["steps=5", "steps=10"]),
        ("consistency", "Clips", ["generated", "real", "frozen", "shuffled"]),
        ("context_gaps", "Reading", ["", "no detectable difference", "worse than true"]),
    ]:
        assert [row[column] for row in read_table(folder.root, name)] == expected


def test_a_loss_curve_averages_blocks_and_seeds_and_skips_an_unfinished_line(tmp_path):
    lines = [json.dumps({"step": step, "loss": step}) for step in range(1, 301)]
    (tmp_path / "log").write_text("\n".join(lines) + '\n{"step": 30')
    log = read_log(tmp_path / "log")
    tripled = [record | {"loss": 3 * record["loss"]} for record in log]
    (curve,) = losses.loss_series([log, tripled], "loss", "DF", 0)
    np.testing.assert_array_equal(curve.x, np.arange(2, 300, 3))
    np.testing.assert_allclose(curve.y, 2 * curve.x)
