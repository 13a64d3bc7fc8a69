"""The algebraic steps of products.md, checked symbolically."""

import itertools

import sympy
from sympy import Matrix, expand, symbols


def matrix(name, rows, columns):
    return Matrix(rows, columns, symbols(f"{name}:{rows * columns}", real=True))


def is_zero(difference):
    return all(sympy.cancel(entry) == 0 for entry in Matrix([difference]))


def test_a_product_s_difference_meets_the_mean_of_the_other_factor():
    a, other_a, b, other_b = matrix("a", 2, 3), matrix("c", 2, 3), matrix("b", 3, 2), matrix("d", 3, 2)
    split = (a - other_a) * (b + other_b) / 2 + (a + other_a) / 2 * (b - other_b)
    assert is_zero(a * b - other_a * other_b - split)


def test_a_normalised_row_falls_short_of_the_root_of_its_length():
    square, n, eps = symbols("square n eps", positive=True)
    assert sympy.factor(n - square / (square / n + eps)).is_positive


def test_attention_s_derivative_is_a_mean_and_a_covariance():
    scores, values, score_steps, value_steps = (matrix(name, 3, 1) for name in ("s", "v", "t", "w"))
    weights = scores.applyfunc(sympy.exp)
    shares = weights / sum(weights)
    output = Matrix([shares.dot(values)])
    step = output.jacobian(scores) * score_steps + output.jacobian(values) * value_steps
    centred = values - sympy.ones(3, 1) * output
    expected = shares.dot(value_steps) + shares.dot(centred.multiply_elementwise(score_steps))
    assert is_zero(step[0] - expected)


def test_points_in_a_ball_vary_by_at_most_its_radius():
    first, second, centre = symbols("p q c", real=True)
    shares, points = Matrix([first, second, 1 - first - second]), matrix("v", 3, 1)

    def mean_square(about):
        return shares.dot(points.applyfunc(lambda v: (v - about) ** 2))

    mean = shares.dot(points)
    assert expand(mean_square(centre) - mean_square(mean) - (mean - centre) ** 2) == 0


def test_weighted_cauchy_schwarz_leaves_a_sum_of_squares():
    """With a row of |A| as the weights and u = 1, this is the step in Schur's test."""
    p, u, v = symbols("p:3", positive=True), matrix("u", 3, 1), matrix("v", 3, 1)

    def inner(x, y):
        return sum(p[i] * x[i] * y[i] for i in range(3))

    pairs = itertools.combinations(range(3), 2)
    squares = sum(p[i] * p[j] * (u[i] * v[j] - u[j] * v[i]) ** 2 for i, j in pairs)
    assert expand(inner(u, u) * inner(v, v) - inner(u, v) ** 2 - squares) == 0


def test_euclidean_pooling_s_gradient_is_shorter_than_one():
    x, eps = matrix("x", 3, 1), symbols("eps", positive=True)
    gradient = Matrix([sympy.sqrt(x.dot(x) + eps)]).jacobian(x)
    assert is_zero(1 - gradient.dot(gradient) - eps / (x.dot(x) + eps))
