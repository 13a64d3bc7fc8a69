"""The float64 and the wide enclosures of products, lengths and masked softmaxes, against mpmath."""

import math

import mpmath
import pytest
import torch

from certgsvd.core.graph.enclose import enclose
from certgsvd.core.graph.enclose_wide import enclose_wide
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.wide import BITS
from tests.graph.oracles import CASES, SHAPE, exact_outputs, exactly, graph_of

NAMES = [name for name in CASES if "norm" not in name]


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workprec(400):
        yield


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scale", [1e-320, 1e-162, 1.0, 400.0, 1e100])
@pytest.mark.parametrize("width", [0, 1e-15, 2])
def test_a_float64_ball_holds_the_exact_values(name, scale, width):
    low = scale * torch.randn(4, *SHAPE, dtype=torch.float64)
    high = low + scale * width
    ball = enclose(graph_of(name), Ball.between(low, high))
    exact = exact_outputs(name, torch.where(torch.rand(low.shape) < 0.5, low, high))
    assert ball.is_finite() and (abs(exact - exactly(ball.mid)) <= exactly(ball.rad)).all()
    if (scale, width) == (1, 0):
        assert ball.rad.max() < 1e-11
        assert abs(exact - exactly(evaluate(graph_of(name), low))).max() < 1e-14


@pytest.mark.parametrize("name", ["multiply", "square", "matmul", "length"])
@pytest.mark.parametrize("size", [1.7e308, math.inf, math.nan])
def test_an_overflow_leaves_no_finite_ball(name, size):
    assert not enclose(graph_of(name), Ball.exact(torch.ones(1, *SHAPE).double() * size)).is_finite()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scale", [1e-162, 1.0, 20.0])
@pytest.mark.parametrize("precision", [2, 8])
def test_a_wide_ball_holds_the_exact_values(name, scale, precision):
    points = scale * torch.randn(3, *SHAPE, dtype=torch.float64)
    wide = enclose_wide(graph_of(name), points, precision)
    mid = sum(
        exactly(digit.double()) * mpmath.ldexp(1, wide.exponent + BITS * place)
        for place, digit in enumerate(wide.digits)
    )
    assert (abs(exact_outputs(name, points) - mid) <= exactly(wide.rad)).all()
    if (scale, precision) == (1, 8):
        in_float64 = "length" in name or "log" in name
        assert wide.rad.max() < (1e-11 if in_float64 else 1e-25)
