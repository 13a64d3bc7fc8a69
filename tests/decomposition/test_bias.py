import math

import numpy as np
import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import InputError, SVDNet


def test_an_svdnet_against_numpy():
    net = SVDNet((8, 6), (5,), 3).double().requires_grad_(False)
    x, y = torch.randn(300, 5).double(), np.resize([0, 2, 7, 7], 300)
    found, code = certgsvd.bias(net, x, y), net.encode(x).numpy()
    _, sigma, Vt = np.linalg.svd(net.K.weight.numpy())
    energy = (code @ Vt.T) ** 2 / (code**2).sum(1, keepdims=True)
    assert found.classes.tolist() == [0, 2, 7] and found.count.tolist() == [75, 75, 150]
    assert np.allclose(found.null_share, [energy[y == c, 3:].sum(1).mean() for c in (0, 2, 7)])
    assert np.allclose(found.leading_share, [energy[y == c, 0].mean() for c in (0, 2, 7)])
    assert found.sigma_ratio == pytest.approx(sigma[0] / sigma[1])


def test_a_linear_model_by_hand():
    layer = nn.Linear(3, 2, bias=False)
    layer.load_state_dict({"weight": torch.tensor([[3.0, 0, 0], [0, 1, 0]])})
    svd = certgsvd.gsvd(certgsvd.trace(layer, torch.zeros(1, 3)), slack=0.1)
    found = certgsvd.bias(svd, [[2, 0, 0], [0, 1, 1], [0, 0, 0]])
    assert found.classes.tolist() == [0, 1] and found.left_out == 1
    assert found.null_share.tolist() == pytest.approx([0.1, 0.55], abs=1e-5)
    assert found.leading_share.tolist() == pytest.approx([0.9, 0], abs=1e-5)
    assert found.effective_rank == pytest.approx(0.75**-0.75 * 0.25**-0.25)


def test_one_output_has_rank_one():
    found = certgsvd.bias(SVDNet((4,), (2,), 1), [[1, 2]], [0])
    assert found.effective_rank == 1 and found.sigma_ratio == math.inf


@pytest.mark.parametrize(
    ("model", "x", "cause"),
    [
        (SVDNet((4,), (2,), 1), [[1, 2]], "give labels"),
        (SVDNet((4,), (2,), 2), [[0, 0]], "anchor"),
        (SVDNet((4,), (2,), 2), torch.zeros(0, 2), "no samples"),
        (nn.Linear(2, 2), [[1, 2]], "certgsvd.gsvd"),
    ],
)
def test_refusals_name_the_cause(model, x, cause):
    with pytest.raises(InputError, match=cause):
        certgsvd.bias(model, x)
