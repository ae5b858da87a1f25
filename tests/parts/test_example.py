"""examples/my_lab, installed apart from cct_jax, under the commands of docs/extending.md."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cct_jax._support import files
from tests.helpers import REPOSITORY, read_log

pytestmark = pytest.mark.slow

EXAMPLE = REPOSITORY / "examples/my_lab"
PAGE = (REPOSITORY / "docs/extending.md").read_text()


def test_the_page_shows_the_examples_own_code_and_it_passes_the_checks(monkeypatch):
    *classes, checks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    source = "".join(path.read_text() for path in EXAMPLE.glob("my_lab/*.py"))
    assert len(classes) == 4 and all(code in source for code in classes)
    monkeypatch.syspath_prepend(EXAMPLE)
    exec(checks, {})


def test_the_worked_example(tmp_path):
    site, study = tmp_path / "site", tmp_path / "runs/levels"
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{REPOSITORY}:{site}",
        "XLA_FLAGS": "",
    }

    def shell(code, succeeds=True):
        done = subprocess.run(
            ["bash", "-ec", code], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    def edit(module, old, new):
        path = site / "my_lab" / f"{module}.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def losses(run):
        return [record["loss"] for record in read_log(run)]

    first, alone = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)[:2]
    shell(first.replace("pip install", "pip install --target site"))
    shutil.rmtree(tmp_path / "examples/my_lab/my_lab")  # Only the installed copy is left.
    shell(alone)
    (ours,), (stock,) = (study.glob(f"runs/*-{name}-seed0-*") for name in ("LogitNormal", "df"))
    assert losses(ours) == losses(tmp_path / "runs/alone") != losses(stock)
    effects = (study / "report/effects.csv").read_text()
    assert "LogitNormal minus DF,2," in effects and "EdgeError ↓ low" in effects

    edit("levels", "self.mean + self.std", "self.mean + 2 * self.std")
    before = set(study.glob("runs/*"))
    assert "3 of 5 tasks are already done" in shell("cct --workdir=runs/levels")
    added = set(study.glob("runs/*")) - before
    assert len(added) == 2 and all("LogitNormal" in run.name for run in added)
    assert losses(min(added)) != losses(ours)
    refusal = shell("cct --workdir=runs/alone --config.train.steps=30", succeeds=False)
    assert "LogitNormal has been edited" in refusal and "train.init_from" in refusal

    # A run needs its objective no more, and an edited metric scores the same frames again.
    (site / "my_lab/levels.py").unlink()
    edit("metrics", "return sum(", "return 2 * sum(")
    scores = [files.read_json(tmp_path / "runs/alone/metrics.json")]
    shell("cct --workdir=runs/alone --mode=evaluate")
    scores.append(files.read_json(tmp_path / "runs/alone/metrics.json"))
    once, twice = (found["my_lab.metrics:EdgeError"]["value"] for found in scores)
    assert twice == pytest.approx(2 * once) and scores[0]["rollout"] == scores[1]["rollout"]

    edit("backbone", "nn.silu", "nn.relu")
    assert "CausalConv has been edited" in shell("cct --workdir=runs/alone --mode=rollout", False)
