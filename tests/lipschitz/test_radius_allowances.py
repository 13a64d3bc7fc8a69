"""A bound is itself rounded. These compare it with its formula in exact arithmetic."""

from dataclasses import replace
from fractions import Fraction

import torch

from certgsvd.core.ellipsoids import steps
from certgsvd.core.gsvd import widening
from certgsvd.core.lipschitz import output
from certgsvd.core.lipschitz.rules import normalize_gains
from certgsvd.core.lipschitz.witness import slopes_down
from certgsvd.core.rigor.ball import Ball
from tests.nets import build
from tests.rigor.exact import floats, rational
from tests.rigor.worst_case import Erring

ONES = torch.ones(1, 4096, dtype=torch.float64)


def test_the_widening_is_rounded_up():
    for count, slack in enumerate((torch.rand(4000, dtype=torch.float64) / 3).tolist(), 1):
        assert Fraction(widening(slack, count)) ** 2 * (1 - Fraction(slack)) >= count


def test_a_gain_after_an_activation_is_rounded_up():
    node, gains = build((64,), lambda b, x: b.activation(x, "leaky_relu", 3.0)).graph.output, torch.rand(64)
    gains = gains.double() / 7
    assert (rational(output._gains_after(node, [gains], {})) >= 3 * rational(gains)).all()


def test_a_normalisation_s_gain_is_rounded_up():
    node, eps = build((2,), lambda b, x: b.normalize(x, 1.0, False)).graph.output, torch.rand(4000).double()
    gains = normalize_gains(replace(node, op=replace(node.op, eps=eps)), None)
    assert (rational(gains) ** 2 * rational(eps) >= 1).all()


def test_a_slope_s_long_rise_is_rounded_down_and_its_long_run_up():
    with Erring(1):
        assert slopes_down(Ball.exact(ONES), floats([[1.0], [0.0]])) <= 64
    with Erring(-1):
        assert slopes_down(Ball.exact(ONES[:, :1]), torch.cat([ONES, 0 * ONES])) <= 1 / 64


def test_a_subnormal_slope_is_rounded_down():
    assert slopes_down(Ball.exact(floats([[4e-224]])), floats([[1e100], [0.0]])) == 0


def test_no_length_is_so_small_that_its_square_underflows():
    assert steps.lengths(floats([0.0])) >= steps.LEAST_LENGTH and steps.LEAST_LENGTH**2 >= 2.0**-1000
