"""The pass's allowances with `rounding` at 1/8, and at 0 for underflows, so that each shows by itself.

A computed sum may be too small by the share `rounding`, so a bound must exceed its formula by that share.
"""

import math

import pytest
import torch

from certgsvd.core.crown import backward, boxes, intervals, offsets, propagation, relaxations, tangents
from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.rows import Rows
from tests.crown.passes import state_of
from tests.nets import build, mlp
from tests.rigor.exact import floats

ROUNDING, GROWN = 1 / 8, 9 / 8
ZERO, ONE = floats([[0.0]]), floats([[1.0]])
ROW = Rows(torch.arange(1), torch.arange(1)[None], 1, {})


def enclosure(low=0.0, high=0.0, reference=0.0, allowance=0.0):
    return Enclosure(low * ONE, high * ONE, reference * ONE, ZERO, allowance * ONE)


def weighted(weight):
    return mlp([weight * ONE]).graph.output


RESHAPE = build((1,), lambda b, x: b.reshape(x, (1, 1))).graph.output


@pytest.mark.parametrize("node", [weighted(1.0), RESHAPE], ids=["weighted", "moved"])
def test_a_linear_node_carries_its_input_s_allowance_and_rounding(node):
    def allowance(x):
        return intervals.enclose_node(node, [x], ZERO.view(1, *node.shape), ROUNDING).allowance

    assert allowance(enclosure(allowance=1.0)) >= GROWN
    assert allowance(enclosure(high=1.0)) >= ROUNDING


def test_a_weighted_sum_allows_for_underflows_before_and_after_its_weight():
    def high(weight, x):
        return intervals.enclose_node(weighted(weight), [x], ZERO, 0.0).high

    # Half of the least subnormal is 0, both as a box's middle and as its spread.
    assert high(1e300, enclosure(high=5e-324)) >= 1e300 * 5e-324
    assert high(1e-200, enclosure(high=1e-200)) > 0


def test_a_narrowed_box_allows_for_the_rounding_of_either_end():
    x = intervals.narrowed(enclosure(-2.0, 2.0), ONE, ONE, ROUNDING)
    assert x.low <= -GROWN and x.high >= GROWN


def test_a_padding_grows_with_the_allowance_and_covers_an_underflow():
    assert relaxations.padding(ONE, ZERO, enclosure(), ROUNDING) >= GROWN
    assert relaxations.padding(ZERO, ZERO, enclosure(), 0.0) > 0


def test_a_box_hands_back_less_than_its_allowance():
    assert boxes.on_box(enclosure(allowance=1.0), ONE[None], ROW, None, ROUNDING) <= 1 - ROUNDING


def test_a_box_s_end_may_be_the_least_subnormal():
    assert boxes.on_box(enclosure(low=-5e-324), ONE[None], ROW, None, 0.0) < 0


def test_a_drift_and_a_ball_s_radius_are_rounded_up():
    node = weighted(1.0)
    assert offsets.drift_of(node, {1: enclosure()}, [ONE], ROUNDING) >= GROWN
    assert offsets.drift_of(weighted(1e-200), {1: enclosure()}, [1e-200 * ONE], 0.0) > 0
    assert offsets.ball_radii(Region(ZERO, ONE[0], 2), floats(1.0), ZERO, ROUNDING) >= GROWN


def test_a_reach_is_rounded_up():
    assert tangents._reach(enclosure(high=1.0), ROUNDING) >= GROWN


@pytest.mark.parametrize("t", [-3.0, 3.0])
def test_an_excess_allows_for_the_exponential_and_for_the_subtractions(t):
    rounded = ROUNDING * (math.exp(t) + abs(t))
    assert tangents._excess(t * ONE, ROUNDING) >= math.exp(t) - 1 - t + rounded


def margin(output, rounding, moved=-math.inf):
    """The bound on 1·f for that enclosure of f, when substitution finds f − reference ≥ moved."""
    state = state_of(build((1,), lambda b, x: x).graph, Region(ZERO, ONE[0], 2))
    state.known[0], state.rounding, state.underflow = output, rounding, ZERO[0]
    state.at_input = lambda a, rows, part: moved * ONE
    return lambda spec=1.0: propagation.margins_of(state, spec * ONE[None])


def test_a_margin_allows_for_its_own_rounding():
    assert margin(enclosure(-1.0, 1.0), ROUNDING)() <= -GROWN
    assert margin(enclosure(-9.0, 9.0), ROUNDING, moved=-1.0)() <= -GROWN


def test_a_margin_allows_for_underflows_before_and_after_its_coefficients():
    assert margin(enclosure(low=-5e-324), 0.0)(1e300) <= -1e300 * 5e-324
    assert margin(enclosure(low=-1e-200), 0.0)(1e-200) < 0


@pytest.mark.parametrize(
    ("x", "moved", "least"), [(enclosure(), -1.0, GROWN), (enclosure(high=1.0), 0.0, ROUNDING)]
)
def test_a_projection_allows_for_the_rounding_of_its_bound_and_of_its_input(x, moved, least):
    graph = build((1,), lambda b, x: b.softmax(x, 0)).graph
    state = state_of(graph, Region(ZERO, ONE[0], 2))
    state.known[0], state.rounding = x, ROUNDING
    state.at_input = lambda a, rows, part: a.new_full(a.shape[:2], moved)
    projections = tangents.PROJECTION_RULES[type(graph.output.op)](graph.output, x)
    assert (backward.projection_bounds(state, 0, 0, projections, torch.ones(1, 2).bool()) >= least).all()


def test_a_tangent_allows_for_the_rounding_of_its_input_and_of_its_box():
    def least(x, y):
        node = build((1,), lambda b, x: b.length(x)).graph.output
        return tangents.by_tangent(node, x, y, ROUNDING, False)(ONE[None], ROW, None, None)[1]

    assert least(enclosure(1.0, 1.0, 1.0), enclosure(-9.0, 9.0)) <= 1 - 3 * ROUNDING
    assert least(enclosure(-99.0, 99.0, 1.0), enclosure(1.0, 1.0, 1.0)) <= -2 * ROUNDING
