"""The `diffusion`, `scheme` and `rollout` sections of a config."""

import itertools
from dataclasses import dataclass, replace

from cct_jax._support import part_names
from cct_jax._support.errors import require, require_choice, require_range
from cct_jax.diffusion.protocols import PROTOCOLS
from cct_jax.diffusion.solvers import SOLVERS

MAX_SEED = 2**31 - 1
MAX_HORIZON = 16_384


@dataclass(frozen=True)
class DiffusionConfig:
    levels: int = 1000
    stabilization: int = 15  # "clean" frames enter the network one level below this
    noise_clip: float = 6.0
    alpha_bar: tuple[float, ...] = ()  # a schedule to use in place of the cosine one

    def __post_init__(self) -> None:
        require_range("diffusion.levels", self.levels, 2, 100_000)
        require_range("diffusion.stabilization", self.stabilization, 1, self.levels)
        require_range("diffusion.noise_clip", self.noise_clip, 1)
        if self.alpha_bar:
            falls = all(a > b for a, b in itertools.pairwise((1, *self.alpha_bar, 0)))
            require(
                falls and len(self.alpha_bar) == self.levels,
                f"diffusion.alpha_bar must hold diffusion.levels ({self.levels}) values "
                "that fall strictly, from below 1 to above 0",
            )


@dataclass(frozen=True)
class SchemeConfig:
    clean_prefix: bool = False
    mask_prefix_loss: bool = False
    weighting: str = "none"
    objective: str = "paper"  # or your own, as "my_lab.module:Name(option=1)"

    def __post_init__(self) -> None:
        part_names.require_known("scheme.objective", self.objective, ("paper",))
        require_choice("scheme.weighting", self.weighting, ("none", "fused_snr"))


@dataclass(frozen=True)
class RolloutConfig:
    protocol: str = "block"
    solver: str = "ddim"
    steps: int = 100
    eta: float = 0.0
    horizon: int = 128
    num_clips: int = 128
    batch_size: int = 8  # clips a device
    seed: int = 0
    checkpoint: int = -1  # a step; -1 is the newest, up to train.steps
    weights: str = "auto"  # the EMA if the run keeps one
    precision: str = "auto"  # train.precision
    cache: str = "auto"  # on where it is exact
    action_guidance: float = 1.0
    history_guidance: float = 1.0
    recency_bias: float = 0.0
    refine_passes: int = 0
    refine_strength: float = 0.3  # the share of the steps that a pass repeats
    video: str = ""  # a file whose first frames are the context, in place of held-out clips

    def __post_init__(self) -> None:
        require_choice("rollout.protocol", self.protocol, PROTOCOLS)
        part_names.require_known("rollout.solver", self.solver, SOLVERS)
        require_choice("rollout.weights", self.weights, ("auto", "live", "ema"))
        require_choice("rollout.cache", self.cache, ("auto", "on", "off"))
        require_range("rollout.steps", self.steps, 1)
        require_range("rollout.eta", self.eta, 0, 1)
        require(self.eta == 0 or self.solver != "dpm++", "rollout.eta needs rollout.solver=ddim")
        require_range("rollout.horizon", self.horizon, 1, MAX_HORIZON)
        require_range("rollout.num_clips", self.num_clips, 1, 100_000)
        require_range("rollout.batch_size", self.batch_size, 1)
        require_range("rollout.seed", self.seed, 0, MAX_SEED)
        require_range("rollout.checkpoint", self.checkpoint, -1)
        require_range("rollout.action_guidance", self.action_guidance, 0)
        require_range("rollout.history_guidance", self.history_guidance, 0)
        require_range("rollout.refine_passes", self.refine_passes, 0, 100)
        require_range("rollout.refine_strength", self.refine_strength, 0, 1)

    @property
    def refine_steps(self) -> int:
        return max(1, round(self.refine_strength * self.steps))

    def of_one_window(self) -> "RolloutConfig":
        """Resets the settings that a window does not read, so that they recompile nothing."""
        unread = ("horizon", "num_clips", "batch_size", "seed", "checkpoint", "weights", "video")
        return replace(self, **{name: getattr(RolloutConfig, name) for name in unread})
