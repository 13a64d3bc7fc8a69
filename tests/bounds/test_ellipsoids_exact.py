"""The checking pass against the same recursion in rationals, where rounding decides the outcome."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from certgsvd.bounds.ellipsoids.check import check_section
from certgsvd.bounds.ellipsoids.relaxation import relax
from certgsvd.errors import ProofFailure
from certgsvd.frontends import layers
from certgsvd.graph import linear
from tests.bounds.ellipsoid_helpers import climbed, whole
from tests.nets import build
from tests.random_graphs import randn
from tests.rigor.exact import rational


def eliminated(matrix, count):
    """The Schur complement of the first rows, whose own block must be positive definite."""
    for _ in range(count):
        assert matrix[0, 0] > 0
        matrix = matrix[1:, 1:] - np.outer(matrix[1:, 0] / matrix[0, 0], matrix[0, 1:])
    return matrix


def matrices_of(node):
    """For each input of a linear node whose entries are all stored weights, its matrix."""
    basis = torch.eye(node.size, dtype=torch.float64).view(-1, *node.shape)
    return [rational(part.reshape(node.size, -1)) for part in linear.adjoint(node, basis)]


def exact_matrix(graph, multipliers):
    """The output's M. `picks` reads each live tensor off the joint vector."""
    joint = rational(torch.eye(graph.input.size))
    picks = {0: joint}
    for node in graph.nodes[1:]:
        noise = rational(torch.zeros(node.size))
        if node.is_linear:
            rows = sum(part @ picks[i] for part, i in zip(matrices_of(node), node.inputs, strict=True))
        else:
            parts = (multipliers[node.op.key], node.op.center, node.op.radius)
            limits, center, radius = (rational(part.expand(node.shape).flatten()) for part in parts)
            pick = picks[node.inputs[0]]
            border = pick @ joint
            bordered = np.block([[np.diag(limits) - border @ pick.T, border], [border.T, -joint]])
            joint, rows, noise = -eliminated(bordered, node.size), center[:, None] * pick, radius**2 * limits
        picks = {i: pick for i, pick in picks.items() if graph.consumers[i][-1] > node.index}
        picks[node.index] = rows
        stacked = np.concatenate(list(picks.values()))
        joint = stacked @ joint @ stacked.T
        joint[-node.size :, -node.size :] += np.diag(noise)
        ends = np.cumsum([len(pick) for pick in picks.values()])[:-1]
        picks = dict(zip(picks, np.split(rational(torch.eye(len(joint))), ends), strict=True))
    return joint


def nearly_rank_one(rows, columns):
    """A matrix whose rows nearly agree."""
    return randn(1, columns) + 1e-7 * randn(rows, columns)


def cancelling(rows, columns):
    """A matrix that nearly sends equal entries to 0."""
    weight = randn(rows, columns)
    return weight - weight.mean(1, keepdim=True)


def dense_net(inputs, slope, scale):
    def body(builder, x):
        x = builder.dense(x, scale * nearly_rank_one(3, inputs))
        x = builder.add(x, builder.activation(x, "leaky_relu", slope))
        return builder.dense(builder.dense(x, cancelling(3, 3)), randn(2, 3))

    return build((inputs,), body).graph, 0


def circular_net(stride, slope, scale):
    def conv(builder, x, weight, step):
        x = layers.pad(builder, x, [(0, 0), (0, 0), (1, 0)], "circular")
        return layers.conv(builder, x, weight, None, stride=[step], dilation=[1], margins=[(0, 0)], groups=1)

    def body(builder, x):
        x = conv(builder, x, scale * nearly_rank_one(2, 2)[:, None], stride)
        x = conv(builder, builder.activation(x, "leaky_relu", slope), cancelling(2, 2).T[None], 1)
        return builder.dense(x, randn(2, 3))

    graph = build((1, 1, 3 * stride), body).graph
    return graph, graph.output.index - 1


def at_the_edge(relaxation):
    """The ellipsoid for the least multiple of some multipliers that is accepted, and that multiple."""
    ((key, direction),) = climbed(relaxation)[1].items()
    low, high = 1e-300, 1.0
    while low < (middle := low**0.5 * high**0.5) < high * (1 - 1e-15):
        try:
            check_section(relaxation, lambda sector: [middle * direction])
            high = middle
        except ProofFailure:
            low = middle
    return key, high * direction


@pytest.mark.parametrize("scale", [1.0, 1e-140])
@pytest.mark.parametrize("slope", [0.0, 1 - 1e-12], ids=["relu", "nearly linear"])
@pytest.mark.parametrize("net, size", [(dense_net, 2), (dense_net, 4), (circular_net, 1), (circular_net, 2)])
def test_the_proved_matrix_lies_above_the_exact_one(net, size, slope, scale):
    graph, handover = net(size, slope, scale)
    relaxation = relax(graph, whole(graph, handover), {})
    key, least = at_the_edge(relaxation)
    for multipliers in (least, 2 * least):
        ellipsoid = check_section(relaxation, lambda sector, own=multipliers: [own])
        generators = rational(ellipsoid.generators.mid) * Fraction(ellipsoid.scale.value)
        exact = exact_matrix(relaxation.graph, {key: multipliers})
        assert eliminated(generators @ generators.T - exact, len(exact)).size == 0
