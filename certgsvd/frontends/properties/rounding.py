"""Exact boxes and inequalities as floats, rounded so that nothing that was stated is lost."""

import math
import sys
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.frontends.properties.formulas import Bound, Inequality, Number, name_of
from certgsvd.frontends.properties.normal_form import Box

_LARGEST = Decimal.from_float(sys.float_info.max)


def enclosure(number: Number) -> tuple[float, float]:
    """The nearest float64s below and above the number, which are the same if it is one."""
    if number > _LARGEST or number < _LARGEST.copy_negate():
        raise InputError("a number in it is past the range of float64; narrow its bounds, or rescale it")
    nearest = float(number)
    exact = Decimal.from_float(nearest) if isinstance(number, Decimal) else Fraction(nearest)
    if exact == number:
        return nearest, nearest
    if exact < number:
        return nearest, math.nextafter(nearest, math.inf)
    return math.nextafter(nearest, -math.inf), nearest


def box_ends(boxes: Sequence[Box], size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The low and high ends (K, size) of the least float64 boxes around these, then of the largest inside."""
    ends: list[tuple[float, float]] = []
    for box in boxes:
        for sign in (-1, 1):
            for index in range(size):
                if (bound := box.get((index, sign))) is None:
                    side = "upper" if sign > 0 else "lower"
                    raise InputError(f"{name_of(index)} has no {side} bound; every input needs both")
                inner, outer = enclosure(bound.limit)
                on_the_end = inner == outer and not bound.closed
                ends.append((outer, math.nextafter(inner, -math.inf) if on_the_end else inner))
    around, inside = torch.tensor(ends, dtype=torch.float64).view(len(boxes), 2, size, 2).unbind(3)
    return 0 - around[:, 0], around[:, 1].clone(), 0 - inside[:, 0], inside[:, 1].clone()


def held_ends(low: Tensor, high: Tensor, middle: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The least and the greatest number of that type from `low` to `high`, in float64.

    Where there is none, both are the one that is nearest to `middle`.
    """
    least, greatest, nearest = _at_least(low, dtype), -_at_least(-high, dtype), middle.to(dtype).double()
    some = least <= greatest
    return least.where(some, nearest), greatest.where(some, nearest)


def _at_least(values: Tensor, dtype: torch.dtype) -> Tensor:
    near = values.to(dtype)
    return near.where(near.double() >= values, near.nextafter(torch.full_like(near, math.inf))).double()


class FloatRow(NamedTuple):
    """Σ coefficient·variable ≤ limit."""

    terms: dict[int, float]
    limit: float


def covering_rows(row: Inequality, floor: Sequence[float]) -> list[FloatRow]:
    """Rows of which one holds wherever the given one does, if each input i is at least `floor[i]`.

    A coefficient that no scaling makes a float is rounded down. For inputs, the limit then makes room. For
    outputs, that raises the sum only if one of them is negative, and by at most E·|y_j|, where y_j is the
    least and E is the errors' total. So there is one more row for each j, with E added to its coefficient.
    """
    if isinstance(row, Bound):
        return [FloatRow({row.variable: row.sign}, enclosure(row.limit)[1])]
    scale = _scale([value for _, value in row.terms])
    limit, terms, errors = Fraction(row.limit) * scale, {}, {}
    for variable, value in row.terms:
        terms[variable] = enclosure(value * scale)[0]
        error = value * scale - Fraction(terms[variable])
        if variable >= 0:
            limit -= error * Fraction(floor[variable])
        elif error:
            errors[variable] = error
    most, slack = enclosure(limit)[1], sum(errors.values())
    raised = [{variable: enclosure(Fraction(terms[variable]) + slack)[1]} for variable in errors]
    return [FloatRow(terms | change, most) for change in [{}, *raised]]


def _scale(coefficients: list[Fraction]) -> Fraction:
    """A factor between ½ and 2 that makes floats of all coefficients, or else of the first."""
    if all(map(_is_float, coefficients)):
        return Fraction(1)
    whole = Fraction(
        math.lcm(*(value.denominator for value in coefficients)),
        math.gcd(*(value.numerator for value in coefficients)),
    )
    whole = _near_one(whole)
    return whole if all(_is_float(v * whole) for v in coefficients) else _near_one(1 / abs(coefficients[0]))


def _near_one(factor: Fraction) -> Fraction:
    """The factor times a power of 2."""
    return factor * Fraction(2) ** (factor.denominator.bit_length() - factor.numerator.bit_length())


def _is_float(number: Fraction) -> bool:
    below, above = enclosure(number)
    return below == above
