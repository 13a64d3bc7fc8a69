import copy
import gc
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import certgsvd
from certgsvd import InputError, LipschitzEstimate, UnsupportedModel, lipschitz_penalty, margin_loss
from certgsvd.training import estimate as estimates
from tests.training.models import Reparametrised, Residual, mlp

IMAGES = torch.rand(8, 1, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("kind", "x"), [(Residual, IMAGES), (Reparametrised, torch.rand(8, 5))])
def test_it_follows_the_weights_to_the_proved_bound(kind, x):
    module = kind()
    estimate = LipschitzEstimate(module, x, std=0.5)
    before = float(estimate(100).detach())
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
        module(x)
        after = float(estimate(200))
    assert module.training
    network = certgsvd.trace(module.eval(), x, std=0.5)
    bound = certgsvd.lipschitz(network, effort="fast")
    assert abs(math.log(after / before)) > 0.1
    assert 0.98 * bound.upper < after <= bound.upper


def test_its_gradient_is_that_of_the_optimum(monkeypatch):
    monkeypatch.setattr(estimates, "NOISE", 1e-6)
    module = Reparametrised().double()
    estimate = LipschitzEstimate(module, torch.zeros(1, 5))
    estimate(300).backward()
    for name, weight in module.named_parameters():
        if name == "first.bias":
            assert weight.grad is None
            continue
        step, ends = 1e-4 * torch.randn_like(weight), []
        with torch.no_grad():
            for sign in (1, -2, 1):
                weight += sign * step
                ends.append(float(estimate(60)))
        assert (ends[0] - ends[1]) / 2 == pytest.approx(float((weight.grad * step).sum()), rel=0.02), name


def test_shrinking_the_weights_before_a_training_batch_norm_gains_nothing():
    module = Residual()
    estimate, weight = LipschitzEstimate(module, IMAGES), module.branch[0].weight

    def along_the_weight():
        module(IMAGES)
        return float((torch.autograd.grad(estimate().log(), weight)[0] * weight).sum().detach())

    assert abs(along_the_weight()) < 1e-3
    module.eval()
    assert along_the_weight() > 0.1


def test_any_order_of_calls_in_a_training_loop():
    module = Residual()
    estimate = LipschitzEstimate(module, IMAGES)
    with torch.inference_mode():
        first = estimate()
    with torch.autocast("cpu", torch.bfloat16):
        early, logits, late = estimate(), module(IMAGES), estimate()
        loss = margin_loss(logits, torch.arange(8) % 3, early + late, 0.1)
    assert early.dtype == late.dtype == torch.float32 and early.item() == pytest.approx(
        first.item(), rel=0.05
    )
    pickle.loads(pickle.dumps(module))
    loss.backward()
    estimate().backward()  # The batch's graph is gone by now.
    assert all(weight.grad.isfinite().all() for weight in module.parameters())
    assert list(estimate.parameters()) == []
    del estimate
    gc.collect()
    assert not any(layer._forward_pre_hooks for layer in module.modules())


def test_its_state_resumes_exactly_and_survives_bad_weights():
    module = mlp()
    estimate, resumed = (LipschitzEstimate(module, torch.zeros(1, 2)) for _ in range(2))
    estimate()
    resumed.load_state_dict(estimate.state_dict())
    weights = copy.deepcopy(module.state_dict())
    with torch.no_grad():
        module[4].weight.zero_()
        assert estimate() == 0
        module[4].weight.fill_(math.nan)
        assert estimate().isnan()
    module.load_state_dict(weights)
    usual = estimate()
    assert usual == resumed()
    with torch.no_grad():
        for layer in module[::2]:
            layer.weight *= 1e20
    assert estimate().item() == pytest.approx(1e60 * usual.item(), rel=0.01)


def test_refusals():
    with pytest.raises(UnsupportedModel, match="no constant to train against"):
        LipschitzEstimate(nn.GLU(), torch.zeros(1, 4))
    with pytest.raises(InputError, match="floating-point batch"):
        LipschitzEstimate(mlp(), torch.zeros(2))
    with pytest.raises(InputError, match="steps must be"):
        LipschitzEstimate(mlp(), torch.zeros(1, 2), steps=0)
    with pytest.raises(InputError, match="class number for each sample"):
        margin_loss(torch.zeros(4, 3), torch.zeros(4), 1.0, 0.1)
    with pytest.raises(InputError, match="above 0"):
        lipschitz_penalty(torch.ones(()), 0)


def test_the_margin_loss_is_that_of_the_worst_step():
    # For orthonormal rows times 3, the step against one margin takes exactly √2·3·eps from it.
    weight, x, labels = 3 * torch.eye(2), torch.randn(5, 2), torch.tensor([0, 1, 1, 0, 1])
    step = 0.4 * (weight[1 - labels] - weight[labels]) / math.sqrt(18)
    assert margin_loss(x @ weight, labels, 3.0, 0.4).isclose(F.cross_entropy((x + step) @ weight, labels))
    worst = F.softplus(-(3 * x[:, 0] * (2 * labels - 1) - 1.2)).mean()
    assert margin_loss(3 * x[:, :1], labels, 3.0, 0.4).isclose(worst)
    assert lipschitz_penalty(torch.tensor([1.0, 2 * math.e]), 2).tolist() == pytest.approx([0, 1])
