"""The algebraic steps of the lemmas, checked symbolically."""

import sympy
from sympy import Matrix, Rational, eye, simplify, sqrt, symbols

x = Matrix(symbols("x:3", real=True))
a, b, t, eps = symbols("a b t eps", positive=True)


def is_zero(expression):
    return simplify(Matrix([expression])).is_zero_matrix


def test_covered_errors():
    w = Matrix(symbols("w:3", real=True))
    terms = [w[i] * x[i] for i in range(3)]
    squares = sum((terms[i] - terms[j]) ** 2 for i in range(3) for j in range(i))
    assert is_zero(3 * sum(term**2 for term in terms) - sum(terms) ** 2 - squares)
    assert is_zero((1 + t) * a**2 + (1 + 1 / t) * b**2 - (a + b) ** 2 - (sqrt(t) * a - b / sqrt(t)) ** 2)


def test_convolution_norm_modes_are_eigenvectors():
    taps, omega, j = symbols("p:3"), symbols("omega", real=True), symbols("j", integer=True)
    convolved = sum(tap * sympy.exp(sympy.I * omega * (j + q)) for q, tap in enumerate(taps, -1))
    symbol = sum(tap * sympy.exp(sympy.I * omega * q) for q, tap in enumerate(taps, -1))
    assert is_zero(sympy.expand(convolved - symbol * sympy.exp(sympy.I * omega * j)))


def test_normalization_jacobian():
    root = sqrt(x.dot(x) / 3 + eps)
    jacobian = (x / root).jacobian(x)
    assert is_zero(jacobian - (eye(3) - x * x.T / (3 * root**2)) / root)
    assert is_zero(jacobian * x - eps * x / root**3)


def test_softmax_jacobians():
    total = sum(x.applyfunc(sympy.exp))
    p, ones = x.applyfunc(sympy.exp) / total, sympy.ones(3, 1)
    assert is_zero(p.jacobian(x) - sympy.diag(*p) + p * p.T)
    projection = (x - ones * sympy.log(total)).jacobian(x)
    assert is_zero(projection - eye(3) + ones * p.T) and is_zero(projection * projection - projection)
    assert is_zero(Rational(1, 2) * (a**2 + b**2) - (a - b) ** 2 / 4 - (a + b) ** 2 / 4)


def test_lift_keeps_the_norm():
    g = Matrix(symbols("g:2", real=True))
    v = g.col_join(sqrt(1 - g.dot(g) / x.dot(x)) * x)
    assert is_zero(sum(entry**2 for entry in v) - x.dot(x))


def test_lift_distances():
    cosine, c = symbols("cosine c", real=True)
    lifted = a**2 + b**2 - 2 * a * b * (1 - eps * (1 - cosine))
    assert is_zero(lifted - eps * (a**2 + b**2 - 2 * a * b * cosine) - (1 - eps) * (a - b) ** 2)
    speed = (1 - eps) + (c + 1 - eps) ** 2 / eps + 1 - c**2
    assert is_zero(speed.diff(c) - 2 * (1 - eps) * (c + 1) / eps)
    assert is_zero(speed.subs(c, 1) - (4 / eps - 3))
