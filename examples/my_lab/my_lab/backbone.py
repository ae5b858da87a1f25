import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from cct_jax import Backbone, Conditioning


class CausalConv(Backbone):
    """Convolutions that look back in time and never forward. It has no attention."""

    width: int = 16
    depth: int = 2
    frame_causal = True

    @nn.compact
    def __call__(
        self, x: Array, levels: Array, conditioning: Conditioning, timeline: object
    ) -> Array:
        angles = levels[..., None] / jnp.geomspace(10, 1000, 8)
        told = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        if conditioning.action_vector is not None:
            told = jnp.concatenate([told, conditioning.action_vector], axis=-1)
        hidden = nn.Dense(self.width)(x)
        for _ in range(self.depth):
            before = jnp.pad(hidden, [(0, 0), (1, 0), (0, 0), (0, 0), (0, 0)])[:, :-1]
            mixed = nn.Conv(self.width, (3, 3))(jnp.concatenate([before, hidden], axis=-1))
            hidden += nn.silu(mixed + nn.Dense(self.width)(told)[:, :, None, None])
        return nn.Dense(x.shape[-1])(hidden)
