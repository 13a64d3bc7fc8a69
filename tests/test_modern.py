"""Modern architectures from end to end: attention, recurrence, gates and Lipschitz-constrained layers."""

import importlib.util
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import certgsvd
from certgsvd import Domain
from certgsvd.core.lipschitz.blocks import compose
from certgsvd.search.ellipsoids.matrices import block_bounds
from tests.conftest import require
from tests.crown.passes import ranges_on
from tests.frontends.test_pytorch_trace import Apply
from tests.nets import jacobian

LENGTH, WIDTH = 3, 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(2, WIDTH), nn.Linear(WIDTH, 2)
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.places = nn.Parameter(torch.randn(1, LENGTH + 1, WIDTH))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True, norm_first=first)
                for first in (True, False)
            )
        )

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.embed(x)], 1)
        return self.head(self.blocks(tokens + self.places)[:, 0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, WIDTH, batch_first=True), nn.Linear(WIDTH, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def trained(model, x, y, steps):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval()


def two_clouds(*shape):
    y = torch.arange(64) % 2
    return torch.randn(64, *shape) / 2 + (y - 0.5).view(-1, *[1] * len(shape)), y


@pytest.fixture(scope="module", params=[Transformer, Recurrent])
def case(request):
    """A trained network, and two samples that it gets right."""
    torch.manual_seed(0)
    x, y = two_clouds(LENGTH, 2)
    model = trained(request.param(), x, y, steps=30)
    right = model(x).argmax(1) == y
    assert right.float().mean() > 0.9
    return certgsvd.trace(model, x), x[right][:2], y[right][:2]


def test_a_local_bound_holds_and_verifies(case):
    network, x, _ = case
    bound = certgsvd.lipschitz(network, domain=Domain(center=x[0], within=1e-3), effort="fast")
    steepest = torch.linalg.matrix_norm(jacobian(network, x[0].double()), 2)
    assert 0.9 * steepest <= bound.lower <= bound.upper and steepest <= bound.upper
    graph = network.graph
    on_a_box = compose(block_bounds(graph, ranges_on(graph, Domain(low=-3.0, high=3.0))))[graph.output.index]
    assert bound.upper <= float(on_a_box) / 2
    certgsvd.verify(bound.certificate(), network)


def test_a_gsvd_reproduces_the_model_and_verifies(case):
    network, x, _ = case
    svd = certgsvd.gsvd(network, domain=Domain(center=x[0], within=0.01), effort="fast")
    near = x[0].double() + 0.009 * F.normalize(torch.randn(8, LENGTH * 2).double()).view(8, LENGTH, 2)
    lifted = svd.lift(near)
    assert torch.allclose(lifted.norm(dim=1), torch.tensor(0.009).double())
    assert torch.allclose(svd.output(lifted), network(near), atol=1e-9)
    certgsvd.verify(svd.certificate(), network)


def test_radii_are_positive_and_verify(case):
    network, x, y = case
    radii = certgsvd.radius(network, x, y, norm=2, effort="fast")
    assert (radii.radius > 0).all() and (radii.radius <= radii.attack_radius).all()
    certgsvd.verify(radii.certificate(), network)


def test_a_deel_torchlip_mlp_is_certified_at_one():
    require(importlib.util.find_spec("deel"), "deel-torchlip is not installed")
    from deel import torchlip

    model = torchlip.Sequential(
        torchlip.SpectralLinear(6, 16),
        torchlip.GroupSort2(),
        torchlip.SpectralLinear(16, 8),
        torchlip.MaxMin(),
        torchlip.SpectralLinear(16, 8),
        torchlip.GroupSort(4),
        torchlip.SpectralLinear(8, 2),
    )
    x, y = two_clouds(6)
    network = certgsvd.trace(trained(model, x, y, steps=5), x)
    bound = certgsvd.lipschitz(network, effort="fast")
    assert 0.5 <= bound.lower <= bound.upper <= 1.001
    certgsvd.verify(bound.certificate(), network)


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_leaves_a_convolution_steeper_than_one(spectral_norm):
    conv = spectral_norm(nn.Conv2d(2, 2, 3, padding=1, bias=False))
    for _ in range(50):
        conv(torch.zeros(1, 2, 6, 6))
    bound = certgsvd.lipschitz(certgsvd.trace(conv.eval(), torch.zeros(1, 2, 6, 6)), effort="fast")
    assert torch.linalg.matrix_norm(conv.weight.flatten(1), 2) <= 1.001
    assert 1.1 < bound.lower <= bound.upper <= 1.01 * bound.lower
    step = (bound.witness.first - bound.witness.second)[None]
    assert F.conv2d(step, conv.weight.double(), padding=1).norm() > 1.1 * step.norm()


def test_a_product_of_inputs_is_bounded_only_on_a_box():
    network = certgsvd.trace(Apply(lambda x: x[:, 0] * x[:, 1]), torch.zeros(1, 2))
    with pytest.raises(certgsvd.UnsupportedModel, match=r"layer 'mul'.*--box"):
        certgsvd.lipschitz(network)
    bound = certgsvd.lipschitz(network, domain=Domain(low=-1.0, high=1.0), effort="fast")
    assert 1.4 <= bound.lower <= math.sqrt(2) <= bound.upper <= 2
