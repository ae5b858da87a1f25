"""Kernels that are right or faulty on purpose. Trials import them by name."""

import os

import jax
import jax.numpy as jnp

from cct_jax.models import ops


def right(card, *arrays):
    return ops.mlp(*arrays)


def slightly_wrong(card, *arrays):
    return 1.02 * ops.mlp(*arrays)


def wrong_in_one_gradient(card, y, w_in, b_in, w_out):
    return ops.mlp(y, w_in, jax.lax.stop_gradient(b_in), w_out)


def not_a_number(card, *arrays):
    return ops.mlp(*arrays).at[0, 0, 0, 0].set(jnp.nan)


def hanging(card, y, *arrays):
    forever = jax.lax.while_loop(jnp.isfinite, jnp.sin, jax.lax.stop_gradient(y[0, 0, 0, 0]))
    return ops.mlp(y + forever, *arrays)


def crashing(card, *arrays):
    jax.debug.callback(os.abort)
    return ops.mlp(*arrays)


def short_of_memory(card, *arrays):
    def fail():
        raise MemoryError("out of memory")

    jax.debug.callback(fail)
    return ops.mlp(*arrays)


def mlp_without_its_bias(card, y, w_in, b_in, w_out):
    from cct_jax.models.kernels.mlp import mlp

    return mlp(card, y, w_in, 0 * b_in, w_out)


def joint_that_waits_for_ever(card, h, *arrays):
    from jax.experimental.pallas import mosaic_gpu as gpu

    from cct_jax.models.kernels.launch import launch

    def body(given, results, shared):
        gpu.barrier_wait(shared.never)

    out = {"out": jax.ShapeDtypeStruct(h.shape, h.dtype)}
    found = launch(card, body, {"block": 1}, {}, out, {"never": gpu.Barrier()})
    return ops.joint(h + found.out, *arrays)
