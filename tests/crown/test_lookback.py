"""In a deep graph, inner ranges are traced back through a limited number of layers."""

import math
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import certgsvd
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.crown.boxes import on_box
from certgsvd.core.crown.intervals import Enclosure, enclose_node
from certgsvd.core.crown.rows import Rows
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import walk
from certgsvd.core.graph.ops import Add
from certgsvd.search.crown.refining import affordable_lookback, refinement_cost
from tests.crown.passes import looking_back, margin_bounds, node_ranges
from tests.crown.test_propagation import SETTINGS, random_slopes
from tests.crown.zoo import ZOO, attack, graph_of, moved_by, region_of, specs_of
from tests.nets import build, mlp, random_layers


def residual(depth, width=4):
    def body(builder, x):
        for weight, bias in zip(*random_layers(*[width] * (depth + 1)), strict=True):
            x = builder.add(x, builder.activation(builder.dense(x, weight / 50, bias / 50), "relu"))
        return x

    return build((width,), body)


@pytest.mark.parametrize("name", [name for name in ZOO if len(graph_of(name).nonlinear) > 1])
def test_bounds_hold_when_the_way_back_ends_at_once(name):
    graph, (norm, domain) = graph_of(name), SETTINGS[len(name) % len(SETTINGS)]
    region = region_of(graph, [1e-4, 0.05, 2.0], norm, domain)
    specs = specs_of(graph, len(region))
    attacked, values = attack(graph, region, specs)
    for slopes in (None, random_slopes(graph, region, specs)):
        assert (
            margin_bounds(graph, region, specs, arithmetic="real", slopes=slopes, lookback=0) <= values
        ).all()
    points = torch.cat([attacked, moved_by(region, 3 * torch.randn(20, *region.centers.shape).double())])
    ranges = node_ranges(graph, region, arithmetic="real", lookback=0)
    for node, value in walk(graph, VALUE_RULES, points.flatten(0, 1)):
        (low, high), value = ranges[node.index], value.unflatten(0, points.shape[:2])
        assert ((low <= value) & (value <= high)).all(), node.index


def test_a_box_hands_back_no_more_than_its_allowance():
    allowance = torch.rand(50, 1, dtype=torch.float64)
    low, zero = -allowance * 1e-9, torch.zeros_like(allowance)
    a = torch.rand(50, 1, 1, dtype=torch.float64)
    rows = Rows(torch.arange(50), torch.zeros(50, 1, dtype=torch.int64), 1, {})
    found = on_box(Enclosure(low, zero, zero, zero, allowance), a, rows, None, 1e-14)
    for bound, factor, end, own in zip(
        *(t.flatten().tolist() for t in (found, a, low, allowance)), strict=True
    ):
        exact = Fraction(factor) * (Fraction(end) + Fraction(own))
        assert exact * (1 - Fraction(1, 10**12)) <= bound <= exact


def test_float32_errors_do_not_compound_from_one_horizon_to_the_next():
    graph = residual(40).graph
    region, specs = region_of(graph, [1e-5], math.inf), specs_of(graph, 1)
    values = attack(graph, region, specs)[1]
    full, short = (
        values - margin_bounds(graph, region, specs, "float32", lookback=lookback) for lookback in (None, 2)
    )
    assert (short >= 0).all() and (short <= 2 * full).all()


def test_a_sum_s_box_holds_its_own_error_and_none_of_the_allowance_before_it():
    node, one = residual(1, 1).graph.output, torch.ones(1, 1, dtype=torch.float64)
    inputs = [Enclosure(one, 2 * one, one, one / 4, 8 * one)] * 2
    x = enclose_node(node, inputs, one / 2, 1e-14)
    assert 1.5 - 1e-9 <= x.low <= 1.5 and 4.5 <= x.high <= 4.5 + 1e-9
    assert x.allowance >= 16.5


def test_a_box_at_the_end_of_many_skips_holds_each_error_once():
    graph = residual(100).graph
    ranges = node_ranges(graph, region_of(graph, [1e-30], math.inf), arithmetic="float32", work=0)
    sums = [node for node in graph.nodes if isinstance(node.op, Add)]
    errors = sum(execution_error(graph, node, ranges, "float32") for node in sums)
    low, high = ranges[graph.output.index]
    assert (2 * errors <= high - low).all() and (high - low).max() <= 20 * errors.max()


@pytest.mark.parametrize("norm", ["inf", 2])
def test_slopes_are_optimised_where_a_skip_from_the_input_passes_the_horizon(norm):
    net, x = residual(14, 6), torch.rand(2, 6)
    with looking_back(2):
        fast, balanced = (
            certgsvd.radius(net, x, norm=norm, effort=effort) for effort in ("fast", "balanced")
        )
    assert (balanced.radius >= fast.radius).all() and (fast.radius > 0).all()
    certgsvd.verify(balanced.certificate(), net)


def test_ten_times_the_depth_is_at_most_ten_times_the_refinement():
    shallow, deep = (refinement_cost(mlp(*random_layers(*[2] * depth)).graph) for depth in (100, 1000))
    assert deep <= 10 * shallow


def test_nets_of_ordinary_depth_are_traced_back_to_the_input():
    assert affordable_lookback(mlp(*random_layers(*[2] * 66)).graph) is None


def test_a_certificate_is_checked_with_the_lookback_that_it_was_found_with():
    net, x = mlp(*random_layers(*[6] * 8)), torch.rand(3, 6)

    def certificates():
        local = certgsvd.lipschitz(net, domain=Domain(0, 0.1), effort="fast")
        return [certgsvd.radius(net, x, norm="inf", effort="fast").certificate(), local.certificate()]

    full = certificates()
    with looking_back(1):
        short = certificates()
        assert [certgsvd.verify(certificate, net).document.lookback for certificate in full] == [None, None]
    radii, local = (certgsvd.verify(certificate, net).document for certificate in short)
    assert local.lookback == radii.claim.proofs[-1].lookback == 1


def test_a_forged_lookback_proves_no_more():
    net = mlp(*random_layers(*[6] * 8))
    honest = certgsvd.radius(net, torch.rand(3, 6), norm="inf", effort="fast").certificate()
    claim = honest.document.claim
    claim = claim.model_copy(update={"proofs": [b.model_copy(update={"lookback": 1}) for b in claim.proofs]})
    forged = Certificate(honest.document.model_copy(update={"claim": claim}), honest.tensors).sealed()
    with pytest.raises(certgsvd.InvalidCertificate, match="larger radius"):
        certgsvd.verify(forged, net)


def test_the_stored_sample_with_a_lookback_verifies():
    samples = Path(__file__).parents[1] / "fixtures" / "format-1"
    claim = certgsvd.verify(samples / "deep.cert", certgsvd.load(samples / "deep.onnx")).document.claim
    assert claim.proofs[-1].lookback < 80 and all(sample.radius > 0 for sample in claim.samples)
