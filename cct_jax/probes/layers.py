"""Names the Flax layers through which a later frame reaches an earlier one."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int

from cct_jax.probes.influence import Frames, checked

OUTSIDE = "(outside any module)"


def leaking_layers(
    denoise: Callable[[Any, Any], Any], x: Frames, levels: Any, seed: int = 0
) -> dict[str, str]:
    """The path and class of each module that leaks by its own doing.

    Frame j is perturbed, and whatever enters or leaves a module is read on the frames before j.
    What is found there is then cut, so that no module downstream is blamed for it. A module whose
    arrays do not begin [batch, time] counts as part of the module that calls it.
    """
    function, x = checked(denoise, x, levels)
    direction = jax.random.normal(jax.random.key(seed), x.shape, x.dtype)
    classes = {OUTSIDE: "function"}

    def readings(function: Partial, amplitude: Array, frame: Int[Array, ""]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        running = [OUTSIDE]

        def times(like: Array) -> Array:
            return jnp.arange(x.shape[1]).reshape(-1, *[1] * (like.ndim - 2))

        def read_and_cut(value: Any) -> Any:
            floats = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
            if not floats or value.shape[:2] != x.shape[:2]:
                return value
            earlier = times(value) < frame
            # Uneven weights, since a normalised output's changes sum to zero.
            weights = jnp.sin(1 + jnp.arange(value.size, dtype=jnp.float32)).reshape(value.shape)
            reading = jnp.where(earlier, value * weights, 0).sum()
            found[running[-1]] = found.get(running[-1], 0) + reading
            return jnp.where(earlier, jax.lax.stop_gradient(value), value)

        def intercept(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            args, kwargs = jax.tree.map(read_and_cut, (args, kwargs))  # the caller made these
            running.append("/".join(context.module.path) or "(top level)")
            classes[running[-1]] = type(context.module).__name__
            output = jax.tree.map(read_and_cut, call(*args, **kwargs))
            running.pop()
            return output

        # A jitted function would reuse its trace, and show no modules.
        with nn.intercept_methods(intercept), jax.disable_jit():
            moved = x + jnp.where(times(x) == frame, amplitude * direction, 0)
            read_and_cut(function(moved, levels))
        return found

    slopes = jax.jit(jax.jacfwd(readings, argnums=1))
    leaks: set[str] = set()
    for frame in range(1, x.shape[1]):
        found = jax.device_get(slopes(function, jnp.zeros((), x.dtype), frame))
        leaks |= {path for path, slope in found.items() if np.abs(slope) > 0}
    return {path: name for path, name in classes.items() if path in leaks}
