import pytest
import torch
from torch import nn

import certgsvd


@pytest.fixture(scope="package")
def module():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


@pytest.fixture(scope="package")
def net(module):
    return certgsvd.trace(module, torch.zeros(1, 4))


@pytest.fixture(scope="package")
def x():
    return 4 * torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="package")
def radii(net, x):
    return certgsvd.radius(net, x, effort="fast", classes=["ant", "bee", "<cat>"])
