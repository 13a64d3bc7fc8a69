"""Balls whose midpoints have many digits (lemma `wide-arithmetic`).

A float64 ball widens by a constant factor in every layer, so a deep net needs hundreds of bits.
The digits are short enough for ordinary float64 kernels to sum their products exactly.
Any operation raises OverflowError once a radius leaves float64's range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.digit_products import Bilinear, bilinear_sums, entrywise_sums
from certgsvd.core.rigor.rounding import TINY, gamma, inflate

BITS = 20
HALF = 1 << (BITS - 1)
# So many products of two digits add up to at most 2^53.
MOST_TERMS = 2**53 // HALF**2
MOST_DIGITS = 44
LEAST_EXPONENT = -1000


@dataclass(frozen=True, eq=False)
class Wide:
    """The tensors within `rad` of Σᵢ digits[i]·2^(exponent + BITS·i), entry by entry.

    Digits are int32 and at most HALF in size. Results keep at most `precision` of them.
    """

    digits: tuple[Tensor, ...]
    exponent: int
    rad: Tensor
    precision: int

    def __post_init__(self) -> None:
        if not self.rad.amax().isfinite():
            raise OverflowError("an enclosure left the range of float64")

    @staticmethod
    def of(value: Tensor | Ball, precision: int) -> Wide:
        rest = value.mid if isinstance(value, Ball) else value
        exponent = max(math.frexp(float(rest.abs().amax()))[1] + 1, LEAST_EXPONENT + BITS)
        digits: list[Tensor] = []
        while not digits or (len(digits) < precision and exponent - BITS >= LEAST_EXPONENT and rest.any()):
            exponent -= BITS
            digit = (rest * 2.0**-exponent).round_()
            rest = rest.sub(digit, alpha=2.0**exponent)
            digits.insert(0, digit.int())
        rad = inflate(rest.abs() + value.rad, 1) if isinstance(value, Ball) else rest.abs()
        return Wide(tuple(digits), exponent, rad, precision)

    def constant(self, value: Tensor | float) -> Wide:
        exact = value.to(self.rad) if isinstance(value, Tensor) else self.rad.new_full((), value)
        return Wide.of(exact, self.precision)

    @cached_property
    def _leading(self) -> Tensor:
        """The midpoint in units of the top digit: rounded, but with its exact sign."""
        total = self.digits[0].double()
        for digit in self.digits[1:]:
            total.mul_(2.0**-BITS).add_(digit)
        return total

    def ball(self) -> Ball:
        mid = self._leading * _power_of_two(self.exponent + BITS * (len(self.digits) - 1))
        return Ball(mid, inflate(self.rad + gamma(4 * len(self.digits)) * mid.abs(), 2))

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> Wide:
        """Apply a function that only moves, copies or drops entries, or fills in zeros."""
        return replace(self, digits=tuple(map(move, self.digits)), rad=move(self.rad))

    def __neg__(self) -> Wide:
        return replace(self, digits=tuple(-digit for digit in self.digits))

    def __add__(self, other: Wide) -> Wide:
        return joined(torch.add, (self, other))

    def __sub__(self, other: Wide) -> Wide:
        return self + -other

    def __mul__(self, other: Wide) -> Wide:
        return product(torch.mul, self, other, terms=1)

    def relu(self) -> Wide:
        positive, ball = self._leading > 0, self.ball()
        rad = torch.where(ball.mid < -ball.rad, 0.0, self.rad)
        return replace(self, digits=tuple(digit * positive for digit in self.digits), rad=rad)

    def largest(self, windows: Callable[[Tensor], Tensor]) -> Wide:
        """The maximum along the first axis of `windows`, which only moves and copies entries."""
        # Once carried, digits lie in [−HALF, HALF), so numbers compare as their digits do.
        x = carried((digit.long() for digit in self.digits), self.exponent, self.rad, self.precision)
        rad = windows(x.rad)
        beaten = torch.zeros_like(rad, dtype=torch.bool)
        digits: list[Tensor] = []
        for digit in reversed(x.digits):
            entries = windows(digit).masked_fill(beaten, -2 * HALF)
            digits.insert(0, entries.amax(0))
            beaten = entries < digits[0]
        return replace(x, digits=tuple(digits), rad=rad.amax(0))


def joined(join: Callable[..., Tensor], parts: Sequence[Wide]) -> Wide:
    """The sum of two parts, or the concatenation of any number, as `join` forms it of tensors."""
    exponent = min(part.exponent for part in parts)
    offsets = [divmod(part.exponent - exponent, BITS) for part in parts]

    def digit(part: Wide, place: int, shift: int) -> Tensor:
        if 0 <= place < len(part.digits):
            return part.digits[place].long().mul_(1 << shift)
        return part.rad.new_zeros((), dtype=torch.int64).expand(part.rad.shape)

    placed = list(zip(parts, offsets, strict=True))
    sums = (
        join(*(digit(part, place - skip, shift) for part, (skip, shift) in placed))
        for place in range(max(skip + len(part.digits) for part, (skip, _) in placed))
    )
    rad = inflate(join(*(part.rad for part in parts)), 1)
    return carried(sums, exponent, rad, max(part.precision for part in parts))


def product(multiply: Bilinear, a: Wide, b: Wide, terms: int) -> Wide:
    """A bilinear map, each of whose outputs is a plain sum of at most `terms` products aᵢ·bⱼ."""
    if terms > MOST_TERMS:
        raise OverflowError(f"a sum of {terms} products of digits may not be exact")
    spread = multiply(a.rad, b.ball().magnitude)
    if b.rad.any():
        spread = spread + multiply(a.ball().magnitude, b.rad)
    precision, exponent = max(a.precision, b.precision), a.exponent + b.exponent
    top = len(a.digits) + len(b.digits) - 2
    # Places up to p together come to less than 2^(reach + BITS·p). Those lost in the radius are skipped.
    reach = exponent + (2 * terms * min(len(a.digits), len(b.digits)) * HALF**2).bit_length()
    first = min(max((_noise_exponent(spread) - reach) // BITS + 1, top - precision, 0), top)
    skipped = _power_of_two(reach + BITS * (first - 1)) if first else 0.0
    if multiply is torch.mul:
        sums = entrywise_sums(a.digits, b.digits, first)
    else:
        sums = bilinear_sums(multiply, a.digits, b.digits, first, karatsuba=4 * terms <= MOST_TERMS)
    return carried(sums, exponent + BITS * first, inflate(spread + skipped, terms + 2), precision)


def carried(sums: Iterable[Tensor], exponent: int, rad: Tensor, precision: int) -> Wide:
    """Σᵢ sums[i]·2^(exponent + BITS·i) ± rad, without the digits that say nothing. Overwrites the sums."""
    digits: list[Tensor] = []

    def put(total: Tensor) -> Tensor:
        total += HALF
        digits.append((total & (2 * HALF - 1)).int().sub_(HALF))
        return total.bitwise_right_shift_(BITS)

    carry = rad.new_zeros((), dtype=torch.int64)
    for total in sums:
        carry = put(total.add_(carry))
    while carry.any():
        carry = put(carry)
    while len(digits) > 1 and not digits[-1].any():
        digits.pop()
    while len(digits) > 1 and not digits[0].any():
        digits, exponent = digits[1:], exponent + BITS
    cut = min(max((_noise_exponent(rad) - exponent) // BITS, len(digits) - precision, 0), len(digits) - 1)
    exponent += BITS * cut
    return Wide(
        tuple(digits[cut:]), exponent, inflate(rad + _power_of_two(exponent), 1) if cut else rad, precision
    )


def _noise_exponent(rad: Tensor) -> int:
    """The exponent of an error that adds little to the radius. It affects only the tightness."""
    return math.frexp(float(rad.sum()) / rad.numel() + TINY)[1] - 4


def _power_of_two(exponent: int) -> float:
    """2^exponent, or 0 after an underflow, which `inflate` covers."""
    return math.ldexp(1.0, exponent)
