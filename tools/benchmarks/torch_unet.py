"""The U-Net as one would write it in PyTorch: a peer for speed, and an oracle for the tests.

Features are [batch, time, height, width, channels] throughout, so that convolutions run
channels-last and attention needs no copy to reach its tokens.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cct_jax.models.config import NORM_GROUPS, ModelConfig
from tools.benchmarks.torch_dit import rotary, sinusoids

GROUP_NORM_EPS = 1e-6


class Conv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> None:
        super().__init__(inputs, outputs, size, stride, padding=size // 2)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        images = super().forward(x.flatten(0, 1).permute(0, 3, 1, 2))
        return images.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])


class Norm(nn.GroupNorm):
    def __init__(self, channels: int, config: ModelConfig) -> None:
        super().__init__(NORM_GROUPS, channels, GROUP_NORM_EPS)
        self.across_frames = config.norm == "temporal"

    def forward(self, x: Tensor) -> Tensor:
        pooled = x.flatten(1, 2) if self.across_frames else x.flatten(0, 1)
        return super().forward(pooled.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(x.shape)


class Residual(nn.Module):
    def __init__(
        self, inputs: int, width: int, config: ModelConfig, modulated: bool = True
    ) -> None:
        super().__init__()
        self.modulation = nn.Linear(4 * config.unet.width, 2 * width) if modulated else None
        self.norm1, self.conv1 = Norm(inputs, config), Conv(inputs, width)
        self.norm2, self.conv2 = Norm(width, config), Conv(width, width)
        self.skip = nn.Identity() if inputs == width else nn.Linear(inputs, width)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        h = self.norm2(self.conv1(F.silu(self.norm1(x))))
        if self.modulation is not None:
            scale, shift = self.modulation(embedding).chunk(2, -1)
            h = h * (1 + scale) + shift
        return self.conv2(F.silu(h)) + self.skip(x)


class Attention(nn.Module):
    def __init__(self, width: int, config: ModelConfig, kind: str) -> None:
        super().__init__()
        self.heads, self.kind = config.unet.heads, kind
        self.causal = config.causal and kind == "temporal"
        inner = self.heads * config.unet.head_dim
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * inner, bias=False), nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x).flatten(2, 3)
        if self.kind == "temporal":
            update = self._attend(y.transpose(1, 2)).transpose(1, 2)
        else:
            update = self._attend(y) if self.kind == "spatial" else self._attend_linearly(y)
        return x + update.reshape(x.shape)

    def _attend(self, y: Tensor) -> Tensor:
        """Along the second last axis, with whichever kernel PyTorch picks."""
        qkv = self.qkv(y.flatten(0, 1)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        if self.kind == "temporal":
            q, k = rotary(q), rotary(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2)).reshape(y.shape)

    def _attend_linearly(self, y: Tensor) -> Tensor:
        """As in ours, values and the output projection act on one small matrix a frame."""
        y, by_head = y.flatten(0, 1), (self.heads, -1)
        w_q, w_k, w_v = self.qkv.weight.chunk(3)
        q, k = F.linear(y, w_q).unflatten(2, by_head).softmax(3), F.linear(y, w_k).softmax(1)
        pooled = (k.mT @ y).unflatten(1, by_head) * q.shape[3] ** -0.5
        values = pooled @ w_v.unflatten(0, by_head).mT
        mixer = values @ self.out.weight.T.unflatten(0, by_head)
        return torch.baddbmm(self.out.bias, q.flatten(2), mixer.flatten(1, 2))


class Stage(nn.Module):
    def __init__(self, inputs: int, width: int, config: ModelConfig, level: int) -> None:
        super().__init__()
        sizes = config.unet
        self.block1, self.block2 = Residual(inputs, width, config), Residual(width, width, config)
        self.space = self.time = nn.Identity()
        if level not in sizes.levels_without_attention:
            linear = sizes.linear_attention and level < len(sizes.multipliers) - 1
            self.space = Attention(width, config, "linear" if linear else "spatial")
            self.time = Attention(width, config, "temporal")

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        return self.time(self.space(self.block2(self.block1(h, embedding), embedding)))


class UNet(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.width = width = config.unet.width
        widths = [width, *(width * multiplier for multiplier in config.unet.multipliers)]
        levels, widest = range(len(widths) - 1), widths[-1]
        self.level1, self.level2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, 4 * width)
        self.stem = Conv(3, width, size=7)
        attends = config.unet.stem_attention
        self.stem_time = Attention(width, config, "temporal") if attends else nn.Identity()
        self.down = nn.ModuleList(Stage(widths[i], widths[i + 1], config, i) for i in levels)
        self.downsample = nn.ModuleList(Conv(w, w, stride=2) for w in widths[1:-1])
        self.middle_block1 = Residual(widest, widest, config)
        self.middle_space = Attention(widest, config, "spatial")
        self.middle_time = Attention(widest, config, "temporal")
        self.middle_block2 = Residual(widest, widest, config)
        self.up = nn.ModuleList(Stage(2 * widths[i + 1], widths[i], config, i) for i in levels)
        self.upsample = nn.ModuleList(Conv(w, w) for w in widths[1:-1])
        self.head_block = Residual(2 * width, width, config, modulated=False)
        self.head = nn.Linear(width, 3)

    def forward(self, x: Tensor, levels: Tensor) -> Tensor:
        """`x` is [batch, time, height, width, 3], and `levels` is [batch, time]."""
        embedding = F.silu(self.level2(F.silu(self.level1(sinusoids(levels, self.width)))))
        embedding = embedding[:, :, None, None]
        h = self.stem_time(self.stem(x))
        skips = [h]
        for level, stage in enumerate(self.down):
            h = stage(h, embedding)
            skips.append(h)
            if level < len(self.downsample):
                h = self.downsample[level](h)
        h = self.middle_time(self.middle_space(self.middle_block1(h, embedding)))
        h = self.middle_block2(h, embedding)
        for level in reversed(range(len(self.up))):
            h = self.up[level](torch.cat([h, skips.pop()], -1), embedding)
            if level:
                doubled = h[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1)
                h = self.upsample[level - 1](doubled.flatten(4, 5).flatten(2, 3))
        return self.head(self.head_block(torch.cat([h, skips.pop()], -1), embedding))
