"""The `consistency` section of a config."""

from dataclasses import dataclass

from cct_jax._support.errors import require, require_range

FRAME_RANGE = (4, 256)  # the gain needs three pairs of adjacent frames
DIM_RANGE = (2, 4096)
STEP_RANGE = (1, 1000)
SCENE_RANGE = (2, 100_000)


@dataclass(frozen=True)
class ConsistencyConfig:
    seed: int = 0
    scenes: int = 2000  # for Table 1
    sweep_scenes: int = 400  # for each control, each point of a sweep and the profile
    frames: int = 16
    dim: int = 64
    steps: int = 10
    frame_sweep: tuple[int, ...] = (4, 8, 16, 24, 32)
    dim_sweep: tuple[int, ...] = (16, 32, 64, 128, 256)
    step_sweep: tuple[int, ...] = (2, 5, 10, 20, 50)
    profile_frames: int = 24

    # The paper leaves these four unstated. They were fitted to its smooth-motion rows alone.
    step_size: float = 0.17
    step_noise: float = 0.46
    refine_passes: int = 3
    refine_decay: float = 0.15

    def __post_init__(self) -> None:
        ranges = {
            "seed": (0, 2**31 - 1),
            "scenes": SCENE_RANGE,
            "sweep_scenes": SCENE_RANGE,
            "frames": FRAME_RANGE,
            "frame_sweep": FRAME_RANGE,
            "profile_frames": FRAME_RANGE,
            "dim": DIM_RANGE,
            "dim_sweep": DIM_RANGE,
            "steps": STEP_RANGE,
            "step_sweep": STEP_RANGE,
            "step_size": (0, 1),
            "step_noise": (0, 100),
            "refine_passes": (0, 100),
            "refine_decay": (0, 100),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            require(value != (), f"consistency.{name} is empty; give at least one value")
            for item in value if isinstance(value, tuple) else [value]:
                require_range(f"consistency.{name}", item, low, high)
