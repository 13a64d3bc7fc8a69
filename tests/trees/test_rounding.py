"""Cuts against exact arithmetic, and each allowance by itself: with `rounding` at 1/8, or at 0."""

import math
from dataclasses import replace
from fractions import Fraction

import pytest
import torch
from scipy.optimize import linprog

from certgsvd.core.crown import boxes, offsets
from certgsvd.core.crown.cuts import Cut
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.rows import Rows
from certgsvd.core.trees import subproblems
from certgsvd.core.trees.subproblems import Duals
from tests.campaign.exact import fractions
from tests.crown.test_exaggerated_allowances import GROWN, ONE, ROUNDING, ROW, ZERO, enclosure
from tests.nets import mlp
from tests.trees.made import doubles, on_boxes, roots_of


def test_a_clipped_box_is_the_least_that_holds_the_cut_part():
    normal, low = torch.randn(2, 200, 3, dtype=torch.float64)
    high = low + torch.rand_like(low)
    normal[::2, 0] = 0
    level = (normal * low.lerp(high, torch.rand_like(low))).sum(1)
    found = [fractions(end) for end in Cut(normal, level).clip(low, high, 1e-15)]
    for *ends, n, limit, a, b in zip(*found, *map(fractions, (normal, level, low, high)), strict=True):
        room = limit - sum(map(min, n * a, n * b))
        for i in range(3):
            least = max(a[i], b[i] + room / n[i]) if n[i] < 0 else a[i]
            most = min(b[i], a[i] + room / n[i]) if n[i] > 0 else b[i]
            assert 0 <= least - ends[0][i] < 1e-9 and 0 <= ends[1][i] - most < 1e-9


@pytest.mark.parametrize("sign", [1, -1])
def test_a_clipped_end_is_rounded_outward_after_the_quotient_and_after_the_sum(sign):
    """The first corners nearly cancel the quotient, and the others dwarf it."""
    normal = sign * (1 + torch.rand(200, 1, dtype=torch.float64))
    corner = torch.cat([-1 / normal[:100], 1e3 * normal[100:]])

    class Exact(Cut):
        def room(self, points, sizes, rounding):
            return self.level

    low, high = (corner, corner + 9) if sign > 0 else (corner - 9, corner)
    end = Exact(normal, torch.ones(200).double()).clip(low, high, 0.0)[sign > 0]
    assert (sign * (fractions(end) - fractions(corner) - 1 / fractions(normal)) >= 0).all()


def test_a_cut_beyond_a_box_empties_it_and_one_that_overflows_leaves_it():
    low, high = Cut(doubles([[1.0, 1], [1e308, -1e308]]), doubles([-2.5, 0])).clip(
        -torch.ones(2, 2).double(), torch.ones(2, 2).double(), 1e-15
    )
    assert (low[0] > high[0]).all() and low[1].tolist() == [-1, -1] and high[1].tolist() == [1, 1]


def lowest_within(cut, low, high, a, rounding=1e-14):
    region = Region.of_boxes(low, high)
    bound = cut.within(
        offsets.input_bound(region, region.centers, rounding), (low, high), region.centers, rounding
    )
    rows = Rows(torch.arange(len(a)), torch.arange(a.shape[1]).expand(len(a), -1), a.shape[1], {})
    return bound(a.clone(), rows, None) + (a @ region.centers[..., None])[..., 0]


def test_a_bound_within_a_cut_is_that_of_the_linear_program():
    normal, low, a = torch.randn(3, 20, 4, dtype=torch.float64)
    high = low + torch.rand_like(low)
    level = (normal * low.lerp(high, torch.rand_like(low))).sum(1) + 9 * (torch.arange(20) < 3)
    found = lowest_within(Cut(normal, level), low, high, a[:, None])
    for i in range(20):
        cost, row, limit, box = (part[i].tolist() for part in (a, normal, level, torch.stack([low, high], 2)))
        least = linprog(cost, [row], [limit], bounds=box).fun
        assert least - 1e-9 < found[i] <= least


def test_a_bound_within_a_cut_does_not_depend_on_the_other_samples():
    """The first cut leaves only an edge of its box, where the largest kink is taken."""
    cut, high = Cut(doubles([[1, 1e-12], [1, 1]]), doubles([-1, 0])), torch.ones(2, 2).double()
    a = -high[:, None]
    alone, together = lowest_within(cut[:1], -high[:1], high[:1], a[:1]), lowest_within(cut, -high, high, a)
    assert abs(alone[0] - together[0]) < 1e-14


def test_a_cut_s_room_allows_for_its_level_its_terms_and_an_underflow():
    assert Cut(ZERO, ONE[0]).room(ZERO, ZERO, ROUNDING) >= GROWN
    assert Cut(ONE, ZERO[0]).room(ZERO, ONE, ROUNDING) >= ROUNDING
    assert Cut(ONE, ZERO[0]).clip(-ONE, ONE, ROUNDING)[1] >= ROUNDING
    assert Cut(-1e-200 * ONE, ZERO[0]).room(1e-200 * ONE, ONE, 0.0) > 0


def test_a_cut_s_multiplier_pays_for_rounding_the_moved_row():
    assert lowest_within(Cut(-ONE, ZERO[0]), -ONE, ONE, ONE[None], ROUNDING) <= -2 * ROUNDING


@pytest.mark.parametrize("sign", [1, -1])
def test_a_range_s_multiplier_pays_for_its_end_its_allowance_and_rounding(sign):
    def constant(y, rounding, size=1.0):
        return boxes.of_constraint(y, sign * size * ONE[None], ROW, None, rounding)

    assert constant(enclosure(2.0, 5.0, 1.0), 0.0) == (-4 if sign > 0 else 1)
    assert constant(enclosure(allowance=1.0), ROUNDING) <= -GROWN
    assert constant(enclosure(1.0, 1.0, 1.0), ROUNDING) <= -2 * ROUNDING
    assert constant(enclosure(), 0.0) < 0
    assert constant(enclosure(-math.inf, math.inf), ROUNDING, size=0.0) == 0


def setting(rounding, x=0.0, y=0.0, output=0.0, on_input=None, limit=0.0):
    """One clause output·y + on_input·x ≤ limit, with |x| and |y| at most as given, and references of 0."""
    inputs = None if on_input is None else [[[on_input]]]
    roots = roots_of(on_boxes(mlp([ONE]).graph, [[-x]], [[x]], [[[output]]], [[limit]], inputs))
    parts = replace(roots.whole(), clause=torch.tensor([0]))
    state = replace(roots.inherited(parts), rounding=rounding)
    state.known[roots.graph.output.index] = enclosure(-y, y)
    return roots, parts, state


def constant_of(rounding, weight=1.0, **clause):
    roots, parts, state = setting(rounding, **clause)
    return float(roots._combined(parts, state, weight * ONE[None])[2])


@pytest.mark.parametrize("term", [{"y": 1.0, "output": -1.0}, {"x": 1.0, "on_input": -1.0}])
def test_weights_pay_for_the_rounding_of_each_term(term):
    assert constant_of(ROUNDING, **term) <= -ROUNDING
    assert constant_of(0.0, **term) <= -(2.0**-53)


def test_weights_pay_for_the_rounding_of_the_limit():
    assert constant_of(ROUNDING, limit=-1.0) <= 1 - ROUNDING


def test_weights_pay_for_underflows_of_a_coefficient_and_of_a_term():
    lost = Fraction(1e-200) ** 2 * Fraction(1e100)
    assert constant_of(0.0, 1e-200, y=1e100, output=1e-200) <= -lost
    assert constant_of(0.0, 1e-200, x=1e100, on_input=1e-200) <= -lost
    assert constant_of(0.0, 1e300, y=1e-200, output=1e-200) <= -1e-100


@pytest.fixture
def bound_of(monkeypatch):
    """The bound and the cut's level, when substitution and the output's box give those numbers."""

    def bound(rounding, normal=0.0, offset=-math.inf, by_box=-math.inf, constant=0.0, x=0.0, at_input=0.0):
        roots, parts, state = setting(rounding, x)
        state.at_input = lambda a, rows, part: at_input * ONE
        roots._combined = lambda *_: (ZERO[None], None, constant * ONE)
        roots._substituted = lambda *_: (normal * ONE[None], offset * ONE)
        monkeypatch.setattr(subproblems, "by_output_box", lambda *_: by_box * ONE)
        bounds, cut = roots.bound(parts, state, Duals(ONE[None]))
        return float(bounds), float(cut.level)

    return bound


def test_a_bound_and_its_cut_pay_for_their_sums(bound_of):
    assert bound_of(ROUNDING, offset=1.0) == (1 - ROUNDING, ROUNDING - 1)
    assert bound_of(ROUNDING, by_box=1.0)[0] == 1 - ROUNDING
    assert bound_of(ROUNDING, normal=1.0, offset=0.0, x=1.0)[1] >= ROUNDING
    assert bound_of(0.0, offset=0.0)[1] > 0


def test_a_sum_that_overflows_proves_nothing(bound_of):
    assert bound_of(0.0, offset=1e308, at_input=1e308)[0] == -math.inf
    assert bound_of(0.0, by_box=1e308, constant=1e308)[0] == -math.inf
