"""A radius or an error bound is itself rounded. These compare it with its formula in exact arithmetic."""

from fractions import Fraction

import torch

from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.definite import cover
from certgsvd.core.rigor.symbols import circular_norm
from certgsvd.core.rigor.wide import BITS, Wide, carried
from tests.rigor.exact import floats, rational
from tests.rigor.worst_case import Erring


def digit(value, rad):
    return Wide((torch.full_like(rad, value).int(),), 0, rad, precision=3)


def test_a_cover_is_rounded_up():
    squares = torch.rand(64, dtype=torch.float64)
    assert (rational(cover(squares, 0.25, 3)) >= rational(squares) * Fraction(3, 4)).all()


def test_the_radii_of_many_taps_add_up():
    rad = torch.ones(4096, 1, 1, 1, dtype=torch.float64)
    with Erring(-1):
        assert circular_norm(Ball(0 * rad, rad), torch.arange(4096)[:, None], [4096]).value >= 4096


def test_a_wide_radius_grows_by_a_remainder_below_its_spacing():
    assert Wide.of(Ball(floats([1 + 2.0**-50]), floats([1024.0])), 1).rad > 1024


def test_a_wide_ball_s_radius_grows_by_a_rounding_below_its_spacing():
    wide = Wide((torch.ones(1).int(),) * 4, -3 * BITS, floats([1024.0]), precision=4)
    assert wide.ball().rad > 1024


def test_a_wide_sum_rounds_its_radius_up():
    assert (digit(1, floats([1.0])) + digit(1, floats([1e-20]))).rad > 1


def test_a_wide_product_allows_for_a_radius_that_underflows():
    zero = digit(0, floats([1e-200]))
    assert (zero * zero).rad > 0


def test_a_wide_radius_grows_by_a_cut_digit_below_its_spacing():
    assert carried([torch.ones(1).long(), torch.ones(1).long()], 0, floats([2.0**80]), 3).rad > 2.0**80
