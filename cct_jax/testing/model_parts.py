"""Tries a backbone, an objective or a solver in a small model."""

from dataclasses import replace

import flax.linen as nn

from cct_jax._support import settings
from cct_jax.assembly import build_model, build_sampler
from cct_jax.config import RunConfig
from cct_jax.contracts.backbones import require_claims, require_interface
from cct_jax.contracts.objectives import require_objective
from cct_jax.contracts.solvers import require_solver
from cct_jax.core.model import Model
from cct_jax.diffusion.solvers import Solver
from cct_jax.models.config import PRECISIONS
from cct_jax.specs import FrameSpec
from cct_jax.training.objective import Objective, Scheme

SMALL = {"model.backbone": "dit", "model.dit": {"width": 8, "depth": 1, "heads": 1, "patch": 4}}
WINDOW, CONTEXT = 5, 2


def check_backbone(
    backbone: nn.Module,
    *,
    resolution: int | None = None,
    window: int = WINDOW,
    actions: bool = False,
) -> None:
    """Checks its shapes in each precision, and its claims to be frame-causal and to cache.

    Args:
        backbone: An instance, with its options set.
        resolution: The frames' height and width. The default is a small multiple of its stride.
        window: The number of frames.
        actions: Whether to give it actions, which it must then use.
    """
    model = _small_model(backbone, resolution, actions)
    for precision in reversed(PRECISIONS):
        require_interface(replace(model, precision=precision), window)
    require_claims(model, window)


def check_objective(
    objective: Objective,
    *,
    backbone: nn.Module | None = None,
    clean_prefix: bool = False,
    mask_prefix_loss: bool = False,
    weighting: str = "none",
) -> None:
    """Checks that it returns scalars, and that its loss does not depend on how a batch is split.

    Args:
        objective: An instance, with its options set.
        backbone: The one that it needs, if any. The default is a small DiT.
        clean_prefix, mask_prefix_loss, weighting: Settings of `scheme`, which it must then read.
    """
    scheme = Scheme(CONTEXT, weighting, 1, clean_prefix, mask_prefix_loss)
    require_objective(objective, _small_model(backbone, None, actions=True), scheme, WINDOW)


def check_solver(solver: Solver, *, steps: int = 20, eta: float = 0.0) -> None:
    """Checks its weights, and that they lead from noise to the model's prediction.

    Args:
        solver: A function, or an instance with its options set.
        steps, eta: Settings of `rollout`. It must use an `eta` above 0.
    """
    changes = {"rollout.steps": steps, "rollout.eta": eta}
    model, window = build_sampler(settings.replace(RunConfig(), changes))
    require_solver(replace(window, solver=solver), model.process)


def _small_model(backbone: nn.Module | None, resolution: int | None, actions: bool) -> Model:
    model = build_model(settings.replace(RunConfig(), SMALL | {"model.actions": actions}))
    model = replace(model, backbone=backbone or model.backbone)
    size = resolution or model.stride * max(2, 8 // model.stride)
    return replace(model, frames=FrameSpec(size, size))
