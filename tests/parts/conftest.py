import importlib
import sys
import textwrap

import pytest

from cct_jax._support import parts, source_code


class Lab:
    """A package `lab` in a folder of its own, which nothing has imported."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, **modules):
        (self.folder / "lab").mkdir(exist_ok=True, parents=True)
        for name, text in {"__init__": "", **modules}.items():
            path = self.folder / "lab" / f"{name}.py"
            if text or not path.exists():
                path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def edit(self, module, old, new):
        path = self.folder / "lab" / f"{module}.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def restart(self):
        """As a new process would find things."""
        for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
            del sys.modules[name]
        parts._pinned.clear()
        source_code._imports.clear()
        importlib.invalidate_caches()


@pytest.fixture
def lab(tmp_path, monkeypatch):
    found = Lab(tmp_path / "project")
    found.write()
    monkeypatch.chdir(found.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Python tells a cached module from its file by whole seconds, and these edits are faster.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield found
    found.restart()
