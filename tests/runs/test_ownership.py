"""No command writes over a file that is not its own, and a refusal leaves the folder as it was."""

import json

import pytest

from cct_jax import main
from cct_jax.cli import import_checkpoint as importer
from cct_jax.workdir import ownership
from tests.helpers import REFERENCE_WEIGHTS, snapshot

COMMANDS = {
    "run": lambda workdir: main.main(["--config=smoke", workdir]),
    "study": lambda workdir: main.main(["--config=study_smoke", workdir]),
    "consistency": lambda workdir: main.main(["--config=consistency_benchmark", workdir]),
    "import": lambda workdir: importer.main([str(REFERENCE_WEIGHTS), workdir]),
}
OURS = {
    "run": {"format_version": 1, "seed": 3},
    "study": {"format_version": 2, "seed": 3, "study": {}},
    "consistency": {"format_version": 3, "consistency": {}},
}
FOREIGN = [
    {"config.json": json.dumps({"model_type": "unet"})},
    {"config.json": json.dumps({"format_version": 1, "seed": 0, "layers": 2, "heads": 4})},
    {"config.json": "[1, 2]"},
    {"config.json": "// not JSON"},
    {"report.html": "mine"},
    {".lock": "mine"},
    {"report/figure.pdf": "mine"},
]


def assert_refused_untouched(command, folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    before = snapshot(folder)
    with pytest.raises(SystemExit, match="a --workdir of its own"):
        COMMANDS[command](f"--workdir={folder}")
    assert snapshot(folder) == before


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("contents", FOREIGN, ids=str)
def test_another_programs_files(tmp_path, command, contents):
    assert_refused_untouched(command, tmp_path, contents)


@pytest.mark.parametrize(
    ("command", "kind"),
    [(c, kind) for c in COMMANDS for kind in OURS if kind != c.replace("import", "run")],
)
def test_a_workdir_of_another_kind(tmp_path, command, kind):
    assert_refused_untouched(command, tmp_path, {"config.json": json.dumps(OURS[kind])})


@pytest.mark.parametrize("kind", OURS)
def test_other_names_and_empty_folders_are_no_obstacle(tmp_path, kind):
    (tmp_path / "notes.txt").write_text("mine")
    folder = tmp_path / ownership.WRITES[kind][0]
    folder.mkdir()
    ownership.require_free_for(kind, tmp_path)
    (folder / "mine").touch()
    with pytest.raises(ValueError, match=f"has {folder.name} but no config"):
        ownership.require_free_for(kind, tmp_path)


def test_every_name_that_a_run_writes_is_guarded(finished):
    written = {path.name for path in finished.iterdir()} - {"config.json", ".lock"}
    assert written <= set(ownership.WRITES["run"])
