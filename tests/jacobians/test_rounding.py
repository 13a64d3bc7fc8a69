"""A bound is itself rounded. These compare it with its formula in exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

from certgsvd.core.jacobians.bounds import axes_of, entry_bounds, norm_bounds
from certgsvd.core.jacobians.secants import System
from certgsvd.core.lipschitz import norms
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.lipschitz.witness import slopes_down
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.scalar import ONE, UpperBound
from certgsvd.frontends import layers
from tests.nets import build
from tests.rigor.exact import floats, rational
from tests.rigor.worst_case import Erring

ONES = torch.ones(1, 4096, dtype=torch.float64)


def test_a_witness_s_sums_are_rounded_against_it():
    with Erring(1):
        assert slopes_down(Ball.exact(ONES), floats([[1.0], [0.0]]), 1) <= 4096
    with Erring(-1):
        assert slopes_down(Ball.exact(ONES[:, :1]), torch.cat([ONES, 0 * ONES]), 1) <= 1 / 4096


def test_a_sum_of_the_outputs_constants_is_rounded_up():
    graph = build((1, 2), lambda b, x: b.softmax(x, 1)).graph
    with Erring(-1):
        assert norms.in_norm(graph, {}, UpperBound.of(1e9), OutputEllipsoid(4096, ONE), 1).value >= 4096


def test_absolute_gains_are_rounded_up():
    node, gains = build((64,), lambda b, x: b.activation(x, "leaky_relu", 3.0)).graph.output, torch.rand(64)
    gains = gains.double() / 7
    assert (rational(norms._steeper(node, {}, gains)) >= 3 * rational(gains)).all()

    fork = build((1,), lambda b, x: b.concat([x, b.affine(x, scale=floats([2.0**-60]))], 0)).graph
    assert norms._column_sums(fork, {}, floats([[1.0]])) > 1

    def pooled(b, x):
        return layers.max_pool(b, x, [layers.sliding_windows(b, 3, 2, 1, 1, (0, 0), False)])

    node = next(node for node in build((1, 1, 3), pooled).graph.nodes[1:] if not node.is_linear)
    assert Fraction(float(norms._back(node, {}, floats([1, 2.0**-60]).view(1, *node.shape))[0].max())) > 1


@pytest.mark.parametrize("norm", [1.0, 2.0, math.inf, None])
def test_a_long_system_s_sums_are_covered(norm):
    """Each of 1,024 symbols equals the input, and the output is their sum."""
    matrix = torch.zeros(1, 1025, 1025, dtype=torch.float64)
    matrix[0, :-1, 0] = matrix[0, -1, 1:] = 1
    system = System(matrix, (1024,), floats([0.5]), torch.zeros(1, 1024).long()).transposed()
    with Erring(-1):
        found = entry_bounds(system) if norm is None else norm_bounds(system, norm, axes_of(system))
    assert 1024.5 <= found.min() < 1024.5001
