"""LayerNorm and RMSNorm written by hand in torch, and the near misses that are not one."""

import pytest
import torch
import torch.nn.functional as F

import certgsvd
from certgsvd.core.graph import ops
from tests.frontends.test_pytorch_modern import checked
from tests.frontends.test_pytorch_trace import Apply
from tests.nets import curves_of

LAST = {"dim": -1, "keepdim": True}
GAIN = torch.linspace(-2, 3, 6, dtype=torch.float64)


def centered(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def with_var_mean(x):
    variance, mean = torch.var_mean(x, (1, 2), correction=0, keepdim=True)
    return (x - mean) * (variance + 0.1).rsqrt()


def test_each_spelling_is_torchs_function_with_one_norm():
    spellings = [
        lambda x: x * torch.rsqrt(x.pow(2).mean(**LAST) + 1e-2),
        lambda x: x / (1e-2 + (x * x).sum(1, keepdim=True)).sqrt(),
        lambda x: (x.square().mean(**LAST) + 1) ** -0.5 * x,
        lambda x: x * (1 / (x.square().mean(**LAST) + 1).sqrt()),
        lambda x: centered(x, 1) / (centered(x, 1).pow(2).mean(1, keepdim=True) + 0.1).sqrt(),
        lambda x: GAIN * centered(x) / (x.var(-1, False, True) + 0.1).sqrt() + 1,
        lambda x: centered(x) / (x.var(**LAST) + 0.1).sqrt(),
        with_var_mean,
    ]
    curved = [type(node.op) for node in checked((3, 6), *spellings).nodes[1:] if not node.is_linear]
    assert curved == [ops.Normalize] * len(spellings)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.normalize(x, dim=-1),
        lambda x: x / (x.square().mean(**LAST).sqrt() + 1e-9),
        lambda x: x / x.norm(**LAST),
        lambda x: x / (x.square().mean(-1) + 1).sqrt(),
        lambda x: (x + 1e-9) / (x.square().mean(**LAST) + 1).sqrt(),
    ],
)
def test_a_near_miss_stays_a_quotient(function):
    network = certgsvd.trace(Apply(function), torch.zeros(1, 3, 3))
    assert "reciprocal" in curves_of(network)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x / (x.var(**LAST) + 1).sqrt(), "variance"),
        (lambda x: centered(x, 1) / (x.var(**LAST) + 1).sqrt(), "variance"),
        (lambda x: x.sub(x.mean(**LAST), alpha=1 + 1e-9) / (x.var(**LAST) + 1).sqrt(), "variance"),
        (lambda x: centered(x) / (x.std(**LAST) + 1e-9), "standard deviation"),
    ],
)
def test_a_near_miss_is_refused(function, cause):
    with pytest.raises(certgsvd.UnsupportedModel, match=cause):
        certgsvd.trace(Apply(function), torch.zeros(1, 3, 3))
