"""The anchored search on a stack of samples, against the same search on each alone."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.options import Effort
from certgsvd.search.ellipsoids.ascent import forward
from certgsvd.search.folding import with_fewest_inputs
from certgsvd.search.radii import aiming, anchored
from certgsvd.search.radii.search import ROUNDS, Search
from tests.radii.single_routes import query_of


def network_of(*middle):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(40, 16), nn.ReLU(), nn.Linear(16, 12), *middle, nn.Linear(12, 4))
    return certgsvd.trace(module.eval(), torch.zeros(1, 40))


@torch.no_grad()
def searched(query, x):
    search = Search(query, x, query.classifier.predict(x), None)
    search.by_constants()
    before = search.best.radii
    search.by_ellipsoid(ROUNDS[Effort.BALANCED], 0, lambda done: None)
    return before, search.best.radii


def test_a_stack_gives_each_sample_what_it_gets_alone():
    query, x = query_of(network_of(nn.ReLU()), 2), torch.randn(5, 40).double()
    assert aiming.stack_size(query.graph) > len(x)
    before, together = searched(query, x)
    assert (together > 1.2 * before).all()
    alone = torch.cat([searched(query, one[None])[1] for one in x])
    assert together.tolist() == pytest.approx(alone.tolist(), rel=2e-3)


def test_a_first_pass_that_aims_too_far_is_made_up_for(monkeypatch):
    query, x = query_of(network_of(nn.ReLU()), 2), torch.randn(5, 40).double()
    usual = searched(query, x)[1]

    def overshooting(*arguments):
        for target, *found in aiming.aimed(*arguments):
            yield (target if target.shortfall else replace(target, radius=2 * target.radius)), *found

    monkeypatch.setattr(anchored, "aimed", overshooting)
    assert searched(query, x)[1].tolist() == pytest.approx(usual.tolist(), rel=0.03)


def test_a_sample_without_a_slope_does_not_stop_the_others():
    module = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data.normal_()
    module[0].weight.data[:, 0] = 1
    query, x = query_of(certgsvd.trace(module.eval(), torch.zeros(1, 3)), 2), torch.randn(3, 3).double()
    # Every neuron of the first layer is off, far beyond this sample's radius.
    x[0, 0] = -1e4
    assert searched(query, x)[1][1:].tolist() == pytest.approx(searched(query, x[1:])[1].tolist(), rel=2e-3)


def test_sectors_that_are_not_activations_are_searched_for_one_sample_at_a_time():
    query = query_of(network_of(nn.LayerNorm(12, eps=1.0), nn.ReLU()), 2)
    assert aiming.stack_size(query.graph) == 1
    before, after = searched(query, torch.randn(2, 40).double())
    assert (after > 1.2 * before).all()


def test_fewer_inputs_give_the_same_ellipsoid():
    graph = network_of(nn.ReLU()).graph
    relaxed = relax(graph, Section(0, 0, graph.output.index), {}).graph
    smaller = with_fewest_inputs(relaxed)
    assert smaller.input.size == 16
    rows = [forward(own, torch.eye(own.input.size).double(), lambda _, z: z) for own in (relaxed, smaller)]
    torch.testing.assert_close(*(own.flatten(1).T @ own.flatten(1) for own in rows))
