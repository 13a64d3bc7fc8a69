"""Layers of the libraries for 1-Lipschitz networks."""

import copy
import importlib.util

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import certgsvd
from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import walk
from certgsvd.core.options import Arithmetic
from tests.conftest import require
from tests.lipschitz.ellipsoid_helpers import block_bound
from tests.nets import curves_of


class Householder(nn.Module):
    def __init__(self, theta, half=0.5, limit=0, other=None):
        super().__init__()
        self.theta, self.share, self.limit = nn.Parameter(theta), half, limit
        self.other = self.theta if other is None else nn.Parameter(other)

    def forward(self, z):
        x, y = z.chunk(2, 1)
        theta, other = self.theta, self.other
        side = x * (self.share * theta).sin() - y * (self.share * theta).cos()
        first = x * (side <= self.limit) + (x * other.cos() + y * other.sin()) * (side > self.limit)
        second = y * (side <= self.limit) + (x * other.sin() - y * other.cos()) * (side > self.limit)
        return torch.cat([first, second], 1)


def traced(module, *shape):
    return certgsvd.trace(module.eval(), torch.zeros(1, *shape))


def test_a_householder_activation_is_exact_and_gets_one():
    module = Householder(4 * torch.randn(3, 1, 1))
    network, x = traced(module, 6, 2, 3), torch.randn(50, 6, 2, 3, dtype=torch.float64)
    assert torch.allclose(network(x), module.double()(x).flatten(1), 0, 1e-13)
    assert 1 <= float(block_bound(network.graph)) < 1 + 1e-12


def test_float32_is_covered_where_it_may_choose_the_wrong_side():
    """The last node's allowance for its weights alone must cover it."""
    module = Householder(theta := 7 * torch.rand(8))
    graph = (network := traced(module, 16)).graph
    angles, lengths = theta / 2 + 1e-7 * torch.randn(2000, 8), torch.randn(2000, 8)
    z = torch.cat([lengths * angles.cos(), lengths * angles.sin()], 1)
    errors = (module(z).double() - network(z.double())).abs()
    last = graph.output
    folded = network(z.double()) @ last.op.weight
    assert 0 < (errors / (folded.abs() @ last.op.executed_error.T)).max() < 0.1
    ranges = {last.inputs[0]: (folded[:, None], folded[:, None])}
    assert (errors <= execution_error(graph, last, ranges, Arithmetic.FLOAT32)[:, 0]).all()


@pytest.mark.parametrize("change", [{"half": 0.5001}, {"limit": 1e-9}, {"other": torch.ones(2) + 1e-6}])
def test_a_selection_whose_sides_do_not_meet_is_refused(change):
    with pytest.raises(UnsupportedModel, match="jumps"):
        traced(Householder(torch.ones(2), **change), 4)


def test_householder_angles_that_do_not_fit_are_refused():
    with pytest.raises(UnsupportedModel, match="another axis"):
        traced(Householder(torch.ones(2, 3)), 4, 3)
    with pytest.raises(UnsupportedModel, match="16 bits"):
        traced(Householder(torch.ones(2)).bfloat16(), 4)


class RootOfTwo(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.second = second

    def forward(self, x):
        return (0.5 * x**2 + self.second(x.flip(1).tanh()) + 1e-6).sqrt()


def test_the_root_mean_square_of_two_branches_gets_one():
    module, x = RootOfTwo(lambda y: y**2 / 2), torch.randn(9, 3, dtype=torch.float64)
    network = traced(module, 3)
    assert torch.allclose(network(x), module(x), 0, 1e-13)
    assert 1 <= float(block_bound(network.graph)) < 1 + 1e-12


def test_gains_on_both_sides_of_a_sum_cannot_hide_an_underflow():
    class Magnified(nn.Module):
        def forward(self, x):
            return (2.0**56 * (2.0**56 * x[:, :1] ** 2 + x[:, 1:] ** 2)).sqrt()

    module, x = Magnified(), torch.tensor([[2.0**-76, 0]], dtype=torch.float64)
    network = traced(module, 2)
    assert module(x.float()) == 0 and float(network(x)) == pytest.approx(2.0**-20)
    graph = network.graph
    ranges = {node.index: (value, value) for node, value in walk(graph, VALUE_RULES, x)}
    assert any(execution_error(graph, node, ranges, Arithmetic.FLOAT32).isinf().any() for node in graph.nodes)


@pytest.mark.parametrize(
    "second", [lambda y: y.abs(), lambda y: y * y.tanh(), lambda y: -0.1 * y**2, lambda y: y**2 + 1]
)
def test_the_root_of_another_sum_is_no_length(second):
    assert "power" in curves_of(traced(RootOfTwo(second), 3))


class PowerIteration(nn.Module):
    """Divides by the spectral norm, and takes a step on each run, in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("vector", torch.ones(2))

    def forward(self, weight):
        self.vector.set_(nn.functional.normalize(weight.detach().T @ weight.detach() @ self.vector, dim=0))
        return weight / (weight @ self.vector).norm()


def iterated(runs):
    layer = nn.Linear(2, 2)
    layer.weight.data = torch.tensor([[3.0, 0.0], [0.0, 2.0]])
    parametrize.register_parametrization(layer, "weight", PowerIteration())
    for _ in range(runs):
        layer(torch.zeros(2))
    return layer


def test_a_weight_that_has_settled_is_a_constant():
    layer = iterated(20)
    before = copy.deepcopy(layer.state_dict())
    graph = traced(layer, 2).graph
    assert float(block_bound(graph)) == pytest.approx(1)
    assert "parametrizations.weight: this weight updates itself" in graph.assumptions[-1]
    assert all(torch.equal(value, before[name]) for name, value in layer.state_dict().items())


def test_a_weight_that_still_moves_is_refused():
    with pytest.raises(UnsupportedModel, match="by more than rounding"):
        traced(iterated(0), 2)


@pytest.mark.parametrize("batches", [0, 3])
@pytest.mark.parametrize("name", ["BatchCentering", "BatchLipNorm"])
def test_torchlip_batch_statistics(name, batches):
    require(importlib.util.find_spec("deel"), "deel-torchlip is not installed")
    from deel import torchlip as lip

    model = nn.Sequential(getattr(lip, name)(4), lip.HouseHolder(4))
    for _ in range(batches):
        model(torch.randn(8, 4, 3, 3) + 2)
    network, x = traced(model, 4, 3, 3), torch.randn(5, 4, 3, 3)
    assert model[0].running_num_batches == batches
    assert torch.allclose(network(x).float(), model(x).flatten(1), atol=1e-5)
    with pytest.raises(UnsupportedModel):
        certgsvd.trace(model.train(), x)


def test_orthogonium_layers():
    require(importlib.util.find_spec("orthogonium"), "orthogonium is not installed")
    from orthogonium import layers

    model = nn.Sequential(layers.AdaptiveOrthoConv2d(2, 4, 3, stride=2, padding=1), layers.HouseHolder(4))
    assert float(block_bound(traced(model, 2, 6, 6).graph)) == pytest.approx(0.5**0.5, rel=1e-3)
