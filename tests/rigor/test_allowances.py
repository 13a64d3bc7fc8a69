"""Each allowance for rounding, in a case where no other one hides its absence."""

import math
import operator
from fractions import Fraction

import mpmath
import pytest
import torch

from certgsvd.core.errors import ProofFailure
from certgsvd.core.rigor import definite
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.gram import gram_above
from certgsvd.core.rigor.norms import frobenius_norm, matrix_norm
from certgsvd.core.rigor.rounding import gamma, norm_down, norm_up
from certgsvd.core.rigor.symbols import circular_norm
from certgsvd.core.rigor.wide import Wide
from certgsvd.core.rigor.wide_functions import exp, inverse_root, tabulated
from tests.lipschitz.test_witness_wide import assert_holds, exact
from tests.rigor.exact import floats, holds, rational
from tests.rigor.test_definite import exactly_definite
from tests.rigor.worst_case import Erring

ONES = torch.ones(1, 4096, dtype=torch.float64)


@pytest.mark.parametrize("sign", [-1, 1])
def test_norms_of_long_vectors(sign):
    with Erring(sign):
        assert norm_down(ONES) <= 64 <= norm_up(ONES)


@pytest.mark.parametrize(("mid", "rad"), [(1, 0), (0, 1)])
def test_long_sums_of_balls(mid, rad):
    ball = Ball(mid * ONES, rad * ONES)
    with Erring(-1):
        total, product = ball.sum(1), ball @ Ball.exact(ONES.T)
    assert holds(total, 4096) and holds(product, 4096)


def test_spectral_norms_of_long_rows():
    with Erring(-1):
        assert matrix_norm(Ball.exact(ONES[None])).value >= 64
        assert circular_norm(Ball.exact(ONES.expand(2, 1, 1, -1)), torch.arange(2)[:, None], [2]).value >= 128


def test_a_frobenius_norm_is_not_rounded_down():
    assert Fraction(frobenius_norm(ONES[None, :, :3]).value) ** 2 >= 3


def test_a_diagonal_rises_by_an_amount_below_its_spacing():
    assert definite.add_to_diagonal_(floats([[1.0]]), floats([1e-20])) > 1


def test_a_gram_matrix_of_low_rank_is_covered_where_it_is_singular():
    factor = torch.randn(8, 1, dtype=torch.float64)
    gap = rational(gram_above(factor, 0 * factor[:, 0])) - rational(factor) @ rational(factor).T
    assert exactly_definite(gap.tolist())


def test_a_completion_of_low_rank_is_covered_where_it_is_singular():
    border = torch.randn(1, 8, dtype=torch.float64)
    corner = definite.mirrored(definite.completion(floats([[3.0]]), border))
    assert exactly_definite((rational(corner) - rational(border).T @ rational(border) / 3).tolist())


def test_a_factorisation_may_err_by_a_rounding_for_each_term(monkeypatch):
    """Cholesky's backward error reaches γₙ₊₁·√(AᵢᵢAⱼⱼ) in each entry."""
    size, factor = 32, torch.linalg.cholesky_ex
    moved = 8 * 2.0**-53 * torch.ones(size, size, dtype=torch.float64)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: factor(matrix + moved))
    singular = torch.eye(size, dtype=torch.float64) - 1 / size
    assert not definite.is_positive_definite(singular)
    assert definite.is_positive_definite(singular + 1e-10)


def test_a_factorisation_that_reports_success_needs_finite_pivots(monkeypatch):
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: (matrix.sqrt(), torch.tensor(0)))
    assert not definite.is_positive_definite(floats([[-1.0]]))


@pytest.mark.parametrize("routine", ["cholesky_ex", "solve_triangular"])
def test_a_device_that_does_not_substitute_has_its_residuals_checked(routine, monkeypatch):
    true = getattr(torch.linalg, routine)
    monkeypatch.setattr(definite, "substitutes", lambda matrices: False)
    monkeypatch.setattr(torch.linalg, routine, lambda a, *rest, **named: true(a + 1e-9, *rest, **named))
    with pytest.raises(ProofFailure):
        definite.completion(floats([[2.0]]), floats([[1.0]]))


def test_wide_balls_keep_what_their_digits_drop():
    values = torch.randn(9, dtype=torch.float64)
    with mpmath.workprec(300):
        assert_holds(Wide.of(values, 1), exact(values))
        assert_holds(Wide.of(Ball.exact(values), 1), exact(values))
        assert_holds(tabulated(lambda n: 1 / n, floats([3.0]), 3), 1 / exact(floats([3.0])))
        # The top digits of the product are 0, so no digit is cut that would hide the skipped ones.
        a = floats([0.7, 2.0**-55])
        assert_holds(Wide.of(a, 3) * Wide.of(a.flip(0), 3), exact(a) * exact(a.flip(0)))


@pytest.mark.parametrize("operation", [operator.add, operator.mul])
def test_wide_balls_reach_their_upper_end(operation):
    # A small radius beside the large ones keeps nothing cut: digits are dropped by the mean radius.
    mid, rad = torch.ones(2, 4096, dtype=torch.float64), torch.zeros(2, 4096, dtype=torch.float64)
    rad[0, 0] = rad[1, 1] = 2.0**-10
    ball = operation(*(Wide.of(Ball(*parts), 3) for parts in zip(mid, rad, strict=True))).ball()
    assert holds(ball.rearranged(lambda t: t[:2]), operation(1 + Fraction(1, 1024), 1))


def test_a_wide_maximum_may_come_from_the_smaller_midpoint():
    wide = Wide.of(Ball(floats([[1.0], [0.0]]), floats([[0.0], [2.0]])), 3)
    assert holds(wide.largest(lambda entries: entries).ball(), 2)


def test_the_wide_exponential_refuses_arguments_past_its_remainder_bound():
    with pytest.raises(OverflowError):
        exp(Wide.of(floats([1.0]), 3))


def test_a_wide_inverse_root_reaches_its_upper_end():
    rad = 2.0**-12 * torch.eye(1, 4096).double()
    ball = inverse_root(Wide.of(Ball(ONES, rad), 3)).ball()
    assert Fraction(float(ball.high[0, 0])) ** 2 * (1 - Fraction(1, 2**12)) >= 1


def test_a_completion_s_shift_pays_for_the_errors_in_its_borders(monkeypatch):
    """Each border's error is one more entry in the pivot's row."""
    factor, factored = torch.linalg.cholesky_ex, []
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: factored.append(matrix) or factor(matrix))
    definite.completion(floats([[1.0]]), ONES[:, :256])
    assert factored[0] <= 1 - 256 * 2.0**-53


def test_a_ball_around_zero_has_the_norm_of_its_radius():
    taps = Ball(torch.zeros(2, 1, 1, 1).double(), torch.ones(2, 1, 1, 1).double())
    assert matrix_norm(taps.rearranged(lambda t: t[0])).value >= 1
    assert circular_norm(taps, torch.arange(2)[:, None], [2]).value >= 2


def test_too_many_roundings_have_no_bound():
    assert gamma(2**25, 2.0**-24) == math.inf
