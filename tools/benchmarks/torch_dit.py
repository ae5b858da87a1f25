"""The DiT as one would write it in PyTorch: a peer for speed, and an oracle for the tests."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cct_jax.models.config import DiTConfig


def angles(positions: Tensor, features: int) -> Tensor:
    exponents = torch.arange(0, features, 2, device=positions.device) / features
    return positions[..., None].float() * 10_000.0**-exponents


def sinusoids(positions: Tensor, features: int) -> Tensor:
    phase = angles(positions, features)
    return torch.cat([phase.cos(), phase.sin()], -1)


def rotary(x: Tensor) -> Tensor:
    phase = angles(torch.arange(x.shape[-2], device=x.device), x.shape[-1]).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return (x * phase.cos() + torch.cat([-second, first], -1) * phase.sin()).to(x.dtype)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, temporal: bool) -> None:
        super().__init__()
        self.heads, self.temporal = heads, temporal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Attends along the second last axis."""
        qkv = self.qkv(x.flatten(0, 1)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        if self.temporal:
            q, k = rotary(q), rotary(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.temporal)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 9 * width)
        self.space, self.time = Attention(width, heads, False), Attention(width, heads, True)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        m = self.modulation(embedding).chunk(9, -1)
        h = h + m[2] * self.space(modulate(h, m[0], m[1]))
        h = h + m[5] * self.time(modulate(h, m[3], m[4]).transpose(1, 2)).transpose(1, 2)
        hidden = F.gelu(self.widen(modulate(h, m[6], m[7])), approximate="tanh")
        return h + m[8] * self.narrow(hidden)


class DiT(nn.Module):
    def __init__(self, sizes: DiTConfig) -> None:
        super().__init__()
        self.width, self.patch = width, patch = sizes.width, sizes.patch
        self.level1, self.level2 = nn.Linear(256, 4 * width), nn.Linear(4 * width, width)
        self.patches = nn.Linear(3 * patch**2, width)
        self.blocks = nn.ModuleList(Block(width, sizes.heads) for _ in range(sizes.depth))
        self.modulation, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 3 * patch**2)

    def forward(self, x: Tensor, levels: Tensor) -> Tensor:
        """`x` is [batch, time, height, width, 3], and `levels` is [batch, time]."""
        embedding = F.silu(self.level2(F.silu(self.level1(sinusoids(levels, 256)))))[:, :, None]
        grid = x.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch)).transpose(3, 4)
        axes = [torch.arange(cells, device=x.device) for cells in grid.shape[2:4]]
        positions = sinusoids(torch.cartesian_prod(*axes), self.width // 2).flatten(1)
        h = self.patches(grid.flatten(4).flatten(2, 3)) + positions
        for block in self.blocks:
            h = block(h, embedding)
        h = self.head(modulate(h, *self.modulation(embedding).chunk(2, -1)))
        return h.reshape(grid.shape).transpose(3, 4).reshape(x.shape)
