"""The witness's derivatives against torch.func, and its Lanczos steps against a full SVD."""

from functools import partial

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.search.witness.ascent import Candidates, aligned
from certgsvd.search.witness.derivatives import gradients, tangent_rules
from certgsvd.vectors import unit
from tests.nets import build

SMOOTH = {
    "layer norm": lambda b, x: b.normalize(x, 1e-3, True),
    "rms norm": lambda b, x: b.normalize(x, 1e-3, False),
    "softmax": lambda b, x: b.softmax(x, -2),
    "masked softmax": lambda b, x: b.softmax(x, -1, keep=torch.ones(4, 4).tril().bool()),
    "log softmax": lambda b, x: b.softmax(x, -1, log=True),
    "length": lambda b, x: b.length(x, 0.1),
    "multiply": lambda b, x: b.multiply(x, b.affine(x, scale=2.0, shift=1.0)),
    "matmul": lambda b, x: b.matmul(x, b.affine(x, scale=2.0, shift=1.0)),
}


def test_every_op_has_a_tangent():
    assert tangent_rules(1.0).keys() == VALUE_RULES.keys()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", SMOOTH)
def test_the_gradients_of_a_smooth_op_s_slope_are_exact(name):
    graph = build((4, 4), SMOOTH[name]).graph
    x, v = torch.randn(2, 3, 4, 4, dtype=torch.float64)

    def slopes(x, v):
        return torch.func.jvp(partial(evaluate, graph), (x,), (v,))[1].norm(dim=1).sum()

    torch.testing.assert_close(gradients(graph, x, v, 1.0), torch.func.grad(slopes, (0, 1))(x, v))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("outputs", [1, 3, 200])
def test_lanczos_steps_find_the_top_singular_vector(outputs, dtype):
    weight = torch.randn(outputs, 200, dtype=torch.float64)
    graph = build((200,), lambda b, x: b.dense(x, weight)).graph.to(dtype=dtype)
    v = unit(torch.randn(1, 200, dtype=torch.float64))
    found = aligned(graph, dtype, EVERYWHERE, Candidates(0 * v, v, (v @ weight.T).norm(dim=1)), 100)
    top = float(torch.linalg.matrix_norm(weight, 2))
    assert float((found.directions @ weight.T).norm()) == pytest.approx(top, rel=1e-7)
    assert float(found.gains) == pytest.approx(top, rel=1e-5)


def test_a_pooled_image_gets_its_top_singular_value():
    """The gradient through a pool is not contiguous."""
    layers = nn.AvgPool2d(4), nn.Flatten(), nn.Linear(128, 10)
    found = certgsvd.lipschitz(certgsvd.trace(nn.Sequential(*layers), torch.zeros(1, 8, 16, 16)))
    exact = float(torch.linalg.matrix_norm(layers[-1].weight.detach().double(), 2)) / 4
    assert 0.999 * exact <= found.lower <= exact <= found.upper
