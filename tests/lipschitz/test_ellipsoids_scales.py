"""The search for multipliers at scales far from 1."""

import pytest
import torch

from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.errors import ProofFailure
from certgsvd.search.ellipsoids.ascent import Ascent, widened
from tests.lipschitz.ellipsoid_helpers import block_bound, proved, whole
from tests.nets import build, mlp, random_layers


def with_a_constant_branch(scale):
    (first, second), _ = random_layers(4, 6, 6)

    def body(builder, x):
        hidden = builder.activation(builder.dense(x, first * scale, None), "relu")
        idle = builder.activation(builder.dense(x, 0 * first, None), "tanh")
        return builder.activation(builder.dense(builder.add(hidden, idle), second, None), "relu")

    return build((4,), body).graph


def test_a_constant_branch_costs_nothing_at_any_scale():
    bounds = []
    for scale in (1.0, 1e-30):
        torch.manual_seed(0)
        graph = with_a_constant_branch(scale)
        upper = proved(graph)[0].upper
        assert upper < block_bound(graph)
        bounds.append(float(upper) / scale)
    assert bounds[1] == pytest.approx(bounds[0], rel=0.02)


def test_a_hopeless_widening_is_a_failed_proof_not_an_overflow():
    graph = mlp(random_layers(2, 2, 2, 2)[0]).graph
    relaxed = relax(graph, whole(graph), {}).graph
    ascent = Ascent(relaxed, 2, torch.float64, 0)
    ascent.step()
    with pytest.raises(ProofFailure):
        widened(relaxed, ascent.multipliers(), 1e100)
