"""The algebraic steps of propagation.md, checked symbolically."""

from pathlib import Path

import pytest
import sympy
from mpmath import iv
from sympy import Rational, expand, simplify, symbols

from certgsvd.core.crown.backward import BACKWARD_RULES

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


def test_a_tilted_plane_is_a_mean_of_mccormick_s():
    mean = (1 + p) / 2 * (r - a) * (w - b) + (1 - p) / 2 * (r + a) * (w + b)
    assert expand(a * b - (p * (w * a + r * b) - r * w) - mean) == 0


def test_a_normalised_row_is_its_tangent_and_two_remainders():
    z, h = (sympy.Matrix(symbols(f"{name}:3", real=True)) for name in "zh")
    square = z.dot(z) / 3 + t
    growth, spread = z.dot(h) / 3 / square, h.dot(h) / 3 / square
    assert simplify((z + h).dot(z + h) / 3 + t - square * (1 + 2 * growth + spread)) == 0
    assert expand((y + a) * k - (y + a - y * p + y * (k - 1 + p) + a * (k - 1))) == 0
    assert simplify(1 / (1 + p) - 1 + p - p**2 / (1 + p)) == 0
    assert simplify(sympy.diff(p**2 / (1 + p), p, 2) - 2 / (1 + p) ** 3) == 0
    assert sympy.diff(1 / sympy.sqrt(t), t, 2).is_positive


def test_a_softmax_s_bend_is_a_mean_of_excesses():
    shares = sympy.Matrix([f, r, w]) / (f + r + w)
    moves = sympy.Matrix([a, b, y])
    centred = moves.applyfunc(lambda move: move - shares.dot(moves))
    excess = centred.applyfunc(lambda s: sympy.exp(s) - 1 - s)
    assert sympy.cancel(expand(shares.dot(excess - centred.applyfunc(sympy.exp)) + 1)) == 0
    # E(t) − E(−t) is 0 at 0, and rises.
    odd = sympy.exp(t) - t - (sympy.exp(-t) + t)
    assert expand(odd.diff(t) - (sympy.exp(t / 2) - sympy.exp(-t / 2)) ** 2) == 0


def test_a_root_lies_below_its_tangent():
    assert expand((t + a / (2 * t)) ** 2 - (t**2 + a) - (a / (2 * t)) ** 2) == 0


def test_a_shift_of_the_logits_passes_through_softmax():
    # e²ˢ − 1 − 3s is 0 at 0, and falls on [0, ⅛].
    assert (2 * iv.exp(2 * iv.mpf([0, 0.125])) - 3).b < 0
