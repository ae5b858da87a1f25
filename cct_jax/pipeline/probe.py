"""`--mode=probe`: the leak probe, and on a trained model the test of its use of context."""

from pathlib import Path
from typing import Any

import numpy as np
from jax.tree_util import Partial
from tqdm import trange

from cct_jax import runtime
from cct_jax._support import files, settings
from cct_jax.assembly import build_model
from cct_jax.config import RunConfig, as_flat
from cct_jax.core.model import Model
from cct_jax.data import windows
from cct_jax.data.datasets import Dataset
from cct_jax.diffusion.config import MAX_SEED
from cct_jax.inference.run import Run
from cct_jax.metrics.recordings import Recordings
from cct_jax.probes import context
from cct_jax.probes.influence import influence_matrix, level_influence_matrix
from cct_jax.probes.layers import leaking_layers
from cct_jax.probes.verdicts import over_draws
from cct_jax.specs import Params
from cct_jax.workdir import NETWORK_KEYS, Workdir, keys, records
from cct_jax.workdir.lineage import NO_DATASET, Unseen

RECORD = "probe.json"
DRAWS = 4  # of an input and its directions, for the directional probe's intervals
DEPENDS_ON = (
    *(*NETWORK_KEYS, "probe.", "seed", "rollout.num_clips", "rollout.recency_bias"),
    *("data.name", "data.resolution", "data.channels", "data.frame_skip", "data.window"),
)


def write_probe(
    config: RunConfig, workdir: Workdir, run: Run | None, unseen: Unseen | None
) -> Path:
    """Without a `run`, probes the architecture on random weights. Returns the record's file."""
    weights = {
        "step": run.step if run else None,
        "weights": run.weights if run else "random",
        "checksum": run.checksum if run else None,
    }
    key = keys.settings_in(config, *DEPENDS_ON, but=("model.kernels",)) | weights
    key |= {"draws": _draws(config)}
    key |= unseen.contents | _context_clips(config, unseen.dataset).key if unseen else {}
    name = f"{f'step{run.step}' if run else 'random'}-{files.digest(key)}"
    found = keys.find(key, workdir.probes.glob(f"*/{RECORD}"), "probe")
    path = next(iter(found), workdir.probes / name / RECORD)
    if not records.damaged_files(path, "probe"):
        return path

    record: dict[str, Any] = weights | {
        "seed": config.seed,
        "model": settings.as_dict(config.model),
        "data": settings.as_dict(config.data),
        **(unseen.facts if unseen else NO_DATASET | {"source": None}),
        "num_clips": config.rollout.num_clips,
        "recency_bias": config.rollout.recency_bias,
        "settings": settings.as_dict(config.probe),
        "config": as_flat(config),
        "key": key,
    }
    from cct_jax.report.draw import figures  # Matplotlib is slow to import

    model = build_model(config)
    params = run.params if run else model.random_params(config.seed)
    with runtime.out_of_memory_advice("lower probe.chunk or rollout.batch_size"):
        record |= {"name": path.parent.name, **measure_leak(model, params, config)}
        test = _context_test(model, params, config, unseen.dataset) if unseen else None
        record["context_test"] = test
    matrices = {
        f"through the {key}": np.array(record[key]["matrix"]) for key in ("frames", "levels")
    }
    drawn = figures.save(figures.influence_figure(matrices), path.with_name("influence"))
    records.write(path, record, drawn)
    return path


def measure_leak(model: Model, params: Params, config: RunConfig) -> dict[str, Any]:
    """Probes windows of standard normal frames at uniformly random levels."""
    top, rng = model.process.levels, np.random.default_rng(config.seed)
    shape, denoise = (
        model.window_shapes(1, config.data.window)[0].shape,
        Partial(model.denoise, params),
    )
    matrices: dict[str, list[np.ndarray]] = {"frames": [], "levels": []}
    for draw in range(_draws(config)):
        x, seed = rng.standard_normal(shape, np.float32), (config.seed + draw) % MAX_SEED
        inputs: tuple[Any, Any, Any] = (
            denoise,
            x,
            rng.integers(top, size=shape[:2], dtype=np.int32),
        )
        method, chunk = config.probe.method, config.probe.chunk
        matrices["frames"].append(influence_matrix(*inputs, method, seed, chunk))
        matrices["levels"].append(level_influence_matrix(*inputs, top))
    found = {key: over_draws(drawn) for key, drawn in matrices.items()}
    leaks = found["frames"]["verdict"] == "leaks"
    return found | {"leaking_layers": leaking_layers(*inputs, config.seed) if leaks else {}}


def _draws(config: RunConfig) -> int:
    return DRAWS if config.probe.method == "directional" else 1


def summary(record: dict[str, Any]) -> str:
    lines = [f"Leak probe, on {record['weights']} weights:"]
    for key in ("frames", "levels"):
        found = record[key]
        ratio = f" ({found['ratio']:.2%} of causal)" if found["ratio"] else ""
        acausal, causal = (_mass(found, name) for name in ("acausal_mass", "causal_mass"))
        lines.append(
            f"  through the {key}: {found['verdict']}; acausal mass {acausal}{ratio}, causal mass "
            f"{causal}"
        )
    for kind in sorted(set(record["leaking_layers"].values())):
        paths = [path for path, name in record["leaking_layers"].items() if name == kind]
        lines.append(f"  {len(paths)} {kind} layers leak: {', '.join(paths)}")
    if test := record["context_test"]:
        frames, loss = test["context_frames"][-1], test["loss"]["true"][-1]["value"]
        lines.append(f"Loss on one frame after {frames} true context frames: {loss:.4f}")
        for name, gaps in test["gap_to_true"].items():
            low, high = gaps[-1]["interval"]
            lines.append(f"  {name} context: {gaps[-1]['value']:+.4f} [{low:+.4f}, {high:+.4f}]")
    return "\n".join(lines)


def _mass(found: dict[str, Any], name: str) -> str:
    low, high = found.get("intervals", {}).get(name, (0, 0))
    return f"{found[name]:.3g}" + (f" [{low:.3g}, {high:.3g}]" if high else "")


def _context_clips(config: RunConfig, dataset: Dataset) -> Recordings:
    data = config.data
    count = min(config.rollout.num_clips, windows.count_held_out(dataset, data, data.window))
    return Recordings.named(windows.recordings_of(dataset, data, count, data.window))


def _context_test(
    model: Model, params: Params, config: RunConfig, dataset: Dataset
) -> dict[str, Any] | None:
    data, origin = config.data, _context_clips(config, dataset)
    count = len(origin.numbers)
    if count < 2 or data.window < 2:
        return None
    level = round(config.probe.target_level * (model.process.levels - 1))
    size, losses = min(config.rollout.batch_size, count), []
    for first in trange(0, count, size, desc="context test", delay=5, mininterval=1):
        own = (first + np.arange(size)) % count
        clips, others = (
            windows.held_out_clips(dataset, data, rows.tolist(), data.window, among=count)
            for rows in (own, (own + count // 2) % count)
        )
        losses.append(
            context.context_losses(
                model, params, level, clips.video, others.video, clips.actions, own
            )
        )
    each_once = np.concatenate(losses, axis=-1)[..., :count]
    return context.summarise(each_once, data.window, level, origin)
