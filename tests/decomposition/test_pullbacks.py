import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import InputError, SVDNet


@pytest.fixture
def x():
    return torch.rand(40, 12, dtype=torch.float64)


@pytest.fixture(params=["learned", "exact", "certified"])
def model_and_svd(request, x):
    if request.param == "certified":
        model = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 2)).double().requires_grad_(False)
        return model, certgsvd.gsvd(certgsvd.trace(model, x), effort="fast")
    model = SVDNet((8, 5), (12,), 2, exact=request.param == "exact").double().requires_grad_(False)
    return model, model.gsvd()


def test_null_samples_aim_at_one_output_and_report_the_true_error(model_and_svd, x):
    model, svd = model_and_svd
    grid = certgsvd.null_samples(svd, x, [3, 7], columns=5)
    wanted = model(x[[3, 7]])[:, None]
    error = (model(grid.x.flatten(0, 1)).view(2, 5, 2) - wanted).norm(dim=2)
    assert torch.allclose(grid.target, wanted) and torch.allclose(grid.error, error)
    assert torch.allclose(grid.relative_error, error / (wanted - model(0 * x[:1])).norm(dim=2))
    assert torch.pdist(grid.x[0]).min() > 0 and x.min() <= grid.x.min() and grid.x.max() <= x.max()
    assert torch.equal(grid.x, certgsvd.null_samples(svd, x, [3, 7], columns=5).x)
    assert not torch.equal(grid.x, certgsvd.null_samples(svd, x, [3, 7], columns=5, seed=1).x)


@pytest.mark.parametrize("hold", [False, True])
def test_interpolation_aims_along_a_line_and_refining_gets_there(model_and_svd, x, hold):
    model, svd = model_and_svd
    rough, fine = (certgsvd.interpolate(svd, x, [(0, 1)], columns=3, hold=hold, refine=n) for n in (0, 60))
    a, b = model(x[:2])
    line = torch.stack([a, (a + b) / 2, b])
    assert torch.allclose(rough.target[0], line)
    assert (fine.error <= rough.error).all()
    assert (model(fine.x[0]) - line).norm() <= 0.01 * rough.error.norm()


def test_an_exact_inverse_returns_the_samples_and_hold_keeps_the_null_part(x):
    net = SVDNet((4,), (12,), 2, exact=True)
    assert torch.allclose(certgsvd.interpolate(net, x, [(2, 5)], columns=2).x[0], x[[2, 5]])
    assert torch.allclose(certgsvd.null_samples(net, x, [2]).x[0, 0], x[2])
    held = certgsvd.interpolate(net, torch.cat([x, 9 * x, 0 * x]), [(2, 5)], hold=True).x[0]
    assert torch.allclose(held / held.norm(dim=1, keepdim=True), x[2] / x[2].norm())


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        ([40], {}, "0 to 39"),
        ([-1], {}, "0 to 39"),
        ([0.5], {}, "whole"),
        ([10**30], {}, "0 to 39"),
        ([], {}, "1 to 64"),
        ([0], {"columns": 10**9}, "--columns"),
        ([0], {"columns": 41}, "there are 40"),
        ([0], {"refine": -1}, "--refine"),
    ],
)
def test_refusals_name_the_cause(x, samples, options, cause):
    with pytest.raises(InputError, match=cause):
        certgsvd.null_samples(SVDNet((4,), (12,), 2), x, samples, **options)
