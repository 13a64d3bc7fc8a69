"""Non-negative upper bounds that round outward and cannot overflow."""

from __future__ import annotations

import decimal
import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from certgsvd.core.errors import ProofFailure


def _context(digits: int, rounding: str) -> decimal.Context:
    return decimal.Context(digits, rounding, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


_UPWARD = _context(30, decimal.ROUND_CEILING)


@dataclass(frozen=True, order=True)
class UpperBound:
    """A finite number at or above some non-negative quantity."""

    value: Decimal

    @staticmethod
    def of(number: float | int | str | Decimal) -> UpperBound:
        value = Decimal(number)
        if not value.is_finite() or value < 0:
            raise ProofFailure(f"a bound came out as {number}")
        return UpperBound(_UPWARD.plus(value))

    def __add__(self, other: UpperBound) -> UpperBound:
        return UpperBound(_UPWARD.add(self.value, other.value))

    def __mul__(self, other: UpperBound) -> UpperBound:
        return UpperBound(_UPWARD.multiply(self.value, other.value))

    def sqrt(self) -> UpperBound:
        # Decimal's square root rounds to nearest whatever the context says.
        context = _UPWARD.copy()
        context.clear_flags()
        root = context.sqrt(self.value)
        return UpperBound(context.next_plus(root) if context.flags[decimal.Inexact] else root)

    def __float__(self) -> float:
        """The next float64 at or above the value: infinity past float64's range."""
        nearest = float(self.value)
        return nearest if Decimal(nearest) >= self.value else math.nextafter(nearest, math.inf)

    @property
    def log10(self) -> float:
        if not self.value:
            return -math.inf
        return math.nextafter(float(_UPWARD.log10(self.value)), math.inf)

    def __str__(self) -> str:
        return text_up(self.value)


ONE = UpperBound.of(1)
ZERO = UpperBound.of(0)


def text_up(number: float | Decimal | Fraction, digits: int = 6) -> str:
    """The number in a few digits, rounded up: how every upper bound is printed."""
    return _text(_context(digits, decimal.ROUND_CEILING), number)


def text_down(number: float | Decimal | Fraction, digits: int = 6) -> str:
    """The number in a few digits, rounded down: how every lower bound is printed."""
    return _text(_context(digits, decimal.ROUND_FLOOR), number)


def _text(context: decimal.Context, number: float | Decimal | Fraction) -> str:
    if isinstance(number, Fraction):
        number = context.divide(number.numerator, number.denominator)
    rounded = context.normalize(Decimal(number or 0))  # −0.0 prints as 0
    return format(rounded, "f" if -5 < rounded.adjusted() < context.prec else "e")
