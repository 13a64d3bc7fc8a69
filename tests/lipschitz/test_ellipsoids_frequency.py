"""The frequency form: against the network itself, and against the dense pass on the same grids."""

import dataclasses

import pytest
import torch

from certgsvd.core.ellipsoids import frequency
from certgsvd.core.ellipsoids.check import Evidence, check_section
from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.graph import linear
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.frontends import layers
from tests.crown.passes import ranges_on
from tests.lipschitz.ellipsoid_helpers import (
    assert_close,
    assert_holds,
    climbed,
    matrix_of,
    searched,
    slopes_in,
    whole,
)
from tests.nets import build, jacobian
from tests.random_graphs import random_convnet, random_domain


def relaxed(seed):
    network, handover = random_convnet(seed)
    graph, domain = network.graph, random_domain(seed, network.input_shape)
    return network, domain, relax(graph, whole(graph, handover), ranges_on(graph, domain))


@pytest.mark.parametrize("seed", range(40))
def test_nothing_leaves_the_ellipsoid(seed):
    network, domain, relaxation = relaxed(seed)
    secants, jacobians = slopes_in(network, domain, 6)
    # The search needs a slope to climb.
    assert_holds(searched(relaxation, 12) if jacobians.any() else climbed(relaxation)[0], secants, jacobians)


@pytest.mark.parametrize("seed", range(40))
def test_it_agrees_with_the_dense_pass_on_the_same_grids(seed, monkeypatch):
    monkeypatch.setattr(frequency, "CHUNK_ENTRIES", 64 if seed % 4 == 0 else frequency.CHUNK_ENTRIES)
    *_, relaxation = relaxed(seed)
    found, multipliers = climbed(relaxation)
    expected = check_section(dataclasses.replace(relaxation, handover=0), Evidence((), multipliers).proposals)
    assert float(found.radius) == pytest.approx(float(expected.radius), rel=1e-4)
    if relaxation.dense_stages:
        assert_close(matrix_of(found), matrix_of(expected))


def shifted(builder, x, by):
    kernel = torch.eye(3)[1 + by].view(1, 1, 3)
    return layers.conv(builder, x, kernel, None, stride=[1], dilation=[1], margins=[(1, 1)], groups=1)


@pytest.mark.parametrize("by", [1, -1])
@pytest.mark.parametrize("between", ["nothing", "affine", "stable relu"])
def test_what_padding_drops_does_not_come_back(by, between):
    """Shifting there and back, less x, is 0 on a circle. With zero padding it is −1 at one end."""

    def body(builder, x):
        moved = shifted(builder, x, by)
        moved = moved if between == "nothing" else builder.affine(moved, shift=5.0)
        moved = builder.activation(moved, "relu") if between == "stable relu" else moved
        return builder.add(shifted(builder, moved, -by), builder.affine(x, scale=-1.0))

    graph = build((1, 1, 5), body).graph
    relaxation = relax(graph, whole(graph, graph.output.index), ranges_on(graph, Domain(0.0, 1.0)))
    assert 1 <= float(searched(relaxation).radius) <= 1.002


@pytest.mark.parametrize("seed", range(40))
def test_the_grid_holds_each_convolution(seed):
    network, handover = random_convnet(seed)
    graph = network.graph
    embedded = relax(graph, whole(graph, handover), {}).graph
    pairs = [[node for node in own.nodes if hasattr(node.op, "stride")] for own in (graph, embedded)]
    for node, on_grid in zip(*pairs, strict=True):
        x = torch.randn(1, *node.input_shapes[0], dtype=torch.float64)
        padded = x.new_zeros(1, *on_grid.input_shapes[0])
        padded[tuple(map(slice, x.shape))] = x
        expected = linear.forward(node, x)
        assert torch.allclose(linear.forward(on_grid, padded)[tuple(map(slice, expected.shape))], expected)


@pytest.mark.parametrize("dense_nodes", [0, 2])
def test_positive_circular_kernels_reach_the_constant(dense_nodes):
    def body(builder, x):
        for depth, step in enumerate((2, 1, 1)):
            x = builder.activation(x, "relu") if depth else x
            x = layers.pad(builder, x, [(0, 0), (0, 0), (1, 1), (1, 1)], "circular")
            options = {"stride": [step] * 2, "dilation": [1, 1], "margins": [(0, 0)] * 2, "groups": 1}
            x = layers.conv(builder, x, torch.rand(2, 2, 3, 3), None, **options)
        return x

    network = build((1, 2, 6, 6), body)
    graph = network.graph
    ellipsoid = searched(relax(graph, whole(graph, graph.output.index - dense_nodes), {}), 100)
    exact = float(torch.linalg.matrix_norm(jacobian(network, torch.ones(1, 2, 6, 6).double()), 2))
    assert exact <= float(ellipsoid.radius) <= 1.002 * exact
    assert_holds(ellipsoid, *slopes_in(network, EVERYWHERE))
