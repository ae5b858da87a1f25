import asyncio
import errno
import shutil
import threading

import absl.logging
import chex
import numpy as np
import pytest

from cct_jax import CctError
from cct_jax.workdir import Workdir, checkpoints, orbax_trees, records
from cct_jax.workdir.checkpoint_writer import CheckpointWriter
from tests.helpers import STORED, snapshot

ITEMS = {"params": {"w": np.arange(3.0)}}


def names(workdir):
    return sorted(path.name for path in workdir.checkpoints.iterdir())


def test_saving_waits_for_no_disk_and_numbers_only_whole_folders(tmp_path, monkeypatch):
    workdir, reached, go_on = Workdir(tmp_path), threading.Event(), threading.Event()

    def slow_write(*arguments, write=records.write):
        reached.set()
        assert go_on.wait(60)
        write(*arguments)

    with CheckpointWriter(workdir, {}) as writer:
        writer.save(1, ITEMS)
    monkeypatch.setattr(records, "write", slow_write)
    with CheckpointWriter(workdir, {}) as writer:
        writer.save(2, ITEMS)
        assert reached.wait(60)
        writer.raise_if_failed()
        assert checkpoints.restore_newest(workdir).step == 1
        go_on.set()
    assert names(workdir) == ["2"]
    chex.assert_trees_all_equal(checkpoints.restore(workdir, 2).items, ITEMS)
    stored = snapshot(tmp_path)
    assert not any(tmp_path.name.encode() in content for content in stored.values())
    arrays = {path for path in stored if "d" in path.parts}
    assert arrays and arrays <= records.whole_files(workdir.checkpoint_file(2), "checkpoint")


@pytest.mark.parametrize("fault", ["not finite", "No space left"])
def test_a_save_that_fails_deletes_nothing_and_logs_nothing(tmp_path, monkeypatch, caplog, fault):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    workdir = Workdir(tmp_path)
    with CheckpointWriter(workdir, {}) as writer:
        writer.save(1, ITEMS)
    monkeypatch.setattr(records, "write", full)
    with pytest.raises(CctError, match=fault), CheckpointWriter(workdir, {}) as writer:
        writer.save(2, {"params": {"w": np.array([np.inf])}} if fault == "not finite" else ITEMS)
        while True:
            writer.raise_if_failed()
    assert names(workdir) == ["1"] and not caplog.records


def test_checkpoints_are_saved_and_read_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        with CheckpointWriter(Workdir(tmp_path), {}) as writer:
            writer.save(1, ITEMS)
        return checkpoints.restore(Workdir(tmp_path), 1).items

    chex.assert_trees_all_equal(asyncio.run(cell()), ITEMS)


def test_rotation_takes_in_old_formats_and_spares_what_is_marked_or_not_ours(tmp_path):
    workdir = Workdir(tmp_path)
    for name in ("1", "2", "3.damaged-abc", "seen", ".partial-abc", "9.orbax-checkpoint-tmp"):
        shutil.copytree(STORED / "v1/runs/dit/checkpoints/10", workdir.checkpoints / name)
    workdir.keep_mark(1).touch()
    workdir.keep_mark(2).unlink(missing_ok=True)
    with CheckpointWriter(workdir, {}, keep_newest=2) as writer:
        for step in (3, 4, 5, 6):
            writer.save(step, ITEMS, keep=step == 3)
    assert names(workdir) == ["1", "3", "3.damaged-abc", "5", "6", "seen"]


def test_orbax_stays_quiet_after_a_failure_and_others_are_heard(caplog):
    say = compile("logging.error(text)", "<a library>", "exec")
    with pytest.raises(OSError), orbax_trees.silenced():
        raise OSError
    for name in ("orbax.checkpoint", "my_lab"):
        exec(say, {"__name__": name, "logging": absl.logging, "text": name})
    assert caplog.messages == ["my_lab"]
