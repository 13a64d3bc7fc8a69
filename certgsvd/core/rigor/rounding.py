"""Directed rounding and error bounds for float64 tensors (lemma `rounded-sums`).

Some of torch's operations count as two roundings. `sqrt` may return either neighbour of the exact
root, which `up` and `down` still cover. They do not cover a product with a rounded reciprocal: that is
`number / tensor` unless the number is 1, and on CUDA also `tensor / number` and `tensor.mean()`,
unless the divisor is a power of two. `divided` and `mean` really divide.
"""

import math

import torch
from torch import Tensor

UNIT = 2.0**-53
FLOAT32_UNIT = 2.0**-24

# Covers the underflows of any sum of products that fits in memory. It lies far above the
# subnormals, so that multiplying it by a weight does not slow the processor down.
TINY = 2.0**-900

# The relative error allowed to float64 exp, log, tanh and erfc, and to short formulas made of
# them: 512 units, where the libraries under torch promise fewer than 16.
LIBM_ERROR = 2.0**-44


def gamma(roundings: int, unit: float = UNIT) -> float:
    """γₙ ≥ n·u/(1 − n·u), the relative error after n roundings of unit u; ∞ once n·u ≥ ½."""
    total = roundings * unit
    return math.nextafter(total / (1 - total), math.inf) if total < 0.5 else math.inf


def up(rounded: Tensor) -> Tensor:
    """An upper bound on the exact result of the one operation that gave `rounded`."""
    return torch.nextafter(rounded, rounded.new_full((), math.inf))


def down(rounded: Tensor) -> Tensor:
    """A lower bound on the exact result of the one operation that gave `rounded`."""
    return torch.nextafter(rounded, rounded.new_full((), -math.inf))


def divided(x: Tensor, number: float) -> Tensor:
    """x/number, rounded once on every device."""
    return x / x.new_full((), number)


def mean(x: Tensor, axis: int = -1) -> Tensor:
    """The sum along the axis, which shrinks to length 1, `divided` by the number of terms."""
    return divided(x.sum(axis, keepdim=True), x.shape[axis])


def known_below(bound: Tensor) -> Tensor:
    """A lower bound, or −∞ where it overflowed or is NaN."""
    return bound.nan_to_num(-math.inf, -math.inf, -math.inf)


def known_above(bound: Tensor) -> Tensor:
    """An upper bound, or ∞ where it overflowed or is NaN."""
    return bound.nan_to_num(math.inf, math.inf, math.inf)


def inflate(computed: Tensor, roundings: int) -> Tensor:
    """An upper bound on a sum of non-negative products that was computed with that many roundings."""
    return (computed * (1 + gamma(2 * roundings + 4))).add_(TINY)


def power_of_two_near(magnitude: Tensor) -> Tensor:
    """A power of two in (magnitude, 2·magnitude], kept within 2^±1000; 1 for a magnitude of 0."""
    exponent = torch.frexp(magnitude).exponent.clamp(-1000, 1000).to(torch.int64)
    return ((exponent + 1023) << 52).view(torch.float64)


def norm_up(vectors: Tensor) -> Tensor:
    """r ≥ ‖v‖₂ for each vector v: (…, n) gives (…)."""
    scale = power_of_two_near(vectors.abs().amax(-1, keepdim=True))
    squares = inflate((vectors / scale).square().sum(-1), vectors.shape[-1] + 1)
    return up(up(squares.sqrt()) * scale.squeeze(-1))


def norm_down(vectors: Tensor) -> Tensor:
    """0 ≤ r ≤ ‖v‖₂ for each vector v: (…, n) gives (…)."""
    scale = power_of_two_near(vectors.abs().amax(-1, keepdim=True))
    squares = (vectors / scale).square().sum(-1) * (1 - gamma(vectors.shape[-1] + 4)) - TINY
    return down(down(squares.clamp(min=0).sqrt()) * scale.squeeze(-1)).clamp(min=0)
