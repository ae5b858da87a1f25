"""The `train` section of a config. The defaults are the paper's, except for the precision."""

from dataclasses import dataclass

from cct_jax._support.errors import require, require_choice, require_range
from cct_jax.models.config import PRECISIONS


@dataclass(frozen=True)
class TrainConfig:
    learning_rate: float = 8e-5
    warmup_steps: int = 10_000
    weight_decay: float = 2e-3
    beta1: float = 0.9
    beta2: float = 0.99
    clip_norm: float = 1.0
    ema_decay: float = 0.0  # 0 keeps no EMA
    steps: int = 100_000
    batch_size: int = 8  # clips an optimizer step, over all devices
    accumulation: int = 1  # parts that each device's share of a batch is run in
    precision: str = "bf16"
    action_dropout: float = 0.1
    init_from: str = ""  # a workdir whose newest weights the run starts from
    checkpoint_every: int = 5_000
    keep_checkpoints: int = 3
    held_out_every: int = 1_000  # 0 is never
    max_nonfinite: int = 25  # skipped steps in a row that stop the run
    deterministic: bool = False

    def __post_init__(self) -> None:
        require_choice("train.precision", self.precision, PRECISIONS)
        require_range("train.steps", self.steps, 0, 10**9)
        for name in ("batch_size", "accumulation", "checkpoint_every", "max_nonfinite"):
            require_range(f"train.{name}", getattr(self, name), 1)
        # A damaged checkpoint needs one to fall back to.
        require_range("train.keep_checkpoints", self.keep_checkpoints, 2)
        for name in ("warmup_steps", "weight_decay", "held_out_every"):
            require_range(f"train.{name}", getattr(self, name), 0)
        for name in ("learning_rate", "clip_norm"):
            require(getattr(self, name) > 0, f"train.{name} must be above 0")
        for name in ("beta1", "beta2", "ema_decay", "action_dropout"):
            require(0 <= getattr(self, name) < 1, f"train.{name} must be at least 0 and below 1")
