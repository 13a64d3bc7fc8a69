"""Linear inequalities joined by `and` and `or`, with exact numbers.

Variables are numbered: input i is i, and output j is −1 − j.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from certgsvd.core.errors import InputError

# A literal stays a Decimal, which is exact too, and many times quicker to read and compare.
Number = Decimal | Fraction
Terms = tuple[tuple[int, Any], ...]  # variables with their rational coefficients
RELATIONS = ("<=", "<", ">=", ">", "=", "!=")
_ZERO, _ONE = Fraction(0), Fraction(1)
# Exact arithmetic on longer numbers is slow, and float64 spans about 2,100 bits.
MAX_BITS = 2**14


def negated(number: Number) -> Number:
    # Decimal's minus sign rounds.
    return number.copy_negate() if isinstance(number, Decimal) else -number


def name_of(variable: int) -> str:
    return f"X_{variable}" if variable >= 0 else f"Y_{-1 - variable}"


class Linear(NamedTuple):
    """Σ coefficient·variable + constant. No coefficient is 0."""

    terms: dict[int, Fraction]
    constant: Number = _ZERO

    @staticmethod
    def of(variable: int) -> "Linear":
        return Linear({variable: _ONE})

    def times(self, factor: Number) -> "Linear":
        factor = Fraction(factor)
        terms = {variable: _short(value * factor) for variable, value in self.terms.items()} if factor else {}
        return Linear(terms, _short(Fraction(self.constant) * factor))


def total(parts: Iterable[Linear]) -> Linear:
    terms: dict[int, Fraction] = {}
    constant = _ZERO
    for part in parts:
        constant = _short(constant + Fraction(part.constant))
        for variable, value in part.terms.items():
            terms[variable] = _short(terms[variable] + value) if variable in terms else value
    return Linear({variable: value for variable, value in terms.items() if value}, constant)


def _short(number: Fraction) -> Fraction:
    if max(number.numerator.bit_length(), number.denominator.bit_length()) > MAX_BITS:
        raise InputError(f"a term works out to a number of more than {MAX_BITS:,} bits; use a decimal")
    return number


class Bound(NamedTuple):
    """sign·variable ≤ limit, or < unless it is `closed`. Of two alike, the lesser is the tighter."""

    variable: int
    sign: int
    limit: Number
    closed: bool

    @property
    def terms(self) -> Terms:
        return ((self.variable, self.sign),)


class Row(NamedTuple):
    """Σ coefficient·variable ≤ limit, or < unless it is `closed`, in two or more variables, in order."""

    terms: Terms
    limit: Number
    closed: bool


@dataclass(eq=False, slots=True)
class And:
    parts: list["Formula"]


@dataclass(eq=False, slots=True)
class Or:
    parts: list["Formula"]


Inequality = Bound | Row
Formula = Inequality | And | Or
TRUE, FALSE = And([]), Or([])


def joined(parts: list[Formula], *, conjunction: bool) -> Formula:
    """The `and` or the `or` of the parts, with none of its own kind among them."""
    kind, flat = And if conjunction else Or, []
    for part in parts:
        if type(part) is kind:
            flat += part.parts
        else:
            flat.append(part)
    return flat[0] if len(flat) == 1 else kind(flat)


def negation(formula: Formula) -> Formula:
    if isinstance(formula, And | Or):
        return joined([negation(part) for part in formula.parts], conjunction=isinstance(formula, Or))
    if isinstance(formula, Bound):
        return Bound(formula.variable, -formula.sign, negated(formula.limit), not formula.closed)
    return Row(opposed(formula.terms), negated(formula.limit), not formula.closed)


def opposed(terms: Terms) -> Terms:
    return tuple((variable, -value) for variable, value in terms)


def compared(left: Linear, relation: str, right: Linear) -> Formula:
    if relation in ("=", "!="):
        equal = relation == "="
        return joined([_below(left, right, equal), _below(right, left, equal)], conjunction=equal)
    return _below(left, right, relation == "<=") if "<" in relation else _below(right, left, relation == ">=")


def _below(left: Linear, right: Linear, closed: bool) -> Formula:
    # Nearly all of a large file compares a variable with a literal, which needs no arithmetic.
    if not right.terms and (variable := _variable(left)) is not None:
        return Bound(variable, 1, right.constant, closed)
    if not left.terms and (variable := _variable(right)) is not None:
        return Bound(variable, -1, negated(left.constant), closed)
    first, second = _variable(left), _variable(right)
    if first is not None and second is not None:
        return _ordered(first, second, closed)
    return _nonpositive(total([left, right.times(-_ONE)]), closed)


@functools.lru_cache(maxsize=2**12)
def _ordered(first: int, second: int, closed: bool) -> Formula:
    return _nonpositive(total([Linear.of(first), Linear({second: -_ONE})]), closed)


def _nonpositive(gap: Linear, closed: bool) -> Formula:
    limit = -Fraction(gap.constant)
    if not gap.terms:
        return TRUE if limit > 0 or (closed and limit == 0) else FALSE
    if len(gap.terms) > 1:
        return Row(tuple(sorted(gap.terms.items())), limit, closed)
    ((variable, coefficient),) = gap.terms.items()
    return Bound(variable, 1 if coefficient > 0 else -1, limit / abs(coefficient), closed)


def _variable(linear: Linear) -> int | None:
    """The variable, if it was written by itself."""
    if len(linear.terms) == 1 and linear.constant is _ZERO:
        ((variable, coefficient),) = linear.terms.items()
        return variable if coefficient is _ONE else None
    return None


def meet(one: Inequality, opposite: Inequality) -> bool:
    """Whether both can hold, if their left sides are each other's negatives."""
    floor = negated(opposite.limit)
    return floor < one.limit or (floor == one.limit and one.closed and opposite.closed)
