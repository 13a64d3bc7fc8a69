import math

import numpy as np
import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import Domain, InputError
from certgsvd.blackbox.differences import Cosines
from tests.nets import mlp, random_layers

A = np.array([[0.3, 0.4, 0.0], [6.0, 0.0, -8.0]])


class Spy:
    def __init__(self, function):
        self.function, self.batches = function, []

    def __call__(self, x):
        self.batches.append(torch.as_tensor(x).detach().clone())
        return self.function(x)


def detached(x):
    return x.detach() @ torch.tensor(A).T


@pytest.mark.parametrize(
    ("function", "kind", "ascent"),
    [
        (lambda x: x @ A.T + 1, np.asarray, "queries"),
        (lambda x: x @ torch.tensor(A).T, torch.as_tensor, "gradients"),
        (detached, torch.as_tensor, "queries"),
        (lambda x: (x.numpy() @ A.T).tolist(), torch.as_tensor, "queries"),
    ],
)
def test_a_linear_map_gets_its_row_norms_and_the_papers_sigma(function, kind, ascent):
    svd = certgsvd.estimate(function, kind(torch.randn(5, 3).double()))
    assert svd.seen.ascent == ascent
    assert svd.seen.gains.tolist() == pytest.approx([0.5, 10], rel=1e-4)
    assert svd.sigma.tolist() == pytest.approx([14.907, 0.745], abs=2e-3)
    assert (svd.certified, svd.distortion, hasattr(svd, "save")) == (False, (None, None), False)


def test_the_lift_keeps_norms_inverts_and_gives_the_output():
    module = nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    x, anchor = torch.randn(30, 2, 3).double(), torch.randn(2, 3).double()
    svd = certgsvd.estimate(module, x.numpy(), anchor)
    v = svd.lift(x)
    torch.testing.assert_close(v.norm(dim=1), (x - anchor).flatten(1).norm(dim=1))
    torch.testing.assert_close(svd.unlift(v), x)
    torch.testing.assert_close(svd.output(v), module(x))
    assert all(weight.grad is None for weight in module.parameters())


@pytest.mark.parametrize("gradients", [True, False])
def test_gains_rise_have_witnesses_and_stay_below_the_proved_ones(gradients):
    network, x = mlp(*random_layers(20, 16, 3)), torch.randn(20, 20)
    seen = certgsvd.estimate(network, x, gradients=gradients, queries=3000).seen
    changes = (network(seen.witnesses) - network(torch.zeros(1, 20))).diagonal().abs()
    torch.testing.assert_close(seen.gains, changes / seen.witnesses.norm(dim=1))
    assert (seen.gains > 1.3 * seen.data_gains).all()
    assert (seen.gains <= certgsvd.lipschitz(network, effort="fast").output_constants).all()


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("budget", [12, 20, 45, 700])
def test_every_query_is_counted_and_lies_in_the_box(budget, gradients):
    spy = Spy(lambda x: x.sin().cumsum(1)[:, -2:])
    options = {"domain": Domain(0, 1), "queries": budget, "gradients": gradients}
    svd = certgsvd.estimate(spy, torch.rand(10, 40), **options)
    asked = torch.cat(spy.batches)
    assert len(asked) == svd.seen.queries <= budget
    assert asked.min() >= 0 and asked.max() <= 1


def test_held_out_samples_expose_a_poor_estimate_and_their_lift_is_an_error():
    x, rates = np.array([[1.0], [2.0], [3.0], [50.0]]), []
    for seed in range(6):
        svd = certgsvd.estimate(lambda x: x**3, x, queries=6, held_out=0.25, seed=seed)
        rates.append(svd.violation_rate)
        assert svd.violation_rate == (float(svd.seen.gains) < 2500)
        assert float(svd.gamma([[100.0]])) < 0
        with pytest.raises(InputError, match="no lift"):
            svd.lift([[100.0]])
    assert set(rates) == {0, 1}


def test_dead_outputs_and_nans_away_from_the_data_do_no_harm():
    x = torch.rand(10, 2) + 1
    svd = certgsvd.estimate(lambda x: torch.stack([x[:, 0].log(), 0 * x[:, 1]], 1), x, [1.0, 1.0])
    assert svd.sigma.isfinite().all() and svd.lift(x).isfinite().all()
    with pytest.raises(InputError):
        svd.lift([[-1.0, 0.0]])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("model.onnx", {}, "cannot be called"),
        (lambda x: x.sum(), {}, "one row of outputs"),
        (lambda x: x @ torch.ones(5, 2), {}, "fails on a batch"),
        (torch.log, {}, "at the anchor"),
        (lambda x: (-x).sqrt(), {}, "for sample"),
        (nn.Sequential(nn.Dropout()), {}, "eval"),
        (torch.sin, {"queries": 5}, "take 6 queries"),
        (torch.sin, {"held_out": 1}, "--held-out"),
        (torch.sin, {"domain": Domain(2, 3)}, "sample 0 lies outside"),
        (torch.sin, {"slack": math.nan}, "--slack"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(InputError, match=message):
        certgsvd.estimate(function, torch.rand(4, 3), **options)


@pytest.mark.parametrize("shape", [(1,), (2, 5, 3), (1027,)])
def test_cosines_are_an_orthonormal_basis_below_their_peak(shape):
    size = math.prod(shape)
    directions = Cosines(shape, torch.float64).smoothest(size)
    rows = torch.cat(list(directions.chunks()))
    torch.testing.assert_close(rows @ rows.T, torch.eye(size).double())
    assert rows.abs().max() <= directions.peak * (1 + 1e-12)
