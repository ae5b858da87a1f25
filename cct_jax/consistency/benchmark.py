"""Generates and scores the synthetic scenes, then writes their numbers and their report."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm import tqdm

from cct_jax._support import files, settings
from cct_jax.consistency.config import ConsistencyConfig
from cct_jax.consistency.published import Scenario
from cct_jax.consistency.results import SWEEPS, Summaries, Summary, scenario
from cct_jax.consistency.scenes import MOTIONS, make_scene
from cct_jax.consistency.strategies import CONTROLS, STRATEGIES, Stepping, Strategy, generate
from cct_jax.metrics import temporal
from cct_jax.workdir import Workdir
from cct_jax.workdir.formats import write_record
from cct_jax.workdir.ownership import require_free_for

SCENES_PER_CALL = 100  # one compiled shape whatever the count, and small enough for a CPU's cache


def run_benchmark(config: ConsistencyConfig, workdir: Path) -> Path:
    """Returns the report's path. Each config's numbers are kept in a file of their own."""
    from cct_jax.consistency.report import write_report

    require_free_for("consistency", workdir)
    folder, values = Workdir(workdir), {"consistency": settings.as_dict(config)}
    with folder.lock():
        require_free_for("consistency", workdir)  # another process may have come and gone since
        write_record(folder.config_file, values)
        progress = tqdm(plan(config).items(), desc="consistency", unit="scenario", disable=None)
        results = {what: summarise(measure(config, what, scenes)) for what, scenes in progress}
        for path in (workdir / "results" / f"{files.digest(values)}.json", folder.metrics_file):
            write_record(path, values | {"results": _records(results)})
        return write_report(config, results, workdir)


def plan(config: ConsistencyConfig) -> dict[Scenario, int]:
    """Every scenario that the report shows, with its number of scenes."""
    changes = [{axis: v} for axis, name in SWEEPS.items() for v in getattr(config, name)]
    changes.append({"frames": config.profile_frames})
    sweeps = [scenario(config, name, **change) for change in changes for name in STRATEGIES]
    controls = [scenario(config, name) for name in CONTROLS]
    table = [scenario(config, name, motion=motion) for motion in MOTIONS for name in STRATEGIES]
    return dict.fromkeys(sweeps + controls, config.sweep_scenes) | dict.fromkeys(
        table, config.scenes
    )


def measure(config: ConsistencyConfig, what: Scenario, scenes: int) -> dict[str, np.ndarray]:
    """Each scene's metrics. Strategies share their scenes and their noise; motions do not."""
    motion = MOTIONS.index(what.motion)
    strategy = (STRATEGIES | CONTROLS)[what.strategy]
    stepping = Stepping.of(config, what.steps)
    key = jax.random.key(config.seed)
    batches = [
        _measure_batch(key, batch, motion, strategy, stepping, what.frames, what.dim)
        for batch in range(math.ceil(scenes / SCENES_PER_CALL))
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float)[:scenes], *batches)


def summarise(scores: dict[str, np.ndarray]) -> dict[str, Summary]:
    return {
        name: Summary(values.mean(0).tolist(), values.std(0, ddof=1).tolist(), len(values))
        for name, values in scores.items()
    }


@functools.partial(jax.jit, static_argnames=("frames", "dim"))
def _measure_batch(
    key: PRNGKeyArray,
    batch: int,
    motion: int,
    strategy: Strategy,
    stepping: Stepping,
    frames: int,
    dim: int,
) -> dict[str, Array]:
    def one_scene(scene_key: PRNGKeyArray, noise_key: PRNGKeyArray) -> dict[str, Array]:
        scene = make_scene(scene_key, motion, frames, dim)
        video = generate(noise_key, scene, strategy, stepping)
        profile = temporal.identity_profile(video, scene.reference)
        return temporal.all_metrics(video, *scene) | {"identity_profile": profile}

    key = jax.random.fold_in(key, batch * len(MOTIONS) + motion)
    return jax.vmap(one_scene)(*jax.random.split(key, (2, SCENES_PER_CALL)))


def _records(results: Summaries) -> list[dict[str, Any]]:
    return [
        what._asdict() | {name: summary._asdict() for name, summary in summaries.items()}
        for what, summaries in results.items()
    ]
