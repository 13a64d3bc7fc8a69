"""Rows in receptive fields against whole rows."""

import math

import pytest
import torch

from certgsvd.core.crown import backward, batching, rows
from certgsvd.core.crown.slopes import decoded
from certgsvd.frontends import layers
from tests.crown.passes import state_of
from tests.crown.zoo import conv, region_of, relu
from tests.nets import build, jacobian, mlp
from tests.random_graphs import randn


def wrapped(b, x):
    return conv(b, layers.pad(b, x, [(0, 0), (0, 0), (1, 1)], "circular"), 2, margin=(0, 0))


def two_strides(b, x):
    """Both branches have 4 positions, and read the input at different scales."""
    return b.add(conv(b, x, 2, 2, stride=3, margin=(0, 0)), conv(b, x, 2, 6, stride=2, margin=(0, 0)))


LINEAR = {
    "strides": lambda b, x: conv(b, conv(b, x, 3, 2, 2, 3, (3, 1)), 2, 3, 2, 1, (1, 2)),
    "scaled": lambda b, x: conv(b, b.affine(conv(b, x, 2), scale=randn(1, 2, 12)), 2),
    "lopsided sum": lambda b, x: b.add(conv(b, x, 2, margin=(2, 0)), conv(b, x, 2, 2, margin=(0, 1))),
    "two strides": two_strides,
    "circular": lambda b, x: conv(b, wrapped(b, x), 2),
    "reshaped": lambda b, x: conv(b, b.reshape(conv(b, x, 2), (1, 4, 6)), 2),
    "mirrored": lambda b, x: conv(b, b.rearrange(conv(b, x, 2), lambda at: at.flip(2)), 2),
}


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("tile_rows", [0, 6, math.inf])
def test_each_row_reaches_the_input_as_the_jacobian_s(name, tile_rows, monkeypatch):
    monkeypatch.setattr(batching, "TILE_ROWS", tile_rows)
    monkeypatch.setattr(batching, "TILE_FILL", 0)
    network = build((1, 2, 12), LINEAR[name])
    graph, weights = network.graph, randn(2, 24)
    state = state_of(graph, region_of(graph, [1.0, 1.0], 2), entries=2**16)
    state.at_input = lambda a, chunk, window: rows.dot(a, *chunk.read(window, weights))
    wanted = torch.ones(2, 2 * graph.output.size, dtype=torch.bool)
    wanted[0, 0] = False
    found = backward.entry_bounds(state, graph.output, 0, wanted)
    exact = weights @ jacobian(network, randn(1, 2, 12)).T
    torch.testing.assert_close(found[wanted], torch.cat([exact, -exact], 1)[wanted])


def test_every_stored_slope_is_admissible():
    assert decoded(torch.arange(-128, 128).to(torch.int8), torch.float64).abs().max() == 1


def test_a_node_that_is_read_twice_gets_both_rows():
    graph = build((1,), lambda b, x: relu(b, b.add(x, x))).graph
    state = state_of(graph, region_of(graph, [1.0], 2), entries=64)
    found = backward.entry_bounds(state, graph.nodes[1], 0, torch.ones(1, 2, dtype=torch.bool))
    assert ((found > -2.001) & (found <= -2)).all()


def test_a_dense_layer_s_rows_start_from_its_weight_with_either_sign():
    graph = mlp([torch.ones(1, 1)]).graph
    state = state_of(graph, region_of(graph, [1.0], 2), entries=64)
    state.at_input = lambda a, chunk, window: a.sum(2)
    found = backward.entry_bounds(state, graph.nodes[1], 0, torch.ones(1, 2, dtype=torch.bool))
    assert found.tolist() == [[1, -1]]
