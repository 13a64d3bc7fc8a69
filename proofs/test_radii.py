"""The algebra and the constants of radii.md."""

import pytest
import sympy
from mpmath import iv

from certgsvd.core.graph.precision import CURVE_ERROR, PRECISIONS
from certgsvd.core.radii.classifier import LARGEST_SIGMOID_MARGIN, MOST_CLASSES
from tests.nets import build, classifier_of


@pytest.mark.parametrize("arithmetic", PRECISIONS)
def test_the_least_margin_survives_rounding(arithmetic):
    least = classifier_of(build((2,), lambda b, x: b.softmax(x, 0)).graph, arithmetic).least_margin
    margin, c, u = map(iv.mpf, (least, PRECISIONS[arithmetic].curve_error, PRECISIONS[arithmetic].unit))
    assert margin * iv.exp(-iv.mpf(LARGEST_SIGMOID_MARGIN)) / 4 > c + u
    rival, label = (iv.exp(-margin * (1 - u)) + c) * (1 + u) ** 2, (1 - c) * (1 - u) ** 2
    assert rival / label + u < 1 - margin / 2
    assert iv.log(MOST_CLASSES) + 0.5 < 10
    assert margin > 32 * u and margin / 2 > 20 * (CURVE_ERROR + u)


def test_anchored_secants_grow_with_both_ends():
    p, n = sympy.symbols("p n", positive=True)
    slope = p / (p + n)  # between the points p and −n
    assert sympy.factor(slope.diff(p)).is_positive and sympy.factor(slope.diff(n)).is_negative


def test_the_sum_of_two_ellipsoids():
    d, w, M, E = sympy.symbols("d w M E", real=True)
    s, g = sympy.symbols("s g", positive=True)
    gap = (1 + s) * d**2 + (1 + 1 / s) * w**2 - (d + w) ** 2
    assert sympy.simplify(gap - (s * d - w) ** 2 / s) == 0
    assert sympy.simplify((1 + s) * g * M + (1 + 1 / s) * E - (1 + s) * g * (M + E / (s * g))) == 0


def test_a_box_lies_in_its_diagonal_ellipsoid():
    b, v = sympy.symbols("b:3", positive=True), sympy.symbols("v:3", positive=True)
    gap = sum(b) * sum(p * q**2 for p, q in zip(b, v, strict=True)) - sympy.Matrix(b).dot(v) ** 2
    squares = sum(b[i] * b[j] * (v[i] - v[j]) ** 2 for i in range(3) for j in range(i))
    assert sympy.expand(gap - squares) == 0
