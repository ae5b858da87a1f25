"""Our DiT against the benchmark's PyTorch one, which shares no code with it."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from cct_jax.models.config import DiTConfig, ModelConfig
from cct_jax.models.network import Network
from cct_jax.stages.probe import random_params

pytestmark = pytest.mark.slow

SIZES = DiTConfig(width=32, depth=2, heads=2, patch=4)


def in_torch_layout(params):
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


def test_outputs_and_gradients_match():
    torch = pytest.importorskip("torch")
    from tools.benchmarks.torch_dit import DiT

    network, rng = Network(ModelConfig("dit", dit=SIZES)), np.random.default_rng(0)
    params = random_params(network, seed=0)
    x, d_out = rng.standard_normal((2, 2, 5, 8, 12, 3), np.float32)  # frames that are not square
    levels = rng.integers(1000, size=(2, 5))

    @jax.jit
    def ours(params, x):
        out, pull_back = jax.vjp(lambda params, x: network.denoise(params, x, levels), params, x)
        return out, *pull_back(d_out)

    out, d_params, d_x = jax.device_get(ours(params, x))
    found = in_torch_layout(d_params) | {"out": out, "x": d_x}

    peer, peer_x = DiT(SIZES), torch.tensor(x, requires_grad=True)
    peer.load_state_dict({name: torch.tensor(v) for name, v in in_torch_layout(params).items()})
    peer_out = peer(peer_x, torch.tensor(levels))
    peer_out.backward(torch.tensor(d_out))
    expected = {name: param.grad for name, param in peer.named_parameters()}
    expected |= {"out": peer_out.detach(), "x": peer_x.grad}

    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert np.linalg.norm(found[name] - value.numpy()) < 1e-4 * value.norm().item(), name
