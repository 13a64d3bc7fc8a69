"""What the checking pass refuses, and which neurons it may leave out."""

import math

import pytest
import torch

from certgsvd.core.crown import windows
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.slopes import check_slopes
from certgsvd.core.errors import InputError, ProofFailure
from tests.crown.passes import margin_bounds, state_of
from tests.nets import build, mlp
from tests.rigor.exact import floats

GRAPH = mlp([torch.ones(2, 1), torch.ones(1, 2)]).graph


def test_a_region_in_float32_is_refused():
    region = Region(floats([[0.0]]), torch.ones(1), 2)
    with pytest.raises(InputError, match="float64"):
        margin_bounds(GRAPH, region, torch.ones(1, 1, 1), "real")


@pytest.mark.parametrize(("key", "shape"), [("out/1", (1, 1, 2)), ("out/2", (2, 1, 2)), ("out/2", (1, 1, 1))])
def test_slopes_belong_to_an_activation_and_have_its_shape(key, shape):
    check_slopes(GRAPH, {"out/2": torch.zeros(1, 1, 2, dtype=torch.int8)}, 1)
    with pytest.raises(ProofFailure, match="the slopes"):
        check_slopes(GRAPH, {key: torch.zeros(shape, dtype=torch.int8)}, 1)


@pytest.mark.parametrize(("kind", "dead"), [("relu", True), ("tanh", False)])
def test_only_a_relu_is_dead_where_its_input_is_negative(kind, dead):
    graph = build((4,), lambda b, x: b.dense(b.activation(x, kind), torch.ones(1, 4))).graph
    state = state_of(graph, Region(floats([[-2.0] * 4]), floats([1.0]), math.inf))
    assert (1 in state.live) == dead


@pytest.mark.parametrize("order", [1, -1])
def test_readers_of_different_parts_need_the_whole_node(order):
    parts = windows.Window(1, (4,), (0,), (1,)), windows.Window(2, (2,), (1,), (2,)), windows.Live(3), None
    for other in parts[1:]:
        assert windows._hull(*[parts[0], other][::order]) is None


def test_a_window_does_not_pass_through_a_rearrangement():
    graph = build((1, 1, 4), lambda b, x: b.rearrange(x, lambda at: at.flip(2))).graph
    plan = windows.plan_from(graph, graph.output.index, window=windows.Window(1, (4,), (0,), (1,)))
    assert plan.parts[0] is None
