import os
import re
from pathlib import Path

import chex
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["CCT_OFFLINE"] = "1"
chex.set_n_cpu_devices(2)

REPOSITORY = Path(__file__).parent.parent


def pytest_addoption(parser):
    parser.addoption(
        "--expect-skips", metavar="REGEX", help="fail any test that skips for another reason"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_unexpected((yield), collector.config)


def fail_if_unexpected(report, config):
    expected = config.getoption("--expect-skips")
    if expected and report.skipped and not re.search(expected, reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"This was not expected. {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    from cct_jax import runtime

    os.environ["CCT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    runtime.use_compilation_cache()  # so that tests share their compiled programs


@pytest.fixture(scope="session")
def samples():
    """Other people's footage, which the repository does not hold."""
    given = os.environ.get("CCT_SAMPLES")
    folder = Path(given or REPOSITORY.parent / "shared" / "samples").expanduser().resolve()
    if not given and not folder.is_dir():
        pytest.skip("the sample footage is absent; set CCT_SAMPLES to its folder")
    assert folder.is_dir(), f"CCT_SAMPLES={given} is not a folder"
    return folder
