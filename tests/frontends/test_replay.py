"""The replay accepts what rounding explains, and nothing more."""

from dataclasses import replace

import pytest
import torch

from certgsvd.core.errors import InputError
from certgsvd.frontends.replay import replay
from tests.nets import build


def cancelling(sign):
    """The logit is ±2²⁰ exactly, but 0 in float32, which loses the 2⁻³⁰."""

    def body(builder, x):
        ones = builder.dense(x, torch.zeros(2, 1), torch.tensor([1, sign * 2.0**-30]))
        logit = builder.dense(ones, torch.full((1, 2), 2.0**50), torch.tensor([-(2.0**50)]))
        return builder.activation(logit, "sigmoid")

    return build((1,), body)


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_that_a_saturated_curve_hides_is_allowed_for(sign):
    network = replace(cancelling(sign), original=lambda x: torch.full((len(x), 1), 0.5))
    assert float(network(torch.zeros(1, 1))) == (sign > 0)
    replay(network)
    with pytest.raises(InputError, match="more than rounding explains"):
        replay(network, torch.float64)


def test_the_rounding_of_a_large_mean_is_allowed_for():
    """Two entries normalise to ±1 however they are rounded, but not if their mean is."""
    network = build((2,), lambda b, x: b.normalize(b.affine(x, shift=1e4), 1e-12, True))

    def original(x, error=0.0):
        x = x.float() + 1e4
        x = x - x.mean(1, keepdim=True)
        return x * (x.square().mean(1, keepdim=True) + 1e-12).rsqrt() + error

    replay(replace(network, original=original))
    with pytest.raises(InputError, match="more than rounding explains"):
        replay(replace(network, original=lambda x: original(x, error=0.5)))
