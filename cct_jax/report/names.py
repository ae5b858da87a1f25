"""What reports call schemes, backbones, datasets and metrics."""

import re
from pathlib import PurePath

from cct_jax._support import part_names
from cct_jax.config import SCHEMES, RunConfig
from cct_jax.data.config import DataConfig
from cct_jax.models.config import ModelConfig

NO_EFFECT = "no detectable difference"

# In the paper's order, which also gives each scheme its colour.
SCHEME_NAMES = {"df": "DF", "mask_only": "Mask-only", "clean_only": "Clean-only", "full": "Full"}
DISPLAY_NAMES = SCHEME_NAMES | {
    "resampled": "Resampled",
    "unet": "U-Net",
    "dit": "DiT",
    "dmlab": "DMLab",
    "minecraft": "Minecraft",
    "ddim": "DDIM",
    "dpm++": "DPM-Solver++",
    "euler": "Euler",
    "fused_snr": "fused SNR",
    "fvd": "FVD",
    "jedi": "JEDi",
    "lpips": "LPIPS",
    "lpips_vgg": "LPIPS (VGG)",
    "psnr": "PSNR",
    "psnr_pooled": "pooled PSNR",
    "ssim": "SSIM",
    "ssim_signed": "signed SSIM",
}


def display(name: str) -> str:
    return DISPLAY_NAMES.get(name) or re.sub("@[0-9a-f]{12}$", "", name)


def dataset_name(data: DataConfig) -> str:
    return (PurePath(data.path).name if data.name == "folder" else "") or display(data.name)


def heading(metric: str, better: str) -> str:
    """Its name, with an arrow if one direction is better."""
    return display(metric) + {"lower": " ↓", "higher": " ↑"}.get(better, "")


def architecture(model: ModelConfig) -> str:
    norm = f", {model.norm} norm" if model.backbone == "unet" else ""
    return display(model.backbone) + norm + ("" if model.causal else ", bidirectional")


def scheme_of(config: RunConfig, title: str = "") -> str:
    """A built-in scheme, or the `title` of an outside objective with the flags that are set."""
    if config.scheme.objective == "resampled":
        return "resampled"
    scheme = next(
        name
        for name, flags in SCHEMES.items()
        if all(getattr(config.scheme, key.removeprefix("scheme.")) == flags[key] for key in flags)
    )
    if not part_names.is_outside(config.scheme.objective):
        return scheme
    title = title or display(config.scheme.objective)
    return title if scheme == "df" else f"{title} + {SCHEME_NAMES[scheme]}"
