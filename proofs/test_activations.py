"""Proves the table `SMOOTH` (lemma `smooth-slopes`): sympy for identities, intervals for signs."""

import math
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise
from operator import add, mul

import pytest
import sympy as sp
from mpmath import iv

from certgsvd.core.graph.activations import SATURATION, SMOOTH, TURN_WIDTH

x = sp.Symbol("x", real=True)


class Logistic(sp.Function):
    """1/(1 + exp(−z)). Keeping it whole makes the identities rational and the intervals narrow."""

    def fdiff(self, argindex=1):
        return self * (1 - self)


def spelled_out(expression):
    return expression.replace(Logistic, lambda z: 1 / (1 + sp.exp(-z)))


@dataclass(frozen=True)
class Shape:
    """A curve, and its second derivative as weight·bend, where the weight is positive."""

    function: sp.Expr
    weight: sp.Expr
    bend: sp.Expr

    @property
    def slope(self):
        return self.function.diff(x)


def gated(gate, bend):
    return Shape(x * gate, gate.diff(x), bend)


s = Logistic(x)
CUBIC = sp.Rational("0.044715")
INNER = sp.sqrt(8 / sp.pi) * (x + CUBIC * x**3)
MISH_GATE = 2 / (1 + (1 - s) ** 2) - 1

SHAPES = {
    "tanh": Shape(
        2 * Logistic(2 * x) - 1, 8 * Logistic(2 * x) * (1 - Logistic(2 * x)), 1 - 2 * Logistic(2 * x)
    ),
    "sigmoid": Shape(s, s * (1 - s), 1 - 2 * s),
    "softplus": Shape(-sp.log(1 - s), s * (1 - s), sp.Integer(1)),
    "gelu": gated((1 + sp.erf(x / sp.sqrt(2))) / 2, 2 - x**2),
    "gelu_tanh": gated(
        Logistic(INNER), 4 - 2 / (1 + 3 * CUBIC * x**2) + x * INNER.diff(x) * (1 - 2 * Logistic(INNER))
    ),
    "silu": gated(s, 2 + x * (1 - 2 * s)),
    "mish": gated(MISH_GATE, 2 + x * (1 + s - 4 * s / (1 + (1 - s) ** 2))),
}


def interval_erf(z):
    if abs(z).a > 6:
        # 0 < erfc(t) < exp(−t²) for t > 0.
        size = 1 - iv.mpf([0, 1]) * iv.exp(-(z**2))
        return size if z.a > 0 else -size
    # The series alternates and its terms fall from the fourth on, so the last bounds the rest.
    assert abs(z).b < 2
    *terms, last = ((-1) ** n * z ** (2 * n + 1) / (math.factorial(n) * (2 * n + 1)) for n in range(60))
    return 2 / iv.sqrt(iv.pi) * (sum(terms) + last * iv.mpf([0, 1]))


INTERVAL_RULES = {
    sp.Add: lambda *terms: reduce(add, terms),
    sp.Mul: lambda *factors: reduce(mul, factors),
    sp.exp: iv.exp,
    sp.erf: interval_erf,
    Logistic: lambda z: 1 / (1 + iv.exp(-z)),
}


def over(expression, span):
    """An interval that holds the expression for every x in the span: a number or a pair of ends."""
    if expression == x:
        return iv.mpf(span)
    if expression == sp.pi:
        return +iv.pi
    if expression.is_Rational:
        return iv.mpf(expression.p) / expression.q
    if expression.is_Pow:
        base, power = over(expression.base, span), expression.exp
        return {1: lambda b: b, 2: iv.sqrt}[power.q](base) ** power.p
    return INTERVAL_RULES[expression.func](*(over(part, span) for part in expression.args))


def sign(interval):
    return 1 if interval.a > 0 else -1 if interval.b < 0 else 0


def sign_between(expression, low, high, depth=60):
    """The expression's one strict sign on [low, high], by bisection. The ends may be infinite."""
    if found := sign(over(expression, (low, high))):
        return found
    assert depth, f"no sign could be proved on [{low}, {high}]"
    middle = high - 1 if low == -math.inf else low + 1 if high == math.inf else (low + high) / 2
    # The halves share a point, so their signs agree.
    sign_between(expression, low, middle, depth - 1)
    return sign_between(expression, middle, high, depth - 1)


def window(turn):
    return turn.at - TURN_WIDTH, turn.at + TURN_WIDTH


def extreme(expression, turn):
    """An interval that holds the expression's value where its derivative vanishes in the window."""
    if turn.at == 0 and spelled_out(expression.diff(x)).subs(x, 0) == 0:
        return over(spelled_out(expression).subs(x, 0), 0)
    step = iv.mpf(window(turn)) - turn.at
    return over(expression, turn.at) + over(expression.diff(x), window(turn)) * step


def check_turn(expression, rate, turn):
    """`rate`, which has the sign of the derivative, changes sign just once in the turn's window."""
    before, after = (sign(over(rate, end)) for end in window(turn))
    assert before == -after != 0
    assert sign(over(rate.diff(x), window(turn))) == after
    excess = (turn.value - extreme(expression, turn)) * before
    assert excess.a >= 0
    assert excess.b < 1e-9


@cache
def slope_limits(kind):
    # The slope is monotone in each tail, so it has a limit, and by l'Hôpital f(x)/x has the same.
    ratio = spelled_out(SHAPES[kind].function / x)
    return [over(sp.limit(ratio, x, end), 0) for end in (-sp.oo, sp.oo)]


def slope_knots(kind):
    """The slope at −∞, at each of its turns and at +∞: it is strictly monotone between them."""
    left, right = slope_limits(kind)
    return [left, *(extreme(SHAPES[kind].slope, turn) for turn in SMOOTH[kind].slope_turns), right]


@pytest.fixture(autouse=True)
def precise(monkeypatch):
    monkeypatch.setattr(iv, "prec", 160)


every_curve = pytest.mark.parametrize("kind", SMOOTH)


def test_the_shapes_are_the_usual_definitions():
    softplus = sp.log(1 + sp.exp(x))
    for ours, usual in [
        (s.diff(x), spelled_out(s).diff(x)),
        (SHAPES["tanh"].function, sp.tanh(x)),
        (sp.exp(SHAPES["softplus"].function), sp.exp(softplus)),
        (Logistic(2 * x), (1 + sp.tanh(x)) / 2),
        (MISH_GATE, sp.tanh(softplus)),
    ]:
        assert sp.simplify(spelled_out(ours) - usual.rewrite(sp.exp)) == 0


@every_curve
def test_the_second_derivative_has_the_sign_of_the_bend(kind):
    shape = SHAPES[kind]
    # Any value of the logistic function is 1/(1 + p) for some positive p.
    weight = shape.weight.replace(Logistic, lambda _: 1 / (1 + sp.Symbol("p", positive=True)))
    assert sp.factor(weight).is_positive
    difference = shape.slope.diff(x) - shape.weight * shape.bend
    assert len(difference.atoms(Logistic)) <= 1
    assert sp.cancel(difference.replace(Logistic, lambda _: sp.Symbol("s"))) == 0


@every_curve
def test_each_turn_of_the_slope_is_right_and_none_is_missing(kind):
    shape, turns = SHAPES[kind], SMOOTH[kind].slope_turns
    for turn in turns:
        check_turn(shape.slope, shape.bend, turn)
    ends = [-math.inf, *(end for turn in turns for end in window(turn)), math.inf]
    assert ends == sorted(ends)
    for low, high in zip(ends[::2], ends[1::2], strict=True):
        assert sign_between(shape.bend, low, high)


@every_curve
def test_the_slope_range_is_right_and_tight(kind):
    least, most = SMOOTH[kind].slope_range
    knots = slope_knots(kind)
    assert least <= min(knot.a for knot in knots) < least + 1e-9
    assert most - 1e-9 < max(knot.b for knot in knots) <= most


@every_curve
def test_the_slope_saturates(kind):
    assert all(abs(turn.at) + 1 < SATURATION for turn in SMOOTH[kind].slope_turns)
    for end, limit in zip((-SATURATION, SATURATION), slope_limits(kind), strict=True):
        assert abs(over(SHAPES[kind].slope, end) - limit).b < 1e-25


@every_curve
def test_each_turn_of_the_value_is_right_and_none_is_missing(kind):
    shape, turns = SHAPES[kind], SMOOTH[kind].value_turns
    for turn in turns:
        check_turn(shape.function, shape.slope, turn)
    left, *inner, right = slope_knots(kind)
    assert all(map(sign, inner))
    # A limit of exactly 0 is never reached, so it adds no zero.
    crossings = sum(sign(a) * sign(b) < 0 for a, b in pairwise([left, *inner, right]))
    assert crossings == len({turn.at for turn in turns})


def test_a_missing_turn_would_be_noticed():
    with pytest.raises(AssertionError, match="no sign"):
        sign_between(SHAPES["silu"].bend, 0.0, math.inf)
