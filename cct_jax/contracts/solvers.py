"""A solver gives finite weights for every move, and they lead from noise to the prediction."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from cct_jax._support import parts
from cct_jax._support.errors import require
from cct_jax.contracts import path_of
from cct_jax.diffusion.config import DiffusionConfig, RolloutConfig
from cct_jax.diffusion.process import Process
from cct_jax.diffusion.protocols import Layout
from cct_jax.diffusion.solvers import AlphaBar, Update
from cct_jax.diffusion.window import WindowSampler

TOLERANCE = 0.05  # far above any solver's error in a thousand steps


@functools.lru_cache(maxsize=32)
def require_solver(window: WindowSampler, process: Process) -> None:
    path = path_of(window.solver)
    name, eta = f"rollout.solver={path}", window.config.eta

    def checked(previous: AlphaBar, current: AlphaBar, following: AlphaBar, eta: float) -> Any:
        with parts.blaming("rollout.solver", path, "fails on (previous, current, following, eta)"):
            weights = Update(*window.solver(previous, current, following, eta))
        for term, weight in weights._asdict().items():
            require(
                np.shape(weight) == current.shape,
                f"{name} gives weights of {term} shaped {np.shape(weight)}; expected one for each "
                f"move, {current.shape}",
            )
            require(np.isfinite(weight).all(), f"{name} gives non-finite weights of {term}")
        require(
            not weights.previous_x0[previous == current].any(),
            f"{name} weights previous_x0 on a frame's first step, where there is none",
        )
        return weights

    def update(process: Process, config: RolloutConfig, layout: Layout) -> Update:
        return WindowSampler(config, layout, checked).table(process).update

    fine, config = Process(DiffusionConfig()), window.config
    weights = update(process, config, window.layout)
    require(
        not eta
        or not np.array_equal(weights, update(process, replace(config, eta=0.0), window.layout)),
        f"rollout.eta would do nothing: {name} gives the same weights without it",
    )
    # If every prediction is the same x0, then x is always some of that plus some noise.
    signal, variance = 0.0, 1.0
    steps = update(fine, replace(config, steps=fine.levels, refine_passes=0), Layout(0, 1, lag=0))
    for x, x0, previous_x0, noise in np.array(steps, float)[..., 0].T.tolist():
        signal, variance = x * signal + x0 + previous_x0, x * x * variance + noise * noise
    require(
        abs(signal - 1) <= TOLERANCE and variance**0.5 <= TOLERANCE,
        f"{name} does not arrive: given the true x0 at each of {fine.levels} steps, it ends at "
        f"{signal:.3g} x0 with noise of spread {variance**0.5:.3g}",
    )
