"""Distances that are carried through a graph, against pairs of runs and exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

from certgsvd.core.graph import linear
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.ops import PRODUCTS
from certgsvd.core.lipschitz import distances
from certgsvd.core.lipschitz.blocks import Matrices, Unit, bound_units
from certgsvd.core.lipschitz.distances import Distances, Unsigned, length_up
from certgsvd.core.rigor.scalar import UpperBound
from certgsvd.search.ellipsoids.matrices import block_bounds
from tests.lipschitz.ellipsoid_helpers import proved
from tests.nets import build, jacobian, mlp, random_layers
from tests.random_graphs import randn, random_convnet, random_graph
from tests.rigor.exact import floats, rational, scattered

DRAWN = [*map(random_graph, range(24)), *(random_convnet(seed)[0] for seed in range(8))]
GRAPHS = [net.graph for net in DRAWN if not any(isinstance(node.op, PRODUCTS) for node in net.graph.nodes)]


def lengths(batch):
    return batch.flatten(1).norm(dim=1)


def run(graph, x, error):
    """Each node's value, if it adds `error(node, the values so far, with its own)`."""
    values = []
    for node in graph.nodes:
        values.append(VALUE_RULES[type(node.op)](node, *(values[i] for i in node.inputs)) if values else x)
        values[-1] = values[-1] + error(node, values)
    return values


def steepest_errors(graph, x, readout):
    """For each node, the direction in which an error raises the readout of the output fastest."""
    errors = [x.new_zeros(len(x), *node.shape, requires_grad=True) for node in graph.nodes]
    output = run(graph, x, lambda node, values: errors[node.index])[-1]
    return torch.autograd.grad((output.flatten(1) * readout).sum(), errors)


def carried(graph, errors, sections=(), units=None):
    """The bounds, for errors of those lengths by node; the input's is the distance at the start."""
    own = Distances(graph, block_bounds(graph, {}) if units is None else units, sections)
    found = own.carry(floats(errors.get(0, 0.0)), lambda node, _: floats(errors.get(node.index, 0.0)))
    return [float(found[node.index]) for node in graph.nodes]


def assert_holds(graph, sections):
    x = randn(16, *graph.input.shape)
    directions, exact = steepest_errors(graph, x, randn(16, graph.output.size)), run(graph, x, lambda *_: 0)
    units, every = block_bounds(graph, {}), range(len(graph.nodes))
    own = Distances(graph, units, sections)
    # Each pair of runs errs at few nodes, so that no other node's slack hides one.
    sizes = 0.01 * (torch.rand(len(every), 16) < 2 / len(every)).double()
    bounds = own.carry(sizes[0], lambda node, _: sizes[node.index])

    def error(node, values):
        flat = directions[node.index].flatten(1)
        scaled = flat / flat.norm(dim=1, keepdim=True) * sizes[node.index, :, None]
        return scaled.nan_to_num(0, 0, 0).view_as(values[-1])

    for index, value in enumerate(run(graph, x, error)):
        assert (lengths(value - exact[index]) <= bounds[index] + 1e-13 * lengths(value)).all()


@pytest.mark.parametrize("graph", GRAPHS)
def test_two_runs_stay_within_the_distances(graph):
    assert_holds(graph, ())


def test_two_runs_stay_within_the_distances_of_a_proved_section():
    graph = mlp(*random_layers(3, 8, 8, 2)).graph
    sections = proved(graph)[0].sections
    assert carried(graph, {0: 1.0}, sections)[-1] < 0.9 * carried(graph, {0: 1.0})[-1]
    assert_holds(graph, sections)


def branches(b, x):
    """Every constant is reached where x > 0."""
    left = b.affine(b.affine(x, scale=2.0), scale=3.0)
    return b.add(b.activation(left, "relu"), b.dense(x, floats([[5.0]])))


@pytest.mark.parametrize("erring", range(6))
def test_an_error_at_any_node_is_carried_exactly(erring):
    graph = build((1,), branches).graph
    moved = run(graph, floats([[0.0]]), lambda node, _: float(node.index == erring))
    for value, bound in zip(moved, carried(graph, {erring: 1.0}), strict=True):
        assert float(value) <= bound <= float(value) * (1 + 1e-9) + 1e-100


def test_a_node_is_told_the_sum_of_its_inputs_distances():
    graph, told = build((1,), branches).graph, []
    Distances(graph, block_bounds(graph, {}), ()).carry(floats(1.0), lambda _, d: told.append(d) or 0 * d)
    for distance, exact in zip(told, [1, 2, 6, 1, 11], strict=True):
        assert exact <= distance <= exact * (1 + 1e-9)


@pytest.mark.parametrize("scale", [1.0, 2.0**-600])
def test_a_concatenation_joins_distances_by_their_squares(scale):
    graph = build((1,), lambda b, x: b.concat([b.affine(x, scale=3.0), b.affine(x, scale=4.0)], 0)).graph
    assert 5 * scale <= carried(graph, {0: scale})[-1] <= 5 * scale * (1 + 1e-9) + 1e-100


def test_a_gain_that_underflows_inside_a_chain_is_not_lost():
    def body(b, x):
        for scale in [2.0**-400] * 3 + [2.0**400] * 3:
            x = b.affine(x, scale=scale)
        return x

    graph = build((1,), body).graph
    assert carried(graph, {0: 2.0**600}, units=bound_units(graph, {}, Matrices()))[-2] >= 2.0**200


def test_a_section_s_bound_serves_what_enters_it_and_not_what_arises_inside():
    """Each section is x ↦ x − relu(x), whose constant is 1, where its blocks give 2."""

    def body(b, x):
        for _ in range(2):
            x = b.affine(x, scale=3.0)
            x = b.add(x, b.affine(b.activation(x, "relu"), scale=-1.0))
        return x

    graph = build((1,), body).graph
    sections = [Unit(graph.nodes[start + 1 : start + 4], UpperBound.of(1), start) for start in (1, 5)]
    for erring, gain in enumerate([9, 3, 3, 3, 3, 1, 1, 1, 1]):
        assert gain <= carried(graph, {erring: 1.0}, sections)[-1] <= gain * (1 + 1e-9)


def test_a_chain_s_own_bound_serves_what_enters_it():
    graph = build((1,), lambda b, x: b.dense(b.dense(x, floats([[1.0], [1.0]])), floats([[1.0, -1.0]]))).graph
    assert carried(graph, {0: 1.0})[-1] < 1e-6 and carried(graph, {1: 1.0})[-1] >= math.sqrt(2)


@pytest.mark.parametrize(("few", "gain"), [(4, math.sqrt(2)), (3, 2.0)])
def test_a_large_weight_inside_a_chain_takes_its_unsigned_norm(few, gain, monkeypatch):
    monkeypatch.setattr(distances, "FEW_WEIGHTS", few)
    graph = build((2,), lambda b, x: b.dense(b.affine(x, scale=2.0), floats([[1, 1], [1, -1]]))).graph
    assert gain <= carried(graph, {1: 1.0})[-1] <= gain * (1 + 1e-6)


@pytest.mark.parametrize("graph", GRAPHS[::3])
def test_the_unsigned_norm_and_offset_hold(graph):
    for node in (node for node in graph.nodes if node.is_linear and len(node.inputs) == 1):
        unsigned, zero = Unsigned.of(node, graph.device), 0 * randn(*node.input_shapes[0])
        matrix = jacobian(lambda x, node=node: linear.apply(node, x), zero).abs()
        assert torch.linalg.matrix_norm(matrix, 2) <= unsigned.norm
        assert linear.apply(node, zero[None]).norm() <= unsigned.offset


def test_an_unsigned_norm_survives_underflow():
    graph = mlp([floats([[1e-200]])]).graph
    assert Unsigned.of(graph.output, graph.device).norm >= 1e-200


@pytest.mark.parametrize("around", [0, -560, -1040])
def test_a_length_is_rounded_up(around):
    vectors = scattered(40, 5, around=around, binades=2)
    bounds = length_up(vectors)
    assert (rational(bounds) ** 2 >= (rational(vectors) ** 2).sum(1)).all()
    assert Fraction(float(bounds[0])) ** 2 <= (rational(vectors[0]) ** 2).sum() * (1 + 1e-13) + 1e-250
