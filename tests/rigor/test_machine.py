"""torch's global settings, as a caller may have left them."""

import contextlib

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import InputError
from tests.nets import mlp

NETWORK = mlp(
    [[[1.0, -0.5, 0.25], [-0.75, 1.0, 0.5], [0.5, 0.5, -1.0]], [[1.0, -1.0, 0.5], [-0.5, 0.75, 1.0]]]
)
X = torch.tensor([[1.0, 0.25, 0.5]], dtype=torch.float64)


@contextlib.contextmanager
def flushing():
    torch.ones(2**20).exp()  # Threads that first start while this one flushes would go on flushing.
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_no_weight_is_read_as_zero():
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)).eval()
    nn.init.constant_(module[0].weight, 1e-39)
    nn.init.constant_(module[1].weight, 1e38)
    with flushing(), pytest.raises(InputError, match="flushes subnormal"):
        certgsvd.trace(module, torch.zeros(1, 1))
    assert certgsvd.lipschitz(certgsvd.trace(module, torch.zeros(1, 1)), effort="fast").upper > 0.099


WAYS_IN = {
    "load": lambda: certgsvd.load("any.onnx"),
    "lipschitz": lambda: certgsvd.lipschitz(NETWORK, effort="fast"),
    "gsvd": lambda: certgsvd.gsvd(NETWORK, effort="fast"),
    "radius": lambda: certgsvd.radius(NETWORK, X, effort="fast"),
    "verify": lambda: certgsvd.verify("any.cert", NETWORK),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_nothing_is_proved_without_subnormals(way):
    with flushing(), pytest.raises(InputError, match="flushes subnormal"):
        WAYS_IN[way]()


@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.autocast("cpu"), float64_by_default])
def test_other_settings_change_no_result(setting):
    def figures():
        radii = certgsvd.radius(NETWORK, X.clone(), norm="inf")
        certgsvd.verify(radii.certificate(), NETWORK)
        return float(radii.radius), WAYS_IN["lipschitz"]().upper, float(WAYS_IN["gsvd"]().sigma[0])

    with setting():
        found = figures()
    assert min(found) > 0 and found == pytest.approx(figures(), rel=1e-3)
