"""The algebraic steps of propagation.md, checked symbolically."""

from pathlib import Path

import pytest
import sympy
from mpmath import iv
from sympy import Rational, expand, simplify, symbols

from certgsvd.lirpa.backward import BACKWARD_RULES

a, b, k, p, q, y = symbols("a b k p q y", real=True)
f, r, t, w = symbols("f r t w", positive=True)


def test_every_rule_names_a_lemma():
    page = Path(__file__).with_name("propagation.md").read_text("utf-8")
    assert all(f"\n## `{rule.lemma}`" in page for rule in BACKWARD_RULES.values())


@pytest.mark.parametrize(("coefficient", "chosen"), [(t, p), (-t, q)])
def test_mean_and_half_difference_choose_the_line_by_sign(coefficient, chosen):
    assert expand(coefficient * (q + p) / 2 - abs(coefficient) * (q - p) / 2 - coefficient * chosen) == 0


def test_the_chord_of_a_relu_meets_both_ends():
    chord = r / (r + f)
    assert simplify(chord * f - (1 - chord) * r) == 0


def test_a_cell_s_bound_is_the_least_of_its_combination():
    combined = t * (a - f * y) + (1 - t) * (b - r * (w - y))
    level = t * a + (1 - t) * b
    assert sympy.diff(combined, y, 2) == 0
    assert expand(level - combined.subs(y, 0) - w * (1 - t) * r) == 0
    assert expand(level - combined.subs(y, w) - w * t * f) == 0
    assert simplify(combined.subs(t, r / (f + r)).diff(y)) == 0


def test_a_piece_s_value_grows_with_the_distance_from_its_vertex():
    value = k * y + t * y**2 / 2
    assert expand(value - value.subs(y, -k / t) - t * (y + k / t) ** 2 / 2) == 0


def test_a_variance_s_error_passes_through_the_root():
    # (1 + r)²(1 − r) ≥ 1 on [0, ½].
    surplus = sympy.Poly(sympy.cancel(((1 + r) ** 2 * (1 - r) - 1) / r), r)
    assert surplus.eval(0) > 0 and surplus.count_roots(0, Rational(1, 2)) == 0


def test_a_shift_of_the_logits_passes_through_softmax():
    # e²ˢ − 1 − 3s is 0 at 0, and falls on [0, ⅛].
    assert (2 * iv.exp(2 * iv.mpf([0, 0.125])) - 3).b < 0
