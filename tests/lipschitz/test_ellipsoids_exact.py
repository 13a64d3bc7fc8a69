"""The checking pass against the same recursion in rationals, where rounding decides the outcome."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch

from certgsvd.core.ellipsoids import dense, frequency, steps
from certgsvd.core.ellipsoids.check import check_section
from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import linear
from certgsvd.frontends import layers
from tests.lipschitz.ellipsoid_helpers import climbed, whole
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


def assert_above(proved, exact):
    assert eliminated(proved - exact, len(exact)).size == 0


def exact_matrix(graph, multipliers, start=None):
    """The output's M, from the input's. `picks` reads each live tensor off the joint vector."""
    picks = {0: rational(torch.eye(graph.input.size))}
    joint = picks[0] if start is None else start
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


def circular_conv(builder, x, weight, step):
    x = layers.pad(builder, x, [(0, 0), (0, 0), (1, 0)], "circular")
    return layers.conv(builder, x, weight, None, stride=[step], dilation=[1], margins=[(0, 0)], groups=1)


def circular_net(stride, slope, scale):
    def body(builder, x):
        x = circular_conv(builder, x, scale * nearly_rank_one(2, 2)[:, None], stride)
        x = circular_conv(builder, builder.activation(x, "leaky_relu", slope), cancelling(2, 2).T[None], 1)
        return builder.dense(x, randn(2, 3))

    graph = build((1, 1, 3 * stride), body).graph
    return graph, graph.output.index - 1


def least_accepted(step, direction):
    """The least multiple of the multipliers that `step` takes, where 1 is enough."""
    low, high = 1e-300, 1.0
    while low < (middle := low**0.5 * high**0.5) < high:
        try:
            step(middle * direction)
            high = middle
        except ProofFailure:
            low = middle
    return high * direction


@pytest.mark.parametrize("slope, scale", [(0.0, 1.0), (0.0, 1e-140), (1 - 1e-12, 1.0)])
@pytest.mark.parametrize("net, size", [(dense_net, 2), (dense_net, 4), (circular_net, 2)])
def test_a_whole_pass(net, size, slope, scale):
    graph, handover = net(size, slope, scale)
    relaxation = relax(graph, whole(graph, handover), {})
    ((key, direction),) = climbed(relaxation)[1].items()

    def step(multipliers):
        return check_section(relaxation, lambda sector: [multipliers])

    least = least_accepted(step, direction)
    for multipliers in (least, 2 * least):
        ellipsoid = step(multipliers)
        generators = rational(ellipsoid.generators.mid) * Fraction(ellipsoid.scale.value)
        assert_above(generators @ generators.T, exact_matrix(relaxation.graph, {key: multipliers}))


# In a whole pass, one step's allowance can hide that the next has none. So each also starts from an exact M.


def singular(size):
    """A matrix of rank one, with no rounding in it."""
    column = torch.randint(1, 2**20, (size, 1)).double() / 2**20
    return column @ column.T


def last_stage(shape, body):
    graph = build(shape, body).graph
    relaxation = relax(graph, whole(graph), {})
    return relaxation.graph, relaxation.dense_stages[-1]


def advancing(start, stage):
    node = stage.sector
    return lambda own: dense.advance(start, stage, steps.weigh(node.op, own, node.shape, node.shape))


@pytest.mark.parametrize("seed", range(6))
def test_the_sector_step(seed):
    torch.manual_seed(seed)
    graph, stage = last_stage((4,), lambda b, x: b.activation(x, "leaky_relu", 0.3))
    start = singular(4)
    least = least_accepted(advancing(start, stage), 8 + randn(4))
    for own in (least, 2 * least):
        assert_above(rational(advancing(start, stage)(own)), exact_matrix(graph, {"1": own}, rational(start)))


def test_the_linear_step(monkeypatch):
    monkeypatch.setattr(steps, "through_sector", lambda matrix, *others: matrix)
    graph, stage = last_stage(
        (4,), lambda b, x: b.dense(b.dense(b.activation(x, "leaky_relu", 1.0), randn(5, 4)), randn(6, 5))
    )
    start, own = singular(4), torch.full((4,), 8.0).double()
    first, second = (rational(node.op.weight) for node in graph.nodes[2:])
    assert_above(
        rational(advancing(start, stage)(own)), second @ first @ rational(start) @ (second @ first).T
    )


@pytest.mark.parametrize("error", [0.0, 2.0**-30, 2.0**-22])
def test_the_factor_step(error):
    graph, stage = last_stage((4,), lambda b, x: b.activation(x, "leaky_relu", 1 - 2.0**-50))
    rows = randn(4, 1)
    step = advancing(dense.Factor(rows, torch.full((4,), error).double()), stage)
    least = least_accepted(step, 1e6 * (8 + randn(4)))
    for own, signs in itertools.product((least, 2 * least), (rows.sign(), randn(4, 1).sign())):
        factor = rational(rows) + rational(error * signs)
        assert_above(rational(step(own)), exact_matrix(graph, {"1": own}, factor @ factor.T))


def test_the_linear_step_at_frequency_zero(monkeypatch):
    monkeypatch.setattr(steps, "through_sector", lambda blocks, *others: blocks)
    weight, start = cancelling(6, 4).view(6, 2, 2), singular(1).expand(2, 2)
    graph = build((1, 2, 3), lambda b, x: circular_conv(b, b.activation(x, "relu"), weight, 1)).graph
    stage = relax(graph, whole(graph, graph.output.index), {}).frequency_stages[-1]
    sector = stage.sector.op
    weights = steps.weigh(sector, torch.ones(sector.groups).double(), sector.groups, sector.groups)
    found = frequency.advance(frequency.Spectrum((3,), start[None].cdouble()), stage, weights)
    symbol = rational(weight).sum(2)
    assert_above(rational(found.blocks[0].real), symbol @ rational(start) @ symbol.T)


def test_the_handover():
    weight, start = randn(24, 6), singular(2)
    _, stage = last_stage((1, 2, 3), lambda b, x: b.dense(b.reshape(x, (6,)), weight))
    found = frequency.hand_over(frequency.Spectrum((3,), start[None].cdouble()), stage)
    assert_above(rational(found), rational(weight) @ rational(start.kron(torch.eye(3))) @ rational(weight).T)
