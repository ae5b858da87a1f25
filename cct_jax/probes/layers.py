"""Names the Flax layers through which a later frame reaches an earlier one."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int

from cct_jax.probes.influence import Frames


def leaking_layers(
    denoise: Callable[[Any, Any], Any], x: Frames, levels: Any, seed: int = 0
) -> dict[str, str]:
    """The path and class of each module that leaks by its own doing. `denoise` must not be jitted.

    Frame j is perturbed, and every module's output is read on the frames before j. What is found
    there is then cut, so that the modules downstream are not blamed for it. A module whose
    output does not begin [batch, time] counts as part of the module that calls it.
    """
    x = jnp.asarray(x)
    direction = jax.random.normal(jax.random.key(seed), x.shape, x.dtype)
    classes: dict[str, str] = {}

    def readings(function: Partial, amplitude: Array, frame: Int[Array, ""]) -> dict[str, Array]:
        found: dict[str, Array] = {}

        def times(like: Array) -> Array:
            return jnp.arange(x.shape[1]).reshape(-1, *[1] * (like.ndim - 2))

        def read_and_cut(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            path = "/".join(context.module.path) or "(top level)"

            def cut(output: Any) -> Any:
                if jnp.shape(output)[:2] != x.shape[:2] or output.dtype.kind in "biu":
                    return output
                earlier = times(output) < frame
                # Uneven weights, since a normalised output's changes sum to zero.
                weights = jnp.sin(jnp.arange(output.size, dtype=jnp.float32)).reshape(output.shape)
                found[path] = found.get(path, 0) + jnp.where(earlier, output * weights, 0).sum()
                classes[path] = type(context.module).__name__
                return jnp.where(earlier, jax.lax.stop_gradient(output), output)

            output = call(*args, **kwargs)
            return jax.tree.map(cut, output) if context.method_name == "__call__" else output

        with nn.intercept_methods(read_and_cut):
            function(x + jnp.where(times(x) == frame, amplitude * direction, 0), levels)
        return found

    function = denoise if isinstance(denoise, Partial) else Partial(lambda *args: denoise(*args))
    slopes = jax.jit(jax.jacfwd(readings, argnums=1))
    leaks: set[str] = set()
    for frame in range(1, x.shape[1]):
        found = jax.device_get(slopes(function, jnp.zeros((), x.dtype), frame))
        leaks |= {path for path, slope in found.items() if np.abs(slope) > 0}
    return {path: name for path, name in classes.items() if path in leaks}
