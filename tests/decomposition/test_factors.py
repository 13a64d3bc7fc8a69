"""The checks of U and σ accept nothing that is false, by however little."""

import math
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch

from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.core.errors import ProofFailure
from certgsvd.core.gsvd import check_ellipsoid, check_gains
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.scalar import ONE
from tests.rigor.exact import floats, rational

IDENTITY = torch.eye(2, dtype=torch.float64)


def test_the_largest_sigma_that_is_too_small_for_the_gains_is_refused():
    for gain, slack in torch.rand(300, 2, dtype=torch.float64).tolist():
        sigma = gain * math.sqrt(2 / (1 - slack)) * (1 + 1e-15)
        check_gains(floats([gain] * 2), IDENTITY, floats([sigma * (1 + 1e-15)] * 2), slack)
        while Fraction(sigma) ** 2 * (1 - Fraction(slack)) >= 2 * Fraction(gain) ** 2:
            sigma = math.nextafter(sigma, 0)
        with pytest.raises(ProofFailure, match="σ is smaller"):
            check_gains(floats([gain] * 2), IDENTITY, floats([sigma] * 2), slack)


def test_a_subnormal_gain_is_not_rounded_away():
    with pytest.raises(ProofFailure, match="σ is smaller"):
        check_gains(floats([5e-324]), IDENTITY[:1, :1], floats([5e-324]), 0.1)


def test_u_must_read_every_output():
    with pytest.raises(ProofFailure, match="permutation"):
        check_gains(floats([1.0, 9.0]), IDENTITY[:, [0, 0]], floats([2.0, 2.0]), 0.1)


@pytest.mark.parametrize(("mid", "rad"), [(1.0, 0.0), (0.0, 1.0)])
def test_sigma_must_hold_the_ellipsoid_off_its_own_axes(mid, rad):
    """The generator may be (1, 1), which needs σ = 2 at the slack ½."""
    ellipsoid = OutputEllipsoid.spanned_by(Ball(floats([[mid]] * 2), floats([[rad]] * 2)), ONE)
    check_ellipsoid(ellipsoid, IDENTITY, floats([1e5 if rad else 2.001] * 2), 0.5)
    with pytest.raises(ProofFailure, match="σ is smaller"):
        check_ellipsoid(ellipsoid, IDENTITY, floats([1.999] * 2), 0.5)


def test_the_skew_holds_what_rounding_hides():
    U = floats([[1.0, 2.0**-30], [-(2.0**-30), 1.0]])
    skew = check_ellipsoid(OutputEllipsoid(2, ONE), U, floats([2.0, 2.0]), 0.5).skew
    assert skew >= (rational(U).T @ rational(U))[0, 0] - 1 > 0


@pytest.mark.parametrize("sigma", [[9.0, 10.0], [math.inf, 9.0]])
def test_sigma_is_a_descending_list_of_numbers(sigma):
    with pytest.raises(ProofFailure, match="descending"):
        check_gains(floats([1.0, 1.0]), IDENTITY, floats(sigma), 0.1)


def test_the_distortion_is_rounded_outward():
    for slack in torch.rand(100, dtype=torch.float64).tolist():
        low, high = map(Fraction, GSVD.distortion.fget(SimpleNamespace(slack=slack)))
        assert low**2 <= slack and high**2 >= 4 / Fraction(slack) - 3
