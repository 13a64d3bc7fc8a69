"""Models with sines, logarithms and quotients, through every analysis."""

import math

import pytest
import torch
import torch.nn.functional as F

import certgsvd
from certgsvd import Domain, UnsupportedModel
from certgsvd.core.crown.propagation import Problem, margin_bounds
from certgsvd.core.crown.refinement import all_unsettled
from certgsvd.core.crown.region import Region
from certgsvd.core.lipschitz.witness import proved_slope
from certgsvd.core.options import Arithmetic
from certgsvd.search.trees.engine import WORK
from tests.frontends.test_pytorch_modern import Apply
from tests.nets import build
from tests.rigor.exact import floats


def traced(function, size=1):
    return certgsvd.trace(Apply(function), torch.ones(1, size))


def hidden(kind, *parameters):
    """A curve whose NaN or infinity a tanh would hide."""
    return build((1,), lambda b, x: b.activation(b.activation(x, kind, *parameters), "tanh"))


POLES = pytest.mark.parametrize("curve", [("log",), ("reciprocal",), ("power", 0.5)], ids=str)


@pytest.mark.parametrize(
    ("function", "size", "domain", "constant"),
    [
        (torch.sin, 1, Domain(), 1),
        (torch.exp, 1, Domain(0.0, 1.0), math.e),
        (lambda x: (x - 5).log(), 1, Domain(5.5, 9.0), 2),
        (lambda x: (-x).sqrt(), 1, Domain(-4.0, -1.0), 0.5),
        (lambda x: x**1.5, 1, Domain(0.0, 4.0), 3),
        (lambda x: x.norm(p=1, dim=1), 2, Domain(), math.sqrt(2)),
        (lambda x: x.norm(p=math.inf, dim=1), 3, Domain(), 1),
    ],
)
def test_constants_are_tight_and_verify(function, size, domain, constant, tmp_path):
    network = traced(function, size)
    bound = certgsvd.lipschitz(network, domain=domain, effort="fast")
    assert 0.99 * constant <= bound.lower <= constant <= bound.upper <= 1.01 * constant
    bound.save(tmp_path / "bound.cert")
    certgsvd.verify(tmp_path / "bound.cert", network)


def test_a_bounded_layer_keeps_a_logarithm_clear_on_all_inputs():
    bound = certgsvd.lipschitz(traced(lambda x: (1 + x.sigmoid()).log()), effort="fast")
    assert bound.lower <= 3 - math.sqrt(8) <= bound.upper < 0.2501


@pytest.mark.parametrize(
    ("function", "size", "domain", "least", "most"),
    [
        (lambda x: 1 / (1 + x * x), 1, Domain(-1.0, 3.0), 0.1, 1),
        (lambda x: F.normalize(x)[:, :1], 2, Domain(1.0, 2.0), 1 / math.sqrt(5), 2 / math.sqrt(5)),
        (lambda x: x.sin() + x.cos(), 1, Domain(-20.0, 30.0), -math.sqrt(2), math.sqrt(2)),
    ],
)
def test_ranges_are_tight(function, size, domain, least, most):
    found = certgsvd.output_range(traced(function, size), domain=domain, gap=0.01)
    slack = 0.011 * (most - least)
    assert least - slack <= found.low <= least and most <= found.high <= most + slack


@POLES
@pytest.mark.parametrize("analysis", [certgsvd.lipschitz, certgsvd.gsvd, certgsvd.output_range])
def test_a_refusal_names_the_layer_and_the_range(curve, analysis):
    with pytest.raises(UnsupportedModel, match=r"layer 'layer'.*\[-1(\.00001)?, 2(\.00001)?\]"):
        analysis(hidden(*curve), domain=Domain(-1.0, 2.0))


def test_a_pole_in_the_middle_of_a_range_is_named():
    with pytest.raises(UnsupportedModel, match="divides"):
        certgsvd.output_range(
            build((1,), lambda b, x: b.activation(x, "reciprocal")), domain=Domain(-1.0, 1.0)
        )


def test_a_small_clamp_keeps_a_logarithm_clear_in_float32():
    network = traced(lambda x: x.clamp(min=1e-8).log())
    found = certgsvd.output_range(network, domain=Domain(-1.0, 2.0), effort="fast", gap=0.01)
    assert -18.7 < found.low <= math.log(1e-8) and math.log(2) <= found.high < 0.9


def test_an_exponential_is_refused_on_all_inputs():
    with pytest.raises(UnsupportedModel, match=r"exponential.*--box"):
        certgsvd.lipschitz(hidden("exp"))


def test_a_property_is_refused_where_only_rounding_reaches_the_pole():
    network = hidden("log")
    claim = certgsvd.Property.of(network, Domain(1e-30, 1.0), safe=lambda x, y: y[0] <= 2)
    with pytest.raises(UnsupportedModel, match="--arithmetic real"):
        certgsvd.prove(network, claim)
    assert certgsvd.prove(network, claim, arithmetic="real")


@POLES
@pytest.mark.parametrize("arithmetic", Arithmetic)
def test_a_later_tanh_bounds_nothing_in_a_region_with_a_pole(curve, arithmetic):
    graph, region = hidden(*curve).graph, Region.of_boxes(floats([[-1], [1]]), floats([[2], [2]]))
    specs = floats([[[1], [-1]]] * 2)
    bounds = margin_bounds(Problem(graph, region, arithmetic), specs, all_unsettled(graph, None))
    assert (bounds[0] == -math.inf).all() and (bounds[1] > -1.1).all()


def test_no_tree_closes_over_a_pole(monkeypatch):
    monkeypatch.setattr("certgsvd.analyses.prove.analysis.refuse_poles", lambda *arguments: None)
    monkeypatch.setitem(WORK, "fast", 2e9)
    network = hidden("reciprocal")
    claim = certgsvd.Property.of(network, Domain(-1.0, 2.0), safe=lambda x, y: y[0] <= 2)
    assert certgsvd.prove(network, claim, arithmetic="real", effort="fast").verdict == "unknown"


@pytest.mark.parametrize("digits", [0, 6])
def test_a_witness_outside_the_domain_proves_nothing(digits):
    graph = hidden("log").graph
    assert proved_slope(graph, Domain(), floats([-1]), floats([2]), digits) == 0
    assert proved_slope(graph, Domain(), floats([1]), floats([2]), digits) == pytest.approx(0.6)


@pytest.mark.parametrize("norm", [2, math.inf])
def test_a_radius_ends_before_a_pole(norm):
    network = traced(lambda x: torch.cat([x.log().tanh() + 5, 0 * x], 1))
    found = certgsvd.radius(network, floats([[0.5], [2]]), [0, 0], norm=norm, task="classify", effort="fast")
    assert 0.4 < found.radius[0] < 0.5 and 1.6 < found.radius[1] < 2


def test_a_model_that_is_nowhere_defined_is_refused():
    with pytest.raises(certgsvd.InputError, match="NaN"):
        traced(lambda x: (-1 - x * x).sqrt())


def test_a_huge_value_elsewhere_is_not_blamed_on_a_logarithm():
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return 2.0**80 * (x.sigmoid() + 1).log()

    assert certgsvd.trace(Scaled(), torch.zeros(1, 2))(torch.zeros(1, 2)).min() > 2.0**78
