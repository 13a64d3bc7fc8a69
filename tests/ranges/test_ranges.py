"""Output ranges against linear programs and closed forms."""

import math

import pytest
import torch

import certgsvd
from certgsvd import Domain, output_range
from certgsvd.search.trees.engine import WORK
from tests.linear_programs import output_ranges
from tests.nets import build, mlp, random_layers

BOX = Domain(-1, 1)


def assert_brackets(found, low, high, gap):
    """The true ends lie in the brackets, and the attained ones are those of the stored inputs."""
    low, high, tiny = torch.as_tensor(low), torch.as_tensor(high), 1e-9
    assert (found.low <= low).all() and (low <= found.attained_low + tiny).all()
    assert (found.high >= high).all() and (high >= found.attained_high - tiny).all()
    assert found.gap <= gap and not found.notes
    for points, values in ((found.lowest_at, found.attained_low), (found.highest_at, found.attained_high)):
        assert found.domain.contains(points := torch.stack(points)).all()
        assert torch.allclose(found.network(points).diagonal(), values)


@pytest.mark.parametrize("widths", [(2, 3, 3, 2), (3, 5, 1), (20, 4, 1)])
def test_the_ranges_are_those_of_the_activation_patterns(widths):
    layers = random_layers(*widths)
    found = output_range(network := mlp(*layers), domain=BOX)
    assert_brackets(found, *output_ranges(*layers, -1, 1), 1e-3)
    certgsvd.verify(found.certificate(), network)


def test_a_narrow_spike_that_no_attack_sees_is_found():
    """The output is 0 but within 0.001 of (0.3, −0.6), where it rises to 1."""
    eye, place = torch.eye(2).double(), torch.tensor([0.3, -0.6]).double()
    weights = [torch.cat([eye, -eye]), -1000 * torch.ones(1, 4).double(), torch.ones(1, 1).double()]
    network = mlp(weights, [torch.cat([-place, place]), torch.ones(1).double(), torch.zeros(1).double()])
    assert_brackets(output_range(network, domain=BOX, arithmetic="real", gap=0.01), [0.0], [1.0], 0.01)


def test_a_ball_is_not_taken_for_its_box():
    network = mlp([torch.tensor([[3.0, 4.0]]).double(), torch.ones(1, 1).double()], kind="tanh")
    found = output_range(network, domain=Domain(center=[0.1, 0.0], within=0.2))
    assert_brackets(found, [math.tanh(-0.7)], [math.tanh(1.3)], 1e-3)
    certgsvd.verify(found.certificate(), network)


def test_a_wider_gap_takes_fewer_leaves():
    network = mlp(*random_layers(2, 8, 8, 1))
    loose, tight = (output_range(network, domain=BOX, gap=gap) for gap in (0.3, 0.01))
    assert tight.gap <= 0.01 < loose.gap <= 0.3 and loose.leaves < tight.leaves


def test_the_range_holds_float32_s_values_too():
    """x + 2²⁰ − 2²⁰ is x, but float32 rounds it to eighths."""
    one = torch.ones(1, 1).double()
    network, domain = mlp([one, one], [2.0**20 * one[0], -(2.0**20) * one[0]]), Domain(0.1, 0.2)
    rounded = (torch.tensor([0.1, 0.2]) + 2.0**20) - 2.0**20
    executed, real = (output_range(network, domain=domain, arithmetic=a, gap=1) for a in ("float32", "real"))
    assert executed.low <= rounded[0] and executed.high >= rounded[1] > real.high
    assert "Rounding keeps" in executed.notes[0] and not real.notes


def test_a_point_and_a_constant_output_end_the_search():
    network = mlp([torch.tensor([[1.0, 2.0], [0.0, 0.0]]).double()])
    found = output_range(network, domain=Domain([0.1, 0.3], [0.1, 0.3]), gap=0)
    assert found.attained_low.tolist() == found.attained_high.tolist() == [pytest.approx(0.7), 0]
    assert (found.high - found.low < 1e-5).all() and found.gap == math.inf
    certgsvd.verify(found.certificate(), network)


def test_an_overflow_leaves_an_end_unbounded():
    network = mlp([torch.full((1, 1), 1e30).double()] * 2)
    found = output_range(network, domain=BOX)
    assert (found.low, found.high) == (-math.inf, math.inf) and "overflow" in found.notes[0]
    assert certgsvd.verify(found.certificate(), network).document.claim.high == [None]


def test_limits_leave_crown_s_bounds_and_say_what_would_help(monkeypatch):
    network = mlp(*random_layers(3, 16, 16, 2))
    monkeypatch.setitem(WORK, "fast", 1.0)
    for options, remedy in (
        ({"effort": "fast"}, "--effort thorough"),
        ({"timeout": 1e-9}, "longer --timeout"),
    ):
        found = output_range(network, domain=BOX, **options)
        assert found.gap > 0.1 and (found.high - found.low).isfinite().all() and remedy in found.notes[0]
        outputs = network(torch.rand(1000, 3).double() * 2 - 1)
        assert ((found.low <= outputs) & (outputs <= found.high)).all()


def test_a_requirement_is_decided_on_either_side_of_the_true_range():
    layers = random_layers(2, 4, 3, 1)
    low, high = (float(end[0]) for end in output_ranges(*layers, -1, 1))
    step = (high - low) / 500
    for limits, verdict in (
        ((low - step, high + step), "proved"),
        ((-math.inf, high + step), "proved"),
        ((low + step, math.inf), "refuted"),
        ((low - step, high - step), "refuted"),
    ):
        assert output_range(mlp(*layers), domain=BOX, required=limits).verdict(*limits) == verdict


def test_a_limit_inside_a_bracket_is_not_decided():
    found = output_range(mlp(*random_layers(2, 8, 8, 1)), domain=BOX, gap=100)
    assert found.verdict(low=(found.low + found.attained_low) / 2) == "not proved"
    assert found.verdict(high=(found.high + found.attained_high) / 2) == "not proved"
    assert found.verdict(found.low, found.high) == "proved"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"domain": Domain()}, "bounded domain"),
        ({"domain": Domain(1e308, 1.7e308)}, "not finite"),
        *(({"gap": bad}, "gap must be a") for bad in (-1, math.nan, "1", True)),
        ({"timeout": 0}, "--timeout must"),
        ({"required": (1, 0)}, "at or below"),
        ({"required": (math.nan, 1)}, "at or below"),
        ({"required": (-math.inf, math.inf)}, "every model would pass"),
        ({"required": ([0, 0, 0], 1)}, "one for each output"),
    ],
)
def test_an_unclear_question_is_refused(options, reason):
    with pytest.raises(certgsvd.InputError, match=reason):
        output_range(mlp([torch.ones(2, 2).double()]), **{"domain": BOX} | options)


def test_too_many_outputs_are_refused():
    with pytest.raises(certgsvd.InputError, match="past the limit of 4,096"):
        output_range(build((4097,), lambda b, x: b.activation(x, "relu")), domain=BOX)
