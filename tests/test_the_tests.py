"""The suite's own guards: the check of array annotations, and the account of skips."""

from pathlib import Path

import numpy as np
import pytest
from jaxtyping import TypeCheckError

from cct_jax.metrics import temporal

CONFTEST = Path(__file__).with_name("conftest.py").read_text()


def test_axis_names_are_checked_while_the_tests_run():
    with pytest.raises(TypeCheckError):
        temporal.identity(np.ones((2, 4, 3)), np.ones((5, 3)))


@pytest.fixture
def outcomes(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.delenv("CCT_SAMPLES", raising=False)
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile("def test_footage(samples): assert (samples / 'clip').exists()")
    return lambda *flags: pytester.runpytest_subprocess(*flags).parseoutcomes()


def test_only_expected_skips_pass(outcomes):
    assert outcomes("--expect-skips=sample footage") == {"skipped": 1}
    assert outcomes("--expect-skips=no torch") == {"errors": 1}


def test_the_sample_folder_is_a_setting(outcomes, monkeypatch, tmp_path):
    (tmp_path / "clip").touch()
    monkeypatch.setenv("CCT_SAMPLES", str(tmp_path))
    assert outcomes() == {"passed": 1}
