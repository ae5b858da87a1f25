"""The stages of a run, and a study. Each skips what the workdir already holds."""

import os
from pathlib import Path
from typing import Any

from cct_jax import pipeline
from cct_jax._support import files, patches
from cct_jax.api.configs import Config, run_settings, study_settings
from cct_jax.inference.run import Run, restore_run
from cct_jax.pipeline.actions import with_trained_space
from cct_jax.report.draw.written import Report
from cct_jax.study import runner
from cct_jax.workdir import Workdir, pins, records
from cct_jax.workdir.ownership import kind_of


def train(config: Config, workdir: str | os.PathLike) -> Run:
    """Trains to `config.train.steps`, from the newest checkpoint if there is one.

    Args:
        config: a run's config, as from `get_config`.
        workdir: the folder for the run's checkpoints and results.

    Returns:
        The trained model.

    Raises:
        KeyboardInterrupt: on an interrupt, once a checkpoint is saved. The same call resumes.
    """
    chosen, folder = run_settings(config), _folder(workdir)
    pipeline.run(chosen, folder.root, ["train"])
    trained = with_trained_space(pins.for_stages(chosen, folder, {"rollout"}), folder)
    return restore_run(trained, folder)


def evaluate(config: Config, workdir: str | os.PathLike) -> dict[str, Any]:
    """Rolls a trained run out on held-out clips, and scores the frames.

    Args:
        config: the run's config. Its `rollout` and `eval` sections are free to change.
        workdir: the folder that it was trained in.

    Returns:
        The scores as in metrics.json: `scores["psnr"]["value"]`, with its `"interval"`.
    """
    folder = _folder(workdir)
    pipeline.run(run_settings(config), folder.root, ["evaluate"])
    return records.without_bookkeeping(files.read_json(folder.metrics_file))


def probe(config: Config, workdir: str | os.PathLike) -> dict[str, Any]:
    """Measures the leak from later frames, and a trained model's use of its context.

    Args:
        config: the run's config. Its `probe` section is free to change.
        workdir: the run's folder. Without a checkpoint, random weights are probed.

    Returns:
        The findings as in probe.json, such as `found["frames"]["verdict"]`.
    """
    folder = _folder(workdir)
    outputs = pipeline.run(run_settings(config), folder.root, ["probe"])
    return records.without_bookkeeping(files.read_json(outputs.probe or folder.probe_file))


def write_report(workdir: str | os.PathLike) -> Report | None:
    """Writes report.html from whatever a run or a study has finished.

    Args:
        workdir: the run's or the study's folder.

    Returns:
        The report's path, figures and tables. Of several processes, only the first gets them.
    """
    folder = _folder(workdir)
    values = folder.saved_values()
    if kind_of(values) == "study":
        return runner.write_study_report(*study_settings(values), folder.root)
    return pipeline.run(run_settings(values), folder.root, ["report"]).report


def run_study(
    config: Config, workdir: str | os.PathLike, *, dry_run: bool = False
) -> Report | None:
    """Trains and scores every cell of a grid, in other processes, and compares them.

    Args:
        config: a config with a `study` section, such as `get_config("study_smoke")`.
        workdir: the folder for the study's runs and its report.
        dry_run: only print the cells, with the disk and the time that they need.

    Returns:
        The report, or None for a dry run. `report.tables["table_1"]` holds the scores, and
        `report.tables["effects"]` the paired differences between schemes.
    """
    base, study = study_settings(config)
    patches.require_none("this program")
    return runner.run_study(base, study, _folder(workdir).root, dry_run)


def _folder(workdir: str | os.PathLike) -> Workdir:
    return Workdir(Path(workdir).expanduser())
