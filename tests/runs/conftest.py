import shutil

import pytest

from cct_jax import pipeline
from tests.runs.helpers import CONFIG


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run through every stage. Tests that change it use `copied`."""
    workdir = tmp_path_factory.mktemp("finished")
    pipeline.run(CONFIG, workdir)
    return workdir


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")
