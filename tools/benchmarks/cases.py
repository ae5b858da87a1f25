"""What is measured. A group gives comparisons, and each one's first case is its baseline."""

import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.benchmarks.measure import Case

REFERENCE_MODELS = "algorithms/diffusion_forcing/models"

SIZES: dict[str, dict[str, Any]] = {
    "paper": {"train.steps": 2500, "rollout.horizon": 2},
    # The paper's models on a 32nd of its pixels.
    "cpu": {
        "data.resolution": 32,
        "train.batch_size": 1,
        "train.precision": "float32",
        "train.steps": 50,
        "train.held_out_every": 50,
        "rollout.steps": 10,
        "rollout.horizon": 1,
    },
    # Only shows that the cases run.
    "tiny": {
        "data": {"resolution": 8, "window": 4, "context": 2},
        "model.unet": {"width": 8, "multipliers": (1,), "heads": 1, "head_dim": 8},
        "model.dit": {"width": 16, "depth": 1, "heads": 2, "patch": 2},
        "train": {"batch_size": 2, "precision": "float32", "steps": 100},
        "rollout": {"steps": 2, "horizon": 2},
    },
}

BACKBONES = {"U-Net": {"model.backbone": "unet"}, "DiT": {"model.backbone": "dit"}}
DIT = BACKBONES["DiT"]
STEPS = {"train step": "train_step", "DDIM step": "sampling_step"}
AS_SET: dict[str, dict[str, Any]] = {"as set": {}}
FRAME = {"rollout.protocol": "frame"}

Comparisons = dict[str, dict[str, Case]]


def steps(reference: Path | None) -> Comparisons:
    found = {}
    for name, backbone in BACKBONES.items():
        peers = {"PyTorch": None} if importlib.util.find_spec("torch") else {}
        if reference and name == "U-Net":
            peers["Diffusion Forcing as shipped"] = reference
        for step, function in STEPS.items():
            variants = found[f"{name} {step}"] = {"cct_jax": Case(f"steps:{function}", backbone)}
            for (peer, checkout), mode in itertools.product(peers.items(), ("eager", "compiled")):
                options = {"reference": checkout, "compiled": mode == "compiled"}
                variants[f"{peer}, {mode}"] = Case(f"peers:{function}", backbone, options)
    return found


def shapes(reference: Path | None) -> Comparisons:
    others = {"data.window": (16, 64), "data.resolution": (32, 128), "train.batch_size": (1, 32)}
    changes = _one_at_a_time(others)
    return {
        f"{name} {step} by shape": {
            label: Case(f"steps:{function}", backbone | change) for label, change in changes.items()
        }
        for name, backbone in BACKBONES.items()
        for step, function in STEPS.items()
    }


def rollout(reference: Path | None) -> Comparisons:
    return {
        f"{name} `frame` rollout, a frame": {
            f"cache {cache}": Case("steps:rollout", model | FRAME | {"rollout.cache": cache})
            for cache in ("on", "off")
        }
        for name, model in {"DiT": DIT, "Frame-norm U-Net": {"model.norm": "frame"}}.items()
    }


def loop(reference: Path | None) -> Comparisons:
    shape = {"train.batch_size": 8, "data.resolution": 64, "train.steps": 1000}
    shape |= {"train.held_out_every": 1000}
    return {
        "DiT training, a step": {
            "bare step": Case("steps:train_step", DIT),
            "real loop": Case("loops:real", DIT),
            "bare step with an EMA": Case("steps:train_step", DIT | {"train.ema_decay": 0.999}),
        },
        "The host's work for a DiT step of 8 clips of 64x64": {
            name: Case("loops:host_alone", DIT | shape, {"stored": name == "from a store"})
            for name in ("from the maze", "from a store")
        },
    }


def features(reference: Path | None) -> Comparisons:
    options = {
        "DDIM": {},
        "DPM-Solver++": {"rollout.solver": "dpm++"},
        "actions": {"model.actions": True},
        "actions with guidance": {"model.actions": True, "rollout.action_guidance": 2},
        "history guidance": {"rollout.history_guidance": 2},
    }
    one_clip = DIT | FRAME | {"train.batch_size": 1}
    return {
        "DiT sampling step": {
            name: Case("steps:sampling_step", DIT | change) for name, change in options.items()
        },
        "DiT, one clip, a frame": {
            "from an array": Case("steps:rollout", one_clip),
            "from a video file": Case("steps:rollout", one_clip, {"from_file": True}),
            "streamed": Case("steps:stream", one_clip),
        },
    }


def probe(reference: Path | None) -> Comparisons:
    return {
        f"{name} leak probe": {"directional": Case("steps:probe", backbone)}
        for name, backbone in BACKBONES.items()
    }


def scoring(reference: Path | None) -> Comparisons:
    return {
        f"{name} on 16 frames": {"cct_jax": Case("programs:extractor", {}, {"name": name})}
        for name in ("i3d", "lpips")
    }


def data(reference: Path | None) -> Comparisons:
    return {"Data, a 32-frame 64x64 window": {"from a store": Case("programs:data", {})}}


def startup(reference: Path | None) -> Comparisons:
    found = {
        f"`cct --mode={mode}`, DiT": {
            f"{cache} compilation cache": Case(f"programs:{mode}", DIT, {"warm": cache == "warm"})
            for cache in ("warm", "empty")
        }
        for mode in ("train", "rollout")
    }
    return found | {
        "`cct --mode=evaluate`": {"cct_jax": Case("programs:evaluate", DIT)},
        "`cct-score`": {
            f"{suffix} files": Case("programs:score", DIT, {"suffix": suffix})
            for suffix in ("npy", "mp4")
        },
        "`cct --help`": {"cct_jax": Case("programs:show_help", {})},
        "`cct-import`, U-Net": {"safetensors": Case("programs:import_checkpoint", {})},
    }


def play(reference: Path | None) -> Comparisons:
    return {
        "`cct-play` in Chromium, a frame": {
            f"asked for {fps} a second": Case("play:frame", {}, {"fps": fps}) for fps in (30, 120)
        },
        "`cct-play` in Chromium, key to frame": {"at 30 a second": Case("play:key", {})},
    }


def kernel(reference: Path | None) -> Comparisons:
    ops = {
        ("U-Net", "training"): ("group_norm_silu", "attention_block", "linear_block", "attend"),
        ("U-Net", "sampling"): ("group_norm_silu", "attention_block", "linear_block", "attend"),
        ("DiT", "training"): ("attend", "joint", "mlp"),
        ("DiT", "sampling"): ("sublayer",),
    }
    alone = {
        f"{name} {use}, `{op}`": {
            "fused": Case(
                "kernel:op", BACKBONES[name], {"name": op, "gradients": use == "training"}
            )
        }
        for (name, use), names in ops.items()
        for op in names
    }
    return alone | {
        f"{name} {step} by `model.kernels`": {
            setting: Case(f"steps:{function}", backbone | {"model.kernels": setting})
            for setting in ("auto", "off")
        }
        for name, backbone in BACKBONES.items()
        for step, function in STEPS.items()
    }


def traffic(reference: Path | None) -> Comparisons:
    others = {"model.kernels": ("off",), "data.window": (16, 64), "data.resolution": (32, 128)}
    changes = _one_at_a_time(others)
    wide = {"width 512": {"model.dit.width": 512, "model.dit.heads": 16}}
    variants = {"U-Net": changes, "DiT": changes | wide}
    return {
        f"{name} {what}": {
            label: Case("traffic:count", backbone | change, {"what": what})
            for label, change in (variants[name] if what != "train step" else AS_SET).items()
        }
        for name, backbone in BACKBONES.items()
        for what in ("gradient", "forward", "train step")
    }


def _one_at_a_time(others: dict[str, tuple]) -> dict[str, dict[str, Any]]:
    return AS_SET | {f"{key}={value}": {key: value} for key in others for value in others[key]}


GROUPS: dict[str, Callable[[Path | None], Comparisons]] = {
    group.__name__: group
    for group in (steps, rollout, loop, features, probe, scoring, data, startup)
}
DEFAULT_GROUPS = list(GROUPS)
GROUPS |= {group.__name__: group for group in (shapes, play, kernel, traffic)}
