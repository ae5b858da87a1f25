import os
from pathlib import Path

import chex
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["CCT_OFFLINE"] = "1"
chex.set_n_cpu_devices(2)

REPOSITORY = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    os.environ["CCT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def samples():
    """Other people's footage, which the repository does not hold."""
    folder = REPOSITORY.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the sample footage is absent")
    return folder
