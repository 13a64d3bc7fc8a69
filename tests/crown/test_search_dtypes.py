"""The search for slopes runs in float32 through every nonlinear op, with layers after it."""

import math

import pytest
import torch

from certgsvd.core.crown.region import Region
from tests.crown.passes import margin_bounds, optimise_slopes
from tests.nets import build

OPS = {
    "length": lambda builder, x: builder.length(x),
    "length with eps": lambda builder, x: builder.length(x, 0.1),
    "layer norm": lambda builder, x: builder.normalize(x, 0.1, True),
    "rms norm": lambda builder, x: builder.normalize(x, 0.1, False),
    "softmax": lambda builder, x: builder.softmax(x, 1),
    "log-softmax": lambda builder, x: builder.softmax(x, 1, log=True),
    "multiply": lambda builder, x: builder.multiply(x, x),
    "matmul": lambda builder, x: builder.matmul(x, x),
}


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("op", OPS)
def test_slopes_are_found_and_prove_a_bound(op, norm):
    def body(builder, x):
        y = OPS[op](builder, builder.activation(builder.dense(x, torch.randn(2, 2), None), "tanh"))
        return builder.dense(y, torch.randn(1, y.shape[-1]), None)

    network, x = build((2, 2), body), torch.randn(1, 2, 2, dtype=torch.float64)
    task = network.graph, Region(x, x.new_full((1,), 0.01), norm), torch.eye(2, dtype=torch.float64)[None]
    slopes = optimise_slopes(*task, arithmetic="float32", steps=2)
    lost = network(x) - margin_bounds(*task, arithmetic="float32", slopes=slopes)
    assert ((lost > 0) & (lost < 1)).all()
