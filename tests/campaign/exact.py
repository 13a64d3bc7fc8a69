"""Arrays of fractions. Only `curve` rounds, to mpmath's working precision."""

import math
from fractions import Fraction

import mpmath
import numpy as np

# Past this argument every gate below is within e^−1000 of its limit, far below any float64.
SATURATION = 1000
NEGLIGIBLE_BITS = 1400

_fractions = np.frompyfunc(Fraction, 1, 1)


def fractions(values):
    return _fractions(np.asarray(values, dtype=np.float64).astype(object))


def _integers(array):
    denominator = math.lcm(*(entry.denominator for entry in array.flat))
    numerators = [entry.numerator * (denominator // entry.denominator) for entry in array.flat]
    return np.array(numerators, dtype=object).reshape(array.shape), denominator


def matmul(left, right):
    """On common denominators, which spares a gcd for each term."""
    (left, first), (right, second) = _integers(left), _integers(right)
    return np.frompyfunc(Fraction, 2, 1)(left @ right, first * second)


def squared(vector):
    return sum(entry * entry for entry in vector.flat)


def mean(array, axis):
    total = array.sum(axis, keepdims=True)
    return total * Fraction(total.size, array.size)


def as_fraction(number):
    if not number or mpmath.mag(number) < -NEGLIGIBLE_BITS:
        return Fraction(0)
    mantissa, exponent = mpmath.frexp(number)
    return int(mpmath.ldexp(mantissa, mpmath.mp.prec)) * Fraction(2) ** (exponent - mpmath.mp.prec)


def curve(function, limit=math.inf):
    def apply(x):
        x = Fraction(min(max(x, -limit), limit))
        return as_fraction(function(mpmath.mpf(x.numerator) / x.denominator))

    return np.frompyfunc(apply, 1, 1)


def _gelu_tanh_gate(x):
    inner = mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)
    return 1 / (1 + mpmath.exp(-2 * inner))


sqrt, log = curve(mpmath.sqrt), curve(mpmath.log)
exp, expm1, tanh = (curve(function, SATURATION) for function in (mpmath.exp, mpmath.expm1, mpmath.tanh))
sigmoid = curve(lambda x: 1 / (1 + mpmath.exp(-x)), SATURATION)
gelu_gate, gelu_tanh_gate = curve(mpmath.ncdf, 45), curve(_gelu_tanh_gate, 45)
_softplus_tail = curve(lambda x: mpmath.log1p(mpmath.exp(x)), SATURATION)


def relu(x):
    return np.maximum(x, 0)


def clamp(x, low, high):
    return np.minimum(np.maximum(x, low), high)


def softplus(x):
    return relu(x) + _softplus_tail(-abs(x))


def elu(x, alpha):
    return relu(x) + alpha * expm1(np.minimum(x, 0))


def softmax(x, axis, keep=1):
    top = np.where(keep, x, x.min()).max(axis, keepdims=True)
    powers = exp(x - top) * keep
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - log(exp(x).sum(axis, keepdims=True))


def normalized(x, axis, eps, centered=True):
    x = x - mean(x, axis) if centered else x
    return x / sqrt(mean(x * x, axis) + Fraction(eps))
