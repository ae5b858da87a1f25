"""`--mode=evaluate`: a rollout's scores, kept beside it under a name for what they depend on."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from cct_jax._support import files, settings
from cct_jax._support.errors import CctError
from cct_jax.assembly import build_codec
from cct_jax.config import RunConfig
from cct_jax.data import windows
from cct_jax.data.datasets import Dataset
from cct_jax.metrics import scoring, weights
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.extractors import extractor_for
from cct_jax.metrics.recordings import Recordings
from cct_jax.pipeline.rollout import RECORD, has_floor, held_out_clips, recordings_of
from cct_jax.specs import FrameSpec
from cct_jax.workdir import keys, records
from cct_jax.workdir.formats import Record

_ESTIMATES = ("value", "interval", "horizons", "segments", "drift")


class _FloorClips:
    """As many held-out clips again as were rolled out, and none of the same, read on demand."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        self._config, self._dataset = config, dataset

    def __len__(self) -> int:
        return self._config.rollout.num_clips

    def __getitem__(self, index: int) -> np.ndarray:
        clip = len(self) + range(len(self))[index]
        video = held_out_clips(self._config, self._dataset, range(clip, clip + 1)).video
        return np.asarray(build_codec(self._config).show(video)[0])


def obstacle(config: RunConfig) -> str | None:
    """Why the rollouts of `config` cannot be scored."""
    if config.rollout.video or config.rollout.num_clips == 1:
        return "scores need at least 2 clips, and rollout.video or rollout.num_clips=1 gives one"
    if config.model.codec == "latents":
        return "scores need pixels, and model.codec=latents has no decoder"
    return None


def write_scores(config: RunConfig, rollout: Path, dataset: Dataset) -> Path:
    """Returns the scores' file. The per-clip features lie beside it, as `.npz`."""
    made = records.read(rollout / RECORD, "rollout")
    clips = {name: checksum for name, checksum in made["files"].items() if name.endswith(".npy")}
    origin = recordings_of(config, dataset)
    key = keys.settings_in(config, "eval.") | {"clips": files.digest(clips)} | origin.key
    # Weights that are out of reach today are no reason to lose a score, so they are not in `key`.
    available = metric_weights(config.eval, config.rollout.horizon, config.data.frames)
    found = keys.find(key, rollout.glob("scores/[!.]*.json"), "scores")
    fitting = (path for path, saved in found.items() if not used_other_weights(saved, available))
    path = next(fitting, rollout / "scores" / f"{files.digest([key, available])}.json")
    whole = path in found and not records.damaged_files(path, "scores")
    if whole and not _could_score_more(found[path], config, available):
        return path

    features = path.with_suffix(".npz")
    reference = _FloorClips(config, dataset) if has_floor(config, dataset) else None
    scores = scoring.score(
        rollout / "generated",
        rollout / "real",
        context=config.data.context,
        config=config.eval,
        reference=reference,
        features_path=features,
        recordings=origin.numbers,
    )
    if reference is None:
        _explain_absent_floor(scores, config, dataset)
    if config.model.codec != "pixels" and config.data.name != "latents":
        _add_autoencoder_floor(scores, config, rollout, origin)
    chosen = settings.flatten({"eval": settings.as_dict(config.eval)})
    about = {"rollout": records.without_bookkeeping(made), "config": chosen, "key": key}
    records.write(path, scores | about, [features])
    return path


def _explain_absent_floor(scores: Record, config: RunConfig, dataset: Dataset) -> None:
    clips, frames = config.rollout.num_clips, config.data.context + config.rollout.horizon
    room = windows.count_held_out(dataset, config.data, frames)
    fewer = f"lower rollout.num_clips to {room // 2:,}, or " if room >= 4 else ""
    reason = (
        f"with the {clips:,} that are scored it needs {2 * clips:,} held-out clips, and there is "
        f"room for {room:,}; {fewer}hold out more footage"
    )
    for name in config.eval.metrics:
        if "floor" in scores[name]:
            scores[name]["floor"]["reason"] = reason


def _add_autoencoder_floor(
    scores: Record, config: RunConfig, rollout: Path, origin: Recordings
) -> None:
    """What a model would score if it gave the latents of the true clips themselves."""
    codec, context = build_codec(config), config.data.context
    with tempfile.TemporaryDirectory(dir=rollout, prefix=".partial-") as folder:
        for path in sorted(rollout.glob("real/[!.]*.npy")):
            clip = np.load(path)
            clip[context:] = codec.show(codec.store(clip[None, context:]))[0]
            np.save(Path(folder, path.name), clip)
        found = scoring.score(
            folder, rollout / "real", context=context, config=config.eval, recordings=origin.numbers
        )
    for name in config.eval.metrics:
        if scores[name]["value"] is not None and found[name]["value"] is not None:
            scores[name]["autoencoder"] = {field: found[name][field] for field in _ESTIMATES}


def metric_weights(config: EvalConfig, frames: int, spec: FrameSpec) -> dict[str, str | None]:
    """The checksum of the weights that each metric would use now, if it can be computed."""
    found = {}
    for name in config.metrics:
        extractor = extractor_for(name, config)
        with contextlib.suppress(CctError):  # scoring states the reason
            extractor.require_fit(frames, spec.height, spec.width)
            found[name] = weights.obtain(extractor).sha256
    return found


def used_other_weights(saved: Record, available: dict[str, str | None]) -> bool:
    return any(saved[name].get("weights_sha256", now) != now for name, now in available.items())


def _could_score_more(saved: Record, config: RunConfig, available: dict[str, str | None]) -> bool:
    """Whether a metric failed, or lacked weights that have arrived since."""
    failed = any(saved[name].get("failed") for name in config.eval.metrics)
    return failed or any(saved[name].get("needs_weights") for name in available)
