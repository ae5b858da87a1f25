"""Real processes that really fail."""

import fcntl
import os
import pickle
import subprocess
import sys
import time
from functools import partial

import pytest

from cct_jax._support.isolation import Failure, side_by_side, take_turn
from tests import isolation_jobs as jobs
from tests.helpers import REPOSITORY

LONG, SHORT = 120, 5


def wait_until(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_free(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def start_script(tmp_path, text):
    script = tmp_path / "script.py"
    script.write_text(
        "from functools import partial\nfrom pathlib import Path\n"
        "from cct_jax._support.isolation import side_by_side\n"
        "from tests import isolation_jobs as jobs\n" + text
    )
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    return subprocess.Popen([sys.executable, script], cwd=tmp_path, env=environment)


def test_jobs_prepare_together_and_take_turns_in_order(tmp_path):
    log = tmp_path / "log"
    waits = {"a": "c", "b": "a", "c": None, "d": "e", "e": None}  # one at a time, these never end
    work = [partial(jobs.logged, log, name, other) for name, other in waits.items()]
    assert list(side_by_side(work, 3, LONG, LONG)) == list("abcde")
    lines = log.read_text().splitlines()
    for names, batch in (("abc", lines[:12]), ("de", lines[12:])):
        half = len(batch) // 2
        assert set(batch[:half]) == {f"{w} {n}" for n in names for w in ("prepare", "prepared")}
        assert batch[half:] == [f"{word} {name}" for name in names for word in ("start", "end")]


@pytest.mark.parametrize("phase", [partial, partial(partial, jobs.in_turn)], ids=["before", "in"])
def test_a_failure_before_or_in_a_turn_costs_only_its_own_result(phase):
    work = [jobs.fail, jobs.crash, partial(sys.exit, 3), jobs.unpicklable, partial(abs, -7)]
    raised, crashed, left, unsent, fine = side_by_side([*map(phase, work)], 5, LONG, LONG)
    assert raised == Failure("raised", "KeyError: 'lost'")
    assert crashed == Failure("crashed", "exit code -9 last words")
    assert left == Failure("crashed", "exit code 3")
    assert unsent.kind == "raised"
    assert fine == 7


def test_a_hang_in_a_turn_costs_only_its_own_result():
    work = [partial(jobs.in_turn, job) for job in (jobs.hang, partial(abs, -7))]
    assert list(side_by_side(work, 2, LONG, 2)) == [Failure("hung", "no answer in 2 s"), 7]


@pytest.mark.slow
def test_a_hang_before_a_turn_ends_with_the_programs_that_it_started(tmp_path):
    lock = tmp_path / "lock"
    work = [partial(jobs.hang_with_a_program, lock), partial(jobs.in_turn, partial(abs, -7))]
    assert list(side_by_side(work, 2, SHORT, LONG)) == [Failure("hung", "no answer in 5 s"), 7]
    assert lock.read_text() == "locked\n"
    wait_until(lambda: is_free(lock))


def test_jobs_that_wait_end_when_their_results_are_no_longer_wanted():
    before = subprocess.Popen  # noted, to see what is started
    started = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            subprocess, "Popen", lambda *a, **k: started.append(before(*a, **k)) or started[-1]
        )
        results = side_by_side([partial(jobs.in_turn, int)] * 3, 3, LONG, LONG)
        assert next(results) == 0
        results.close()
    assert len(started) >= 3
    assert all(process.returncode is not None for process in started)


def test_a_hung_job_ends_with_a_killed_parent(tmp_path):
    lock = tmp_path / "lock"
    job = "partial(jobs.hang_with_a_program, Path('lock'))"
    with start_script(tmp_path, f"list(side_by_side([{job}], 1, 600, 600))") as parent:
        try:
            wait_until(lambda: lock.exists() and lock.read_text())
            assert not is_free(lock)
        finally:
            parent.kill()
    wait_until(lambda: is_free(lock))


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    text = (
        "jobs.note(Path('log'), 'script')\n"
        "list(side_by_side([partial(jobs.note, Path('log'), 'job')], 1, 600, 600))"
    )
    assert start_script(tmp_path, text).wait() == 0
    assert (tmp_path / "log").read_text().split() == ["script", "job"]


def test_a_job_has_the_environment_given_and_no_module_of_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "socket.py").write_text("raise SystemExit(9)")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)
    work = [partial(os.getenv, "COLOUR")]
    assert list(side_by_side(work, 1, LONG, LONG, {"COLOUR": "red"})) == ["red"]


def test_a_job_that_cannot_be_sent_is_the_callers_error():
    with pytest.raises((pickle.PicklingError, AttributeError)):
        list(side_by_side([lambda: None], 1, LONG, LONG))


def test_outside_a_job_it_is_always_ones_turn():
    take_turn()
