import math
import operator
from fractions import Fraction

import mpmath
import pytest
import torch

from certgsvd.core.rigor.rounding import (
    FLOAT32_UNIT,
    LIBM_ERROR,
    TINY,
    UNIT,
    divided,
    down,
    gamma,
    inflate,
    mean,
    norm_down,
    norm_up,
    power_of_two_near,
    up,
)
from tests.rigor.exact import LARGEST, SMALLEST, floats, rational, scattered


@pytest.mark.parametrize("unit", [UNIT, FLOAT32_UNIT])
@pytest.mark.parametrize("count", [1, 2, 3, 1000, 2**22 + 1])
def test_gamma_is_just_above_its_formula(count, unit):
    exact = count * Fraction(unit) / (1 - count * Fraction(unit))
    assert exact <= gamma(count, unit) <= exact * (1 + 4 * Fraction(UNIT))


def test_gamma_gives_up_on_too_many_roundings():
    assert gamma(2**24, FLOAT32_UNIT) == math.inf


def test_up_and_down_step_to_the_neighbours():
    edges = [0.0, SMALLEST, 2.0**-1022, 1.0, 2.0, LARGEST, math.inf]
    values = (edges + [-edge for edge in edges]) * 5  # long enough for the vectorised kernel
    assert up(floats(values)).tolist() == [math.nextafter(v, math.inf) for v in values]
    assert down(floats(values)).tolist() == [math.nextafter(v, -math.inf) for v in values]
    assert up(floats([math.nan] * 33)).isnan().all()
    assert down(floats([math.nan] * 33)).isnan().all()


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize(("first", "second"), [(0, 0), (-1030, 20)])
def test_torch_rounds_arithmetic_to_nearest(operation, first, second):
    a, b = scattered(1001, around=first), scattered(1001, around=second)
    assert operation(a, b).tolist() == [float(v) for v in operation(rational(a), rational(b))]


def test_torch_rounds_reciprocals_to_nearest():
    a = scattered(1001)
    assert (1 / a).tolist() == [float(v) for v in 1 / rational(a)]


@pytest.mark.parametrize("around", [0, -1030, 980])
def test_the_neighbours_of_torchs_square_root_hold_the_exact_one(around):
    a = scattered(3001, around=around).abs()
    assert (rational(down(a.sqrt())) ** 2 < rational(a)).all()
    assert (rational(up(a.sqrt())) ** 2 > rational(a)).all()


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (torch.exp, mpmath.exp),
        (torch.expm1, mpmath.expm1),
        (torch.tanh, mpmath.tanh),
        (torch.cosh, mpmath.cosh),
        (torch.erfc, mpmath.erfc),
        (torch.sigmoid, mpmath.sigmoid),
        (lambda x: x.abs().log(), lambda x: mpmath.log(abs(x))),
    ],
)
def test_torchs_functions_use_a_small_part_of_their_allowance(ours, exact):
    points = torch.cat([scattered(300, around=-3, binades=10).clamp(-700, 700), scattered(33, around=-1000)])
    with mpmath.workprec(120):
        for x, value in zip(points.tolist(), ours(points).tolist(), strict=True):
            truth = exact(mpmath.mpf(x))
            assert abs(value - truth) <= LIBM_ERROR / 32 * abs(truth) + 16 * SMALLEST


@pytest.mark.parametrize("around", [0, -530, 450])
def test_inflate_covers_a_dot_product(around):
    a, b = scattered(20, 100, around=around, binades=3).abs(), scattered(100, around=around, binades=3).abs()
    exact, bound = rational(a) @ rational(b), rational(inflate(a @ b, 100))
    assert (exact <= bound).all()
    assert (bound <= exact * Fraction(1 + 1e-13) + 2 * Fraction(TINY)).all()


def test_inflate_covers_a_sum_whose_every_step_rounds_down():
    terms = [1.0] + [UNIT] * 5000
    total = 0.0
    for term in terms:
        total += term
    assert total == 1
    assert inflate(floats(total), 5000).item() >= sum(map(Fraction, terms))


def test_power_of_two_near():
    magnitudes = floats([0, 1, 0.75, 3, 2.0**-40, SMALLEST, LARGEST])
    assert power_of_two_near(magnitudes).tolist() == [1, 2, 1, 4, 2.0**-39, 2.0**-1000, 2.0**1000]


@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.parametrize(("around", "binades"), [(0, 1), (0, 900), (-1000, 5), (1005, 5), (-1065, 5)])
def test_norms_bracket_the_exact_one(length, around, binades):
    vectors = scattered(4, length, around=around, binades=binades)
    squares = (rational(vectors) ** 2).sum(-1)
    low, high = norm_down(vectors), norm_up(vectors)
    assert (rational(low) ** 2 <= squares).all()
    assert (squares <= rational(high) ** 2).all()
    assert (high - low <= 1e-13 * high + 4 * SMALLEST).all()


def test_norms_at_the_edges():
    vectors = floats([[0, 0], [LARGEST, LARGEST], [math.nan, 1], [math.inf, 1]])
    low, high = norm_down(vectors), norm_up(vectors)
    assert low[0] == 0 and 0 <= high[0] < 1e-130
    assert low[1] == LARGEST and high[1] == math.inf
    assert low[2].isnan() and high[2].isnan()
    assert high[3] == math.inf


def test_division_by_a_number_rounds_once():
    x = torch.randint(1, 2**40, (200, 7)).double()
    assert divided(x[:, 0], 3).tolist() == [float(Fraction(value) / 3) for value in x[:, 0].tolist()]
    assert mean(x)[:, 0].tolist() == [float(Fraction(sum(row)) / 7) for row in x.tolist()]
