"""Polynomials of a small wide ball, by Horner's rule in fixed point (lemma `wide-polynomials`).

A *fixed-point* number with K places is Σ dₖ·2^(−BITS·k) over 0 ≤ k ≤ K. Its digits are stacked in float64,
highest first. The rule's errors are bounded once, in advance, so its steps carry no radii.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from certgsvd.core.rigor.rounding import inflate
from certgsvd.core.rigor.wide import BITS, HALF, MOST_DIGITS, Wide, carried

# So many entries' digits stay in a processor's cache through all steps.
ENTRIES_AT_ONCE = {"cpu": 2**14, "cuda": 2**22}
# One step of the rule errs by less than 2^LOST_BITS units of its last place.
LOST_BITS = 24


def polynomial(coefficients: Sequence[Wide], index: Tensor, step: Wide, bits: int) -> Wide:
    """Σₙ coefficients[n][index]·stepⁿ, to about 2^−bits. Each coefficient is a table with one axis.

    It raises OverflowError unless the midpoints are at most ½ for the step, and 2¹⁶ for the coefficients.
    """
    step, tables = _aligned(step, 0.5), [_aligned(table, 2.0**16) for table in coefficients]
    # A late term is multiplied by a tiny power of the step, so it needs fewer places.
    gain = max(-math.frexp(float(step.ball().mid.abs().amax()))[1], 1)
    places = [
        min(max(math.ceil((bits + LOST_BITS - gain * order) / BITS), 2), MOST_DIGITS)
        for order in range(len(tables))
    ]
    step = replace(step, rad=inflate(step.rad + 2.0 ** (-BITS * places[0]), 1))
    fixed = [_fixed_point(table, count) for table, count in zip(tables, places, strict=True)]
    flat, rows = step.rearranged(torch.flatten), index.flatten()
    sums = [torch.empty_like(rows) for _ in range(places[0] + 1)]
    for start in range(0, len(rows), size := ENTRIES_AT_ONCE[index.device.type]):
        part = slice(start, start + size)
        digits = _horner(fixed, rows[part], _fixed_point(flat, places[0], part))
        for whole, digit in zip(sums, digits, strict=True):
            whole[part] = digit
    slope, error = _slope_and_error(tables, places, step.ball().magnitude.amax())
    rad = inflate(slope[index] * step.rad + error[index], 2)
    return carried(
        (sums.pop().view_as(index) for _ in range(len(sums))), -BITS * places[0], rad, step.precision
    )


def _aligned(x: Wide, limit: float) -> Wide:
    """x with an exponent that is a multiple of BITS, if its midpoints are within the limit."""
    skip, shift = divmod(x.exponent, BITS)
    x = carried((digit.long() << shift for digit in x.digits), BITS * skip, x.rad, x.precision)
    if not x.ball().mid.abs().amax() <= limit:
        raise OverflowError("a polynomial's argument or coefficient is too large")
    return x


def _fixed_point(x: Wide, places: int, part: slice = slice(None)) -> Tensor:
    """That part of an aligned x's midpoint, to within one unit of the last place."""
    by_place = {-x.exponent // BITS - i: digit for i, digit in enumerate(x.digits)}
    zero = torch.zeros_like(x.digits[0][part])
    return torch.stack([by_place[k][part] if k in by_place else zero for k in range(places + 1)]).double()


def _horner(tables: Sequence[Tensor], rows: Tensor, step: Tensor) -> Tensor:
    total = step[:0]
    for table in reversed(tables):
        sums = table.gather(1, rows.expand(len(table), -1))
        for place, digit in enumerate(total):
            sums[place:].addcmul_(step[: len(sums) - place], digit)
        digits = sums.unbind()
        for place in range(len(digits) - 1, 0, -1):
            carry = digits[place].mul(2.0**-BITS).round_()
            digits[place].sub_(carry, alpha=2 * HALF)
            digits[place - 1].add_(carry)
        total = sums
    return total


def _slope_and_error(tables: Sequence[Wide], places: Sequence[int], reach: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, and steps up to `reach`: bounds on the derivative, and on the error of Horner's rule."""
    size = slope = error = torch.zeros_like(tables[0].rad)
    for table, count in zip(reversed(tables), reversed(places), strict=True):
        slope = inflate(slope * reach + size, 2)
        size = inflate(size * reach + table.ball().magnitude, 2)
        error = inflate(error * reach + table.rad + 2.0 ** (LOST_BITS - BITS * count), 3)
    return slope, error
