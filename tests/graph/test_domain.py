import math
from fractions import Fraction

import pytest
import torch

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import EVERYWHERE, Domain, as_sample
from certgsvd.domains import project
from tests.rigor.exact import floats, rational


@pytest.mark.parametrize("given", [(24,), (1, 24), (2, 3, 4), (1, 2, 3, 4)])
def test_a_sample_may_be_flat_or_batched(given):
    assert torch.equal(
        as_sample(torch.arange(24).reshape(given), (2, 3, 4), "x").flatten(), floats(range(24))
    )


@pytest.mark.parametrize("given", [(3, 4, 2), (6, 4), (23,), (2, 2, 3, 4)])
def test_a_sample_of_another_layout_is_refused(given):
    with pytest.raises(InputError, match="has shape"):
        as_sample(torch.zeros(given), (2, 3, 4), "x")


@pytest.mark.parametrize(
    ("domain", "cause"),
    [
        (Domain(low=0), "both ends"),
        (Domain(center=[0, 0]), "both --center"),
        (Domain(1, 0), "empty"),
        (Domain(0, math.nan), "NaN"),
        (Domain(0, [1, 1, 1]), "has shape"),
        (Domain(center=[0, 0], within=0), "positive"),
        (Domain(center=[0, 0], within=math.nan), "positive"),
        (Domain(0, 1, [2, 0], 1), "outside the box"),
    ],
)
def test_bad_domains_are_refused(domain, cause):
    with pytest.raises(InputError, match=cause):
        domain.fitted((2,))


def test_a_box_is_closed_and_no_larger():
    box = Domain(0, [0.1, 1]).fitted((2,))
    points = floats([[0, 1], [0.1, 0], [math.nextafter(0.1, 1), 0], [-5e-324, 0], [math.nan, 0]])
    assert box.contains(points).tolist() == [True, True, False, False, False]


def test_everywhere_holds_every_finite_point():
    assert not EVERYWHERE.is_bounded
    assert EVERYWHERE.contains(floats([[1e308], [math.inf], [math.nan]])).tolist() == [True, False, False]


@pytest.mark.parametrize("within", [1e-200, 0.3, 1e200])
def test_a_ball_holds_no_point_beyond_its_rim(within):
    center = within * torch.randn(5, dtype=torch.float64)
    ball = Domain(center=center, within=within).fitted((5,))
    directions = torch.nn.functional.normalize(torch.randn(400, 5, dtype=torch.float64))
    points = center + within * directions * (1 + 1e-15 * torch.randn(400, 1, dtype=torch.float64))
    inside = ((rational(points) - rational(center)) ** 2).sum(1) <= Fraction(within) ** 2
    assert inside.any() and not inside.all()
    assert inside[ball.contains(points).numpy()].all()
    assert ball.contains(center + within * directions * (1 - 1e-13)).all()


def test_the_hull_of_a_ball_rounds_outward_and_stops_at_the_box():
    center = floats([0.1, 0.7, 1e-20])
    low, high = Domain(center=center, within=0.2).fitted((3,)).hull()
    assert (rational(low) <= rational(center) - Fraction(0.2)).all()
    assert (rational(high) >= rational(center) + Fraction(0.2)).all()
    low, high = Domain(0, 0.8, center, 0.2).fitted((3,)).hull()
    assert torch.allclose(torch.stack([low, high]), floats([[0, 0.5, 0], [0.3, 0.8, 0.2]]))


@pytest.mark.parametrize(
    "domain",
    [Domain(0, 1), Domain(center=[0.5, 1], within=0.3), Domain(0, 1, [0.5, 1], 0.3), Domain(5e-324, 5e-324)],
)
def test_the_middle_and_projections_lie_inside(domain):
    domain = domain.fitted((2,))
    middle = domain.middle((2,))[None]
    assert domain.contains(middle).all()
    assert torch.equal(project(domain, middle), middle)
    assert domain.contains(project(domain, 3 * torch.randn(100, 2, dtype=torch.float64))).all()


def test_the_hull_of_a_ball_below_its_centre_s_spacing():
    low, high = Domain(center=[1.0], within=1e-20).fitted((1,)).hull()
    assert low < 1 < high
