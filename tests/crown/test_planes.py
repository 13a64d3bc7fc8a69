"""The planes of products and the tangents of Normalize, Softmax and Length."""

import math
from dataclasses import replace

import mpmath
import pytest
import torch

import certgsvd
from certgsvd.core.crown.region import Region
from certgsvd.core.graph import ops
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.core.graph.graph import walk
from certgsvd.core.lipschitz.rules import normalize_gains
from tests.crown import zoo
from tests.crown.passes import margin_bounds, optimise_slopes, ranges_on
from tests.crown.test_propagation import random_slopes
from tests.graph import oracles
from tests.nets import build


def mixed_specs(graph, samples):
    mixed = torch.randn(samples, 6, graph.output.size, dtype=torch.float64)
    return torch.cat([zoo.specs_of(graph, samples), mixed], 1)


@pytest.mark.parametrize("name", oracles.CASES)
@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("work", [0, math.inf])
def test_no_descent_passes_a_bound(name, norm, work):
    graph = oracles.graph_of(name)
    radii = torch.logspace(-3, 1, 40, dtype=torch.float64)
    region = Region(torch.randn(40, *oracles.SHAPE, dtype=torch.float64), radii, norm)
    specs = mixed_specs(graph, 40)
    values = zoo.attack(graph, region, specs)[1]
    for slopes in (None, random_slopes(graph, region, specs)):
        assert (
            margin_bounds(graph, region, specs, arithmetic="real", slopes=slopes, work=work) <= values
        ).all()


@pytest.mark.parametrize("name", oracles.CASES)
@pytest.mark.parametrize(
    ("scale", "shift"),
    [(1e-320, 0), (1e-161, 0), (1e-40, 0), (1, 0), (1, 1e9), (400, 0), (1e60, 0), (1e160, 0)],
)
def test_rounding_is_covered_in_exact_arithmetic(name, scale, shift):
    graph = oracles.graph_of(name)
    centers = shift + scale * torch.randn(3, *oracles.SHAPE, dtype=torch.float64)
    region = Region(centers, scale * centers.new_tensor([0, 1e-14, 1e-3]), math.inf)
    specs = zoo.specs_of(graph, 3)
    bounds = margin_bounds(
        graph, region, specs, arithmetic="real", slopes=random_slopes(graph, region, specs)
    )
    assert scale > 1e100 or bounds.isfinite().all()
    steps = region.radii.view(3, 1, 1, 1) * torch.randn(centers.shape).sign()
    for points in (
        centers,
        torch.nextafter(centers + steps, centers),
        torch.nextafter(centers - steps, centers),
    ):
        with mpmath.workprec(400):
            exact, (low, high) = oracles.exact_outputs(name, points), bounds.chunk(2, 1)
            assert ((oracles.exactly(low) <= exact) & (exact <= oracles.exactly(-high))).all()


@pytest.mark.parametrize("name", oracles.CASES)
@pytest.mark.parametrize("norm", [2, math.inf])
def test_a_bound_s_gap_is_of_second_order(name, norm):
    graph, radius = oracles.graph_of(name), 1e-3
    centers = torch.tensor([1.0, -1.0, 0.3]).double() + torch.randn(1, *oracles.SHAPE) / 5
    region, specs = Region(centers, centers.new_tensor([radius]), norm), mixed_specs(graph, 1)
    gaps = zoo.attack(graph, region, specs, 2)[1] - margin_bounds(graph, region, specs, arithmetic="real")
    assert (gaps <= 12 * radius**2 * specs.abs().sum(2)).all()


@pytest.mark.parametrize("depth", [1e4, 1e9])
def test_a_finite_mask_costs_no_more_than_an_infinite_one(depth):
    shift = torch.where(oracles.KEEP, 0, -depth)
    finite = build(oracles.SHAPE, lambda b, x: b.softmax(b.affine(x, shift=shift), -1)).graph
    region, specs = zoo.region_of(finite, [0.05], math.inf), mixed_specs(finite, 1)
    bounds = margin_bounds(finite, region, specs, arithmetic="float32")
    expected = margin_bounds(oracles.graph_of("masked softmax"), region, specs, arithmetic="float32")
    assert (bounds <= zoo.attack(finite, region, specs)[1]).all() and (bounds >= expected - 1e-3).all()


def test_a_square_s_tangent_is_exact_from_below():
    graph = build((1,), lambda b, x: b.add(b.multiply(x, x), b.affine(x, scale=-2.0))).graph
    region = Region(torch.ones(1, 1).double(), torch.tensor([0.5]).double(), math.inf)
    low, negated_high = margin_bounds(graph, region, zoo.specs_of(graph, 1), arithmetic="real")[0]
    assert -1 - 1e-9 < low <= -1 and -0.75 <= -negated_high < -0.75 + 1e-9


def test_a_searched_plane_reaches_mccormick_s():
    """On [0, 1]², xy − x − y is least along two edges, which only the plane x + y − 1 touches."""

    def body(b, x):
        u, v = zoo.part(b, x, slice(1)), zoo.part(b, x, slice(1, 2))
        return b.add(b.multiply(u, v), b.affine(b.add(u, v), scale=-1.0))

    graph, specs = build((2,), body).graph, torch.ones(1, 1, 1)
    region = Region.of_domain(Domain(0, 1).fitted((2,)))
    slopes = optimise_slopes(graph, region, specs, arithmetic="real", steps=6)
    assert margin_bounds(graph, region, specs, arithmetic="real") < -1.49
    assert -1.001 < margin_bounds(graph, region, specs, arithmetic="real", slopes=slopes) <= -1


@pytest.mark.parametrize("model", [zoo.transformer(4, 8, 2), zoo.lstm(4, 8)], ids=["transformer", "lstm"])
@pytest.mark.parametrize(("norm", "radius"), [(math.inf, 0.005), (2, 0.01)])
def test_a_sequence_model_s_bound_is_near_an_attack_s(model, norm, radius):
    graph = build(*model).graph
    region, specs = zoo.region_of(graph, [radius] * 3, norm), zoo.specs_of(graph, 3)
    bounds, (points, values) = (
        margin_bounds(graph, region, specs, arithmetic="float32"),
        zoo.attack(graph, region, specs),
    )
    at_center = zoo.attack(graph, replace(region, radii=0 * region.radii), specs, 0)[1]
    assert (bounds <= values).all() and (at_center - bounds <= 2 * (at_center - values)).all()
    executed = evaluate(graph.to(dtype=torch.float32), points.flatten(0, 1).float()).view(-1, 3, 3)
    assert (bounds <= (executed.transpose(0, 1) * specs).sum(2)).all()


def test_a_local_domain_bounds_every_layer_norm_s_variance():
    graph = build(*zoo.transformer(4, 8, 2)).graph
    center = torch.rand(graph.input.shape, dtype=torch.float64)
    ranges = ranges_on(graph, Domain(center=center, within=0.01))
    values = {node.index: value[0] for node, value in walk(graph, VALUE_RULES, center[None])}
    for node in (node for node in graph.nodes if isinstance(node.op, ops.Normalize)):
        exact = (values[node.inputs[0]].var(-1, correction=0, keepdim=True) + node.op.eps).rsqrt()
        gains = normalize_gains(node, ranges[node.inputs[0]])
        assert ((exact <= gains) & (gains <= 1.25 * exact)).all()


@pytest.mark.parametrize("model", [zoo.transformer(3, 4, 2), zoo.lstm(3, 4)], ids=["transformer", "lstm"])
def test_a_sequence_model_gets_radii_that_verify(model):
    network = build(*model)
    radii = certgsvd.radius(network, torch.rand(2, *network.input_shape), norm=math.inf, effort="fast")
    assert all(0 < r <= far for r, far in zip(radii.radius, radii.attack_radius, strict=True))
    certgsvd.verify(radii.certificate(), network)
