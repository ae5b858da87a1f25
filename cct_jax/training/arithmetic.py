"""The operations that a step needs, and the rate at which a device can do them at best."""

import functools
import math
import time
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from cct_jax.core.model import Model
from cct_jax.models.config import PRECISIONS

PASSES_PER_STEP = 3  # the backward pass costs two forward ones


def forward_flops(model: Model, batch: int, frames: int) -> int:
    """The matmuls and convolutions of one plain pass over a batch of whole windows."""
    shapes = model.window_shapes(batch, frames)
    return _flops(jax.make_jaxpr(model.denoise)(model.param_shapes(), *shapes).jaxpr)


@functools.cache
def peak_flops(precision: str, seconds: float = 0.0) -> float:
    """The best rate that a large matmul reaches on one device, in four tries and `seconds` more."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (size, size), PRECISIONS[precision])
    multiply = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))

    def taken() -> float:
        began = time.perf_counter()
        multiply(square).block_until_ready()
        return time.perf_counter() - began

    best = min(taken() for _ in range(4))  # the first one compiles
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:  # A shared machine can be slow for a second or two.
        best = min(best, taken())
    return 2 * size**3 / best


def _flops(jaxpr: Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        inner = [_flops(called) for called in jaxprs_in_params(equation.params)]
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += min(inner) if equation.primitive.name == "cond" else repeats * sum(inner)
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            numbers = equation.params["dimension_numbers"]
            right, result = (cast(Any, v.aval) for v in (equation.invars[1], equation.outvars[0]))
            summed = numbers.rhs_spec[1:] if hasattr(numbers, "rhs_spec") else numbers[0][1]
            total += 2 * result.size * math.prod(right.shape[axis] for axis in summed)
    return total
