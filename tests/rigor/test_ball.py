import math
import operator

import pytest
import torch

from certgsvd.core.rigor.ball import Ball
from tests.rigor.exact import LARGEST, SMALLEST, corner, floats, holds, rational, scattered

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.matmul]


def random_ball(around, width):
    mid = scattered(6, 6, around=around, binades=8)
    return Ball(mid, mid.abs() * width * torch.rand(6, 6, dtype=torch.float64))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("width", [0, 1e-16, 1e-3, 5])
@pytest.mark.parametrize(("first", "second"), [(0, 0), (-535, -535), (-1060, 990), (990, -1060), (480, 480)])
def test_operations_hold_the_exact_result(operation, width, first, second):
    a, b = random_ball(first, width), random_ball(second, width)
    result = operation(a, b)
    assert all(holds(result, operation(corner(a), corner(b))) for _ in range(4))


@pytest.mark.parametrize("operation", [operator.add, operator.mul, operator.matmul])
@pytest.mark.parametrize("width", [0, 0.1])
def test_operations_on_positive_balls_reach_their_upper_end(operation, width):
    a, b = (Ball(ball.mid.abs(), ball.rad) for ball in (random_ball(0, width), random_ball(0, width)))
    top = operation(rational(a.mid) + rational(a.rad), rational(b.mid) + rational(b.rad))
    result = operation(a, b)
    assert holds(result, top)
    assert (rational(result.high) / top < 1 + 1e-14).all()


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("width", [0, 0.1])
def test_sum(axis, width):
    ball = random_ball(0, width)
    total = ball.sum(axis)
    assert holds(total, corner(ball).sum(axis))
    assert (total.rad <= ball.rad.sum(axis) + 1e-14 * ball.mid.abs().sum(axis)).all()
    assert ball.sum(axis, keepdim=True).mid.ndim == 2


def test_cancellation_keeps_what_rounding_lost():
    terms = Ball.exact(floats([[1e20, 1, -1e20]]))
    assert holds(terms.sum(1), 1)
    assert holds(terms @ Ball.exact(torch.ones(3)), 1)


@pytest.mark.parametrize(
    ("low", "high"),
    [(0, 0), (SMALLEST, SMALLEST), (-SMALLEST, 3 * SMALLEST), (0.1, 0.3), (-1e-30, 1), (1e308, LARGEST)],
)
def test_between_holds_both_ends_and_little_more(low, high):
    ends = floats([low, high])
    ball = Ball.between(ends[:1], ends[1:])
    assert holds(ball, rational(ends))
    assert ball.rad <= (high - low) / 2 + 2 * math.ulp(high)


def test_ends_and_magnitudes_lie_outside():
    ball = random_ball(0, 2)
    mid, rad = rational(ball.mid), rational(ball.rad)
    assert (rational(ball.low) <= mid - rad).all()
    assert (rational(ball.high) >= mid + rad).all()
    assert (rational(ball.magnitude) >= abs(mid) + rad).all()
    assert (rational(ball.least_magnitude) <= (abs(mid) - rad).clip(0)).all()
    assert torch.allclose(ball.least_magnitude, (ball.mid.abs() - ball.rad).clamp(min=0), rtol=1e-15, atol=0)


@pytest.mark.parametrize("mid", [math.inf, -math.inf, math.nan])
def test_an_overflowed_midpoint_proves_no_bound(mid):
    ball = Ball(floats([mid]), floats([1.0]))
    assert not ball.is_finite()
    assert not (ball.low > -math.inf or ball.high < math.inf)
    assert not (ball.least_magnitude > 0 or ball.magnitude < math.inf)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_unbounded_ball_stays_unbounded(operation):
    unbounded = Ball.between(floats([[0.0]]), floats([[math.inf]]))
    assert not operation(unbounded, Ball.exact(floats([[2.0]]))).is_finite()
    assert not operation(Ball.exact(floats([[2.0]])), unbounded).is_finite()
