"""The algebra of forms.md."""

import pytest
import sympy

a, b, c, tau, kappa, delta, E = sympy.symbols("a b c tau kappa delta E", real=True)
r, D, t, W = sympy.symbols("r D t W", positive=True)


def term(dp, dz, center, radius, limit):
    return (dz - center * dp) ** 2 / (radius**2 * limit) - dp**2 / limit


def cost(a, weight, delta, rise):
    return a * (rise - r * tau * delta) + weight * (r**2 * delta**2 - rise**2)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_activation_s_block_rule(sign):
    size, (dp, w) = sympy.Symbol("size", positive=True), sympy.symbols("dp w", real=True)
    dz = sign * size * dp + w
    gap = (size + r) ** 2 * (dp**2 + term(dp, dz, sign * size, r, 1 + size / r)) - dz**2
    assert sympy.simplify(gap - size / r * (w - sign * r * dp) ** 2) == 0


def test_an_activation_s_term_undoes_its_pool_s():
    dp, dy = sympy.symbols("dp dy", real=True)
    assert sympy.simplify(term(dp, dy, 0, r, 1 / (W * r**2)) - W * dy**2 + W * (r * dp) ** 2) == 0


def test_a_sum_is_below_the_weighted_mean():
    (x, y), (k, m) = sympy.symbols("x y", real=True), sympy.symbols("k m", positive=True)
    gap = (k * (x / k) ** 2 + m * (y / m) ** 2) / (k + m) - ((x + y) / (k + m)) ** 2
    assert sympy.simplify(gap - k * m * (x / k - y / m) ** 2 / (k + m) ** 2) == 0


@pytest.mark.parametrize("side", [1, -1])
def test_the_cost_along_a_piece(side):
    y, slope = sympy.symbols("y sigma", real=True)
    fall = -side * (a * (slope - r * tau) + 2 * W * (r**2 * delta - E * slope))
    bend, along = 4 * W * (r**2 - slope**2), cost(a, W, delta + side * y, E + side * slope * y)
    assert sympy.expand(along - (cost(a, W, delta, E) - fall * y + bend * y**2 / 4)) == 0
    assert sympy.expand(along.diff(slope, 2) + 2 * W * y**2) == 0


def test_the_input_s_summand():
    g, s, h = sympy.symbols("g s h", real=True)
    assert (
        sympy.expand(g * (h - s) - t * (h - s) ** 2 - ((g + 2 * t * s) * h - g * s - t * s**2 - t * h**2))
        == 0
    )


def test_an_activation_s_summand():
    eta = a * r**2 * D / (2 * t)
    step = kappa * tau * eta / r
    dp, dz = delta + step, (E + c * delta) + c * step + kappa * eta
    summand = a * dz - a * (c + r * tau) * dp - t * term(dp, dz, c, r, D)
    constant = a * eta / 2 * (1 - tau**2) * kappa * (2 - kappa)
    assert sympy.simplify(summand - constant - cost(a * (1 - kappa), t / (r**2 * D), delta, E)) == 0


def test_a_group_s_summand():
    noise = r**2 * D
    dp, dz = delta + b * D / (2 * t), E + a * noise / (2 * t)
    summand = a * dz - b * dp - t * term(dp, dz, 0, r, D)
    assert sympy.simplify(summand - (noise * a**2 - D * b**2) / (4 * t) - cost(0, t / noise, delta, E)) == 0
