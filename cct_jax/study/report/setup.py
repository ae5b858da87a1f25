"""What a study ran: in brief, and as the paper's Table 2."""

from collections.abc import Callable, Iterable, Sequence

from cct_jax._support import part_names
from cct_jax._support.wording import counted
from cct_jax.config import RunConfig
from cct_jax.report.draw.tables import Entry, Table
from cct_jax.report.names import architecture, dataset_name, display
from cct_jax.study.grid import Cell, group_by
from cct_jax.study.results import StudyScores
from cct_jax.workdir import records

Rows = dict[str, Callable[[RunConfig], object]]


def _sampler(config: RunConfig) -> str:
    rollout = config.rollout
    eta = f", eta {rollout.eta:g}" if rollout.eta else ""
    steps = counted(rollout.steps, f"{display(rollout.solver)} step")
    return f"{steps}{eta}, {rollout.protocol} protocol"


def _resolution(config: RunConfig) -> str:
    codec = "" if config.model.codec == "pixels" else f", as {display(config.model.codec)} latents"
    return f"{config.data.frames.height}x{config.data.frames.width}{codec}"


def _optimizer(config: RunConfig) -> str:
    train = config.train
    if train.optimizer != "adamw":
        return part_names.unpinned(train.optimizer)
    return f"AdamW, betas {train.beta1:g} and {train.beta2:g}, weight decay {train.weight_decay:g}"


def _process(config: RunConfig) -> str:
    diffusion = config.diffusion
    if diffusion.process != "ddpm":
        return f"{diffusion.process}, {diffusion.times} times, shift {diffusion.shift:g}"
    return f"{'given' if diffusion.alpha_bar else 'cosine'}, {diffusion.levels:,} levels"


def _sizes(config: RunConfig) -> dict[str, object]:
    """A backbone from outside has its sizes in its name."""
    model, unet, dit = config.model, config.model.unet, config.model.dit
    multipliers = f"multipliers {', '.join(map(str, unet.multipliers))}"
    values: dict[str, tuple[object, ...]] = {
        "unet": (unet.width, multipliers, unet.heads, unet.head_dim, "", f"{model.norm} GroupNorm"),
        "dit": (
            dit.width,
            counted(dit.depth, "block"),
            dit.heads,
            dit.width // dit.heads,
            dit.patch,
            "per-frame AdaLN-Zero",
        ),
    }
    return dict(zip(_SIZES, values.get(model.backbone, ()), strict=False))


_SIZES = ("hidden size", "depth", "attention heads", "head size", "patch size", "normalisation")
_BRIEF: Rows = {
    "data": lambda c: dataset_name(c.data),
    "resolution": _resolution,
    "held-out clips": lambda c: f"{c.rollout.num_clips:,}",
    "frames": lambda c: f"{c.rollout.horizon:,} after {c.data.context} of context",
    "sampler": _sampler,
    "training steps": lambda c: f"{c.train.steps:,}",
    "seeds": lambda c: c.seed,
}
_TRAINING: Rows = {
    "optimizer": _optimizer,
    "learning rate": lambda c: (
        f"{c.train.learning_rate:g}, {c.train.warmup_steps:,} steps of warm-up, {c.train.schedule}"
    ),
    "batch size": lambda c: c.train.batch_size,
    "steps": lambda c: f"{c.train.steps:,}",
    "gradient clip": lambda c: f"{c.train.clip_norm:g}",
    "precision": lambda c: c.train.precision,
    "window": lambda c: f"{c.data.window} frames of {_resolution(c)}",
}
_DIFFUSION: Rows = {
    "target": lambda c: c.diffusion.target,
    "noise schedule": _process,
    "sampler": _sampler,
    "stabilization level": lambda c: c.diffusion.stabilization,
}


def in_brief(cells: Sequence[Cell], results: StudyScores) -> Table:
    rows: list[list[Entry]] = [
        [name, _joined(value(cell.config) for cell in cells)] for name, value in _BRIEF.items()
    ]
    if counts := [f.origin.count for f in results.features.values()]:
        rows.insert(list(_BRIEF).index("held-out clips") + 1, ["their recordings", _joined(counts)])
    by_model = group_by(cells, lambda cell: architecture(cell.config.model))
    sizes = (f"{name}: {_parameters(own, results)}" for name, own in by_model.items())
    return Table(["Setting", "Value"], [*rows, ["parameters", _joined(sizes)]])


def hyperparameters(cells: Sequence[Cell], results: StudyScores) -> Table:
    """A column for each architecture."""
    by_model = group_by(cells, lambda cell: architecture(cell.config.model))
    groups = by_model.values()
    rows: list[list[Entry]] = [
        [
            "Architecture",
            name,
            *(_joined(_sizes(c.config).get(name, "") for c in g) for g in groups),
        ]
        for name in _SIZES
    ]
    rows.append(["Architecture", "parameters", *(_parameters(own, results) for own in groups)])
    for section, values in {"Training": _TRAINING, "Diffusion": _DIFFUSION}.items():
        rows += [
            [section, name, *(_joined(value(cell.config) for cell in own) for own in groups)]
            for name, value in values.items()
        ]
    return Table(["Part", "Setting", *by_model], [row for row in rows if any(row[2:])])


def _parameters(cells: Sequence[Cell], results: StudyScores) -> str:
    """From the rollouts' records, since a report imports no backbone. Older ones have no count."""
    paths = (results.score_files[cell] for cell in cells if cell in results.score_files)
    counts = (records.read(path, "scores")["rollout"].get("parameters") for path in paths)
    return _joined(f"{count:,}" for count in counts if count) or "not recorded"


def _joined(values: Iterable[object]) -> str:
    return "; ".join(dict.fromkeys(map(str, values)))
