"""The package as others get it: from a wheel or a git URL, with the checkout out of reach."""

import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY

pytestmark = pytest.mark.slow


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_quickstart_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    call("git", "clone", REPOSITORY, "source", cwd=tmp_path)
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, cct = tmp_path / "env/bin/pip", tmp_path / "env/bin/cct"
    call(pip, "wheel", "--no-deps", "./source", cwd=tmp_path)
    sources = {
        "wheel": next(tmp_path.glob("*.whl")),
        "git": f"git+{(tmp_path / 'source').as_uri()}",
    }
    for name, source in sources.items():
        call(pip, "install", "--no-compile", source, cwd=tmp_path)
        call(
            cct, "--config=quickstart", "--config.train.steps=10", f"--workdir={name}", cwd=tmp_path
        )
        assert "PSNR" in (tmp_path / name / "report.html").read_text().upper()
        for program in ("cct-score", "cct-import", "cct-play"):
            assert program in call(cct.with_name(program), "--help", cwd=tmp_path)
        assert any(tmp_path.glob("env/lib/*/site-packages/cct_jax/play/page.js"))
        call(pip, "uninstall", "--yes", "cct_jax", cwd=tmp_path)
