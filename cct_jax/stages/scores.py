"""`--mode=evaluate`: a rollout's scores, kept beside it under a name for the `eval` settings."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cct_jax import files, settings
from cct_jax.config import RunConfig
from cct_jax.data import windows
from cct_jax.data.datasets import Dataset
from cct_jax.metrics import protocol
from cct_jax.stages.rollouts import RECORD, held_out_clips


class _FloorClips:
    """As many held-out clips again as were rolled out, and none of the same, read on demand."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        self._config, self._dataset = config, dataset

    def __len__(self) -> int:
        return self._config.rollout.num_clips

    def __getitem__(self, index: int) -> np.ndarray:
        clip = len(self) + range(len(self))[index]
        return held_out_clips(self._config, self._dataset, range(clip, clip + 1)).video[0]


def write_scores(config: RunConfig, rollout: Path, dataset: Dataset) -> Path:
    """Returns the scores' file. The per-clip features lie beside it, as `.npz`."""
    chosen = settings.as_dict(config.eval)
    del chosen["batch_frames"]  # it changes no score
    path = rollout / "scores" / f"{files.digest(chosen)}.json"
    if path.exists() and not _could_score_more(files.read_json(path), config):
        return path

    frames = config.data.context + config.rollout.horizon
    spare = windows.count_held_out(dataset, config.data, frames) >= 2 * config.rollout.num_clips
    scores = protocol.score(
        rollout / "generated",
        rollout / "real",
        context=config.data.context,
        config=config.eval,
        reference=_FloorClips(config, dataset) if spare else None,
        features_path=path.with_suffix(".npz"),
    )
    files.write_json(path, scores | {"rollout": files.read_json(rollout / RECORD)})
    return path


def _could_score_more(saved: dict, config: RunConfig) -> bool:
    """Whether a metric failed, or lacked weights that have arrived since."""
    lacking = tuple(name for name in config.eval.metrics if saved[name].get("needs_weights"))
    still_lacking = protocol.missing_weights(replace(config.eval, metrics=lacking))
    failed = any(saved[name].get("failed") for name in config.eval.metrics)
    return failed or len(still_lacking) < len(lacking)
