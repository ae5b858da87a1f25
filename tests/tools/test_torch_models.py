"""Our models against the benchmark's PyTorch ones, which share no code with them."""

import re

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from cct_jax._support import settings
from cct_jax.config import RunConfig
from cct_jax.models.config import DiTConfig, ModelConfig, UNetConfig
from tests.helpers import model_of
from tools.benchmarks import cases

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

SIZES = DiTConfig(width=32, depth=2, heads=2, patch=4)


def dit_layout(params):
    """Names and axes as the PyTorch model has them: there, each block owns its modulation."""
    tensors = {}
    for (*path, kind), value in flatten_dict(params).items():
        leaf, value = "weight" if kind == "kernel" else "bias", np.array(value.T)
        if path == ["modulation"]:
            *blocks, head = np.split(value, 9 * SIZES.width * np.arange(1, SIZES.depth + 1))
            tensors |= {f"blocks.{i}.modulation.{leaf}": part for i, part in enumerate(blocks)}
            tensors[f"modulation.{leaf}"] = head
        elif len(path) == 2:
            layer, block = path[0][:-1], path[0][-1]
            owner = "" if layer == "mlp" else f"{layer}."
            tensors[f"blocks.{block}.{owner}{path[1]}.{leaf}"] = value
        else:
            tensors[f"{path[0]}.{leaf}"] = value
    return tensors


def unet_layout(params):
    tensors = {}
    for name, value in flatten_dict(params, sep=".").items():
        name = re.sub(r"^upsample(\d)", lambda match: f"upsample{int(match[1]) - 1}", name)
        name = re.sub(r"^(down|up|downsample|upsample)(\d)", r"\1.\2", name)
        name = re.sub("[._]bias$", ".bias", re.sub("[._](kernel|scale)$", ".weight", name))
        tensors[name] = np.array(value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T)
    return tensors


def test_the_dit_matches():
    from tools.benchmarks.torch_dit import DiT

    assert_equal_outputs_and_gradients(ModelConfig("dit", dit=SIZES), dit_layout, DiT(SIZES))


@pytest.mark.parametrize(
    "model",
    [
        ModelConfig(unet=UNetConfig(16, (1, 2), heads=2, head_dim=8)),
        ModelConfig(
            norm="frame", causal=False, unet=UNetConfig(16, (2, 1, 1), 2, 8, (1, 2), False, False)
        ),
    ],
    ids=["the paper's design", "every other choice"],
)
def test_the_unet_matches(model):
    from tools.benchmarks.torch_unet import UNet

    assert_equal_outputs_and_gradients(model, unet_layout, UNet(model))


@pytest.mark.parametrize("backbone", cases.BACKBONES.values(), ids=cases.BACKBONES)
def test_the_loss_and_the_ddim_step_have_no_graph_break(backbone):
    from tools.benchmarks.peers import our_design

    config = settings.replace(RunConfig(), cases.SIZES["tiny"])
    peer = our_design(settings.replace(config, backbone | {"model.unet.multipliers": (1, 2)}))
    levels = torch.ones(peer.video.shape[:2], dtype=int)
    with torch.autocast("cpu", torch.bfloat16):
        for function in (peer.loss, peer.ddim):
            traced = torch.compile(function, backend="eager", fullgraph=True)  # generates no code
            assert traced(peer.video, levels).isfinite().all()


def assert_equal_outputs_and_gradients(model, in_torch_layout, peer):
    network, rng = model_of(model), np.random.default_rng(0)
    params = network.random_params(seed=0)
    x, d_out = rng.standard_normal((2, 2, 5, 8, 12, 3), np.float32)  # frames that are not square
    levels = rng.integers(1000, size=(2, 5))

    @jax.jit
    def ours(params, x):
        out, pull_back = jax.vjp(lambda params, x: network.denoise(params, x, levels), params, x)
        return out, *pull_back(d_out)

    out, d_params, d_x = jax.device_get(ours(params, x))
    found = in_torch_layout(d_params) | {"out": out, "x": d_x}

    peer.load_state_dict({name: torch.tensor(v) for name, v in in_torch_layout(params).items()})
    peer_x = torch.tensor(x, requires_grad=True)
    peer_out = peer(peer_x, torch.tensor(levels))
    peer_out.backward(torch.tensor(d_out))
    expected = {name: param.grad for name, param in peer.named_parameters()}
    expected |= {"out": peer_out.detach(), "x": peer_x.grad}

    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert np.linalg.norm(found[name] - value.numpy()) < 1e-4 * value.norm().item(), name
