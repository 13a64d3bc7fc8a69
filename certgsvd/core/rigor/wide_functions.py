"""Elementary functions and the normal distribution on wide balls (lemma `wide-functions`)."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, cycle, islice, repeat
from typing import Any

import mpmath
import torch
from torch import Tensor

from certgsvd.core.rigor.rounding import inflate, mean, power_of_two_near
from certgsvd.core.rigor.wide import BITS, Wide, carried
from certgsvd.core.rigor.wide_polynomials import polynomial

# Series are expanded around the multiples of 2^−GRID_BITS.
GRID_BITS = 8
# What mpmath works with beyond the bits that are relied on.
GUARD_BITS = 64
# A series is summed to so many bits more than its argument is known to.
SPARE_BITS = 8


def tabulated(function: Callable[[Any], Any], points: Tensor, precision: int) -> Wide:
    """An mpmath function, of size at most 2, at float64 points."""
    integers = [_in_units(function, point, BITS * precision) for point in points.flatten().tolist()]
    sums = [[(n >> BITS * place) % (1 << BITS) for n in integers] for place in range(precision)]
    sums.append([n >> BITS * precision for n in integers])
    digits = torch.tensor(sums, device=points.device).view(-1, *points.shape).unbind()
    return carried(
        digits, -BITS * precision, torch.full_like(points, 2.0 ** (1 - BITS * precision)), precision
    )


# Every layer of a kind asks for about the same points.
@functools.lru_cache(maxsize=2**16)
def _in_units(function: Callable[[Any], Any], point: float, bits: int) -> int:
    with mpmath.workprec(bits + GUARD_BITS):
        return int(mpmath.ldexp(function(mpmath.mpf(point)), bits))


def inverse_root(x: Wide) -> Wide:
    """1/√x. Newton's method proposes it, and its residual bounds the error."""
    one, half = x.constant(1.0), x.constant(0.5)
    root = x.constant(x.ball().mid.rsqrt())
    for _ in range(math.ceil(math.log2(max(_useful_bits(x) / 48, 1)))):
        root = _midpoint(root + root * (one - x * root * root) * half)
    residual, ball = (one - x * _midpoint(root) * _midpoint(root)).ball().magnitude, root.ball()
    proved = (residual <= 0.5) & (ball.low > 0)
    error = inflate(ball.magnitude * inflate(residual * (0.5 + residual), 2), 1)
    return replace(root, rad=torch.where(proved, error, math.inf))


def reciprocal(x: Wide) -> Wide:
    """1/x for a positive x."""
    root = inverse_root(x)
    return root * root


def clamp(x: Wide, floor: Tensor | float, ceiling: Tensor | float) -> Wide:
    # A limit out of reach may be infinite. It is left out, or brought in if other entries reach theirs.
    ball = x.ball()
    lowest, highest = ball.low, ball.high.clamp(min=floor)
    if not (lowest >= floor).all():
        low = x.constant(lowest.amin().clamp(min=floor))
        x = low + (x - low).relu()
    if not (highest <= ceiling).all():
        high = x.constant(highest.amax().clamp(max=ceiling))
        x = high - (high - x).relu()
    return x


def exp(x: Wide) -> Wide:
    """eˣ for x ≤ ¼."""
    x = clamp(x, -700.0, math.inf)
    if not (x.ball().high <= 0.25).all():
        raise OverflowError("an exponential's argument is not known to be small")
    return _series(x, lambda grid: repeat(tabulated(mpmath.exp, grid, x.precision)))


def any_exp(x: Wide) -> Wide:
    """eˣ of any size, as 2ᵏ·exp(x − k·log 2)."""
    octaves = (x.ball().mid / math.log(2)).ceil().clamp(min=-900)
    if not (octaves <= 900).all():
        raise OverflowError("an exponential is too large")
    log_two = tabulated(mpmath.log, x.rad.new_full((), 2.0), x.precision)
    return exp(x - x.constant(octaves) * log_two) * x.constant(power_of_two_near(octaves.exp2() * 0.75))


def log(x: Wide) -> Wide:
    """Newton's method proposes it, and its residual bounds the error."""
    one, value = x.constant(1.0), x.constant(x.ball().mid.log())
    for _ in range(math.ceil(math.log2(max(_useful_bits(x) / 40, 1)))):
        value = _midpoint(value + x * any_exp(-value) - one)
    residual = (x * any_exp(-_midpoint(value)) - one).ball().magnitude
    return replace(value, rad=torch.where(residual <= 0.5, inflate(residual * (1 + residual), 2), math.inf))


def sin(x: Wide, quarter_turns: int = 0) -> Wide:
    """sin(x + quarter_turns·π/2)."""

    def derivatives(grid: Tensor) -> Iterator[Wide]:
        sine, cosine = (tabulated(function, grid, x.precision) for function in (mpmath.sin, mpmath.cos))
        return islice(cycle((sine, cosine, -sine, -cosine)), quarter_turns, None)

    return _series(x, derivatives)


def normal_cdf(x: Wide) -> Wide:
    def derivatives(grid: Tensor) -> Iterator[Wide]:
        yield tabulated(mpmath.ncdf, grid, x.precision)
        previous, current = x.constant(0.0), tabulated(mpmath.npdf, grid, x.precision)
        for order in count():
            yield current
            previous, current = current, -(current * x.constant(grid) + previous * x.constant(order))

    return _series(clamp(x, -40.0, 40.0), derivatives)


def _series(x: Wide, derivatives: Callable[[Tensor], Iterator[Wide]]) -> Wide:
    """Taylor's series around the nearest grid points, for a function with |f⁽ⁿ⁾| ≤ 1.5·n! there."""
    nearest = (x.ball().mid * 2**GRID_BITS).round() / 2**GRID_BITS
    grid, index = nearest.unique(return_inverse=True)
    step, bits = x - x.constant(nearest), _useful_bits(x)
    share, coefficients, terms = x.constant(1.0), [], bits // (GRID_BITS + 1) + 1
    for order, derivative in enumerate(islice(derivatives(grid), terms), 1):
        coefficients.append(derivative * share)
        share = share * tabulated(lambda n: 1 / n, grid.new_full((), order), x.precision)
    total = polynomial(coefficients, index, step, bits + SPARE_BITS)
    return replace(total, rad=inflate(total.rad + 2 * step.ball().magnitude ** terms, 1))


def _midpoint(x: Wide) -> Wide:
    return replace(x, rad=torch.zeros_like(x.rad))


def _useful_bits(x: Wide) -> int:
    """About how many bits a function of x can be known to. It affects only the tightness."""
    known = (x.ball().magnitude.amax().clamp(min=1) / mean(x.rad.flatten())).log2()
    return int(known.clamp(1, BITS * x.precision))
