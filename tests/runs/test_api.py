"""The functions for a notebook."""

import csv
import signal
import subprocess
import sys

import chex
import matplotlib as mpl
import pytest

import cct_jax
from cct_jax._support import files
from cct_jax.pipeline.train.recorder import Recorder
from tests.helpers import STORED, read_log
from tests.runs.helpers import newest


@pytest.fixture
def config():
    """The settings of the `finished` run."""
    config = cct_jax.get_config("smoke")
    config.model.actions, config.train.ema_decay = True, 0.9
    return config


def test_dir_lists_the_public_names_and_each_resolves():
    assert dir(cct_jax) == sorted([*cct_jax._HOMES, "__version__"])
    assert all(getattr(cct_jax, name) for name in dir(cct_jax))


def test_an_interrupt_saves_and_the_same_call_resumes(config, finished, tmp_path, monkeypatch):
    def add(self, step, *values, original=Recorder.add):
        if step == 3:
            signal.raise_signal(signal.SIGINT)
        original(self, step, *values)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "add", add)
        cct_jax.train(config, tmp_path)
    assert 3 <= newest(tmp_path).step == len(read_log(tmp_path)) < 20
    run = cct_jax.train(config, str(tmp_path))
    chex.assert_trees_all_equal(run.params, cct_jax.load(finished).params)


def test_results_are_those_of_the_command(config, finished, copied):
    for stage, name, key in (
        (cct_jax.evaluate, "metrics.json", "psnr"),
        (cct_jax.probe, "probe.json", "frames"),
    ):
        (copied / name).unlink()
        for given in (config, cct_jax.get_config(copied), cct_jax.load(copied).config):
            assert stage(given, copied)[key] == files.read_json(finished / name)[key]


def test_a_report_gives_its_figures_and_tables_and_leaves_matplotlib_alone(copied):
    before = dict(dict.items(mpl.rcParams))  # Reading the backend by name would choose one.
    report = cct_jax.write_report(copied)
    assert dict(dict.items(mpl.rcParams)) == before
    assert report.path == copied / "report.html"
    assert {*report.figures} == {path.stem for path in copied.glob("report/*.png")}
    curve = report.figures["loss"].axes[0].lines[0]
    assert curve.get_ydata().tolist() == [line["loss"] for line in read_log(copied)]
    with (copied / "report/scores.csv").open(encoding="utf-8") as file:
        assert [*report.tables["scores"][0]] == next(csv.reader(file))
    psnr = files.read_json(copied / "metrics.json")["psnr"]
    assert report.tables["scores"][0]["Frames 1-6"] == psnr["value"]


def test_a_wrong_config_is_named_before_anything_is_written(config, tmp_path):
    study = cct_jax.get_config("study_smoke")
    with pytest.raises(cct_jax.InputError, match=r"give it to cct_jax\.run_study"):
        cct_jax.train(study, tmp_path)
    with pytest.raises(cct_jax.InputError, match=r"give it to cct_jax\.train"):
        cct_jax.run_study(config, tmp_path)
    with pytest.raises(cct_jax.InputError, match="get_config returns"):
        cct_jax.train("smoke", tmp_path)
    config.train.stepz = 3
    with pytest.raises(cct_jax.InputError, match=r"train\.stepz; did you mean train\.steps"):
        cct_jax.train(config, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_study_returns_its_scores_and_effects(tmp_path):
    config = cct_jax.get_config("study_smoke")
    config.study = {"axes": {"scheme": ("df", "full")}}
    config.eval.metrics = ("psnr",)
    tables = cct_jax.run_study(config, tmp_path).tables
    df, full = (
        cct_jax.evaluate(cct_jax.get_config(run), run)["psnr"]["value"]
        for run in sorted(tmp_path.glob("runs/*"))
    )
    assert [row["PSNR ↑"] for row in tables["table_1"][:2]] == pytest.approx([df, full])
    assert tables["effects"][0]["PSNR ↑"] == pytest.approx(full - df, abs=1e-5)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_and_asking_for_help_load_no_library():
    code = "import sys, cct_jax.main; dir(cct_jax), cct_jax.__version__; print(*sys.modules)"
    assert not {"jax", "numpy", "matplotlib"} & {*python(code).stdout.split()}


LEAVES_THE_PROCESS_ALONE = """
import logging, os, sys
import jax

def state():
    return dict(jax.config.values), dict(os.environ), logging.root.handlers[:], logging.root.level

before = state()
import cct_jax
from cct_jax.data.datasets import open_dataset
from cct_jax.data.windows import train_batches

[getattr(cct_jax, name) for name in dir(cct_jax)]
cct_jax.load(sys.argv[1])
config = cct_jax.get_config("smoke")
config.train.update(steps=1, held_out_every=0)
data = cct_jax.train(config, sys.argv[2]).config.data
after = state()
for old, new in zip(before[:2], after):
    # A library may define options of its own as it is imported.
    assert {key: new[key] for key in old} == old, old.items() - new.items()
assert after[1:] == before[1:], (after[1].items() - before[1].items(), after[2:])

cct_jax.kept = train_batches(open_dataset(data), data, seed=0, batch_size=2)
batches = train_batches(open_dataset(data), data, seed=0, batch_size=2)
next(batches), next(cct_jax.kept)
"""


@pytest.mark.slow
def test_the_library_changes_no_global_setting_and_exits_quietly(tmp_path):
    done = python(LEAVES_THE_PROCESS_ALONE, STORED / "v1/runs/dit", tmp_path)
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
