"""Stand-ins for a model's input and output, on which Python's operators build a formula."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

import numpy as np
import torch

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.arguments import as_domain
from certgsvd.frontends.properties.formulas import Bound, Formula, Linear, compared, joined, negation, total


@dataclass(frozen=True, eq=False)
class Conditions:
    """A vector of conditions, with the operators of a boolean tensor."""

    formulas: list[Formula]

    def __and__(self, other: Conditions) -> Conditions:
        return self._joined(other, conjunction=True)

    def __or__(self, other: Conditions) -> Conditions:
        return self._joined(other, conjunction=False)

    def __invert__(self) -> Conditions:
        return Conditions([negation(formula) for formula in self.formulas])

    def all(self) -> Conditions:
        return Conditions([joined(self.formulas, conjunction=True)])

    def any(self) -> Conditions:
        return Conditions([joined(self.formulas, conjunction=False)])

    def __bool__(self) -> NoReturn:
        raise InputError(
            "a condition has no truth value: in place of 'and', 'or', 'not', max() and a < b < c, "
            "join comparisons in parentheses with &, | and ~, or use .all() and .any()"
        )

    def _joined(self, other: Conditions, conjunction: bool) -> Conditions:
        if not isinstance(other, Conditions):
            raise InputError("& and | join conditions; put each comparison in parentheses")
        pairs = _paired(self.formulas, other.formulas)
        return Conditions([joined(list(pair), conjunction=conjunction) for pair in pairs])


def _comparison(relation: str) -> Callable[[Expressions, Any], Any]:
    def compare(left: Expressions, right: Any) -> Conditions:
        return Conditions([compared(a, relation, b) for a, b in _paired(left.entries, _entries(right))])

    return compare


@dataclass(frozen=True, eq=False)
class Expressions:
    """A vector of linear expressions, with the operators of a tensor. One entry stands for a scalar."""

    entries: list[Linear]

    # So that `array @ y` and `array <= y` come here.
    __array_ufunc__ = None
    __le__, __lt__, __ge__, __gt__, __eq__, __ne__ = map(_comparison, ("<=", "<", ">=", ">", "=", "!="))

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Expressions]:
        return (Expressions([entry]) for entry in self.entries)

    def __getitem__(self, index: Any) -> Expressions:
        try:
            chosen = np.arange(len(self))[index.cpu().numpy() if torch.is_tensor(index) else index]
        except IndexError as error:
            raise InputError(f"x and y are flat, and this one has {len(self)} entries: {error}") from error
        if not chosen.size:
            raise InputError(f"the index {index} chooses none of the {len(self)} entries")
        return Expressions([self.entries[place] for place in chosen.flat])

    def __add__(self, other: Any) -> Expressions:
        return Expressions([total(pair) for pair in _paired(self.entries, _entries(other))])

    def __mul__(self, other: Any) -> Expressions:
        return Expressions([a.times(b) for a, b in _paired(self.entries, _numbers(other))])

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expressions:
        return self * -1

    def __sub__(self, other: Any) -> Expressions:
        return self + -Expressions(_entries(other))

    def __rsub__(self, other: Any) -> Expressions:
        return -self + other

    def __truediv__(self, other: Any) -> Expressions:
        if not all(divisors := _numbers(other)):
            raise InputError("the condition divides by 0")
        return self * [1 / divisor for divisor in divisors]

    def __rmatmul__(self, matrix: Any) -> Expressions:
        rows = np.atleast_2d(_array(matrix))
        if rows.ndim != 2 or rows.shape[1] != len(self):
            raise InputError(f"a matrix of shape {rows.shape} cannot multiply {len(self)} entries")
        return Expressions([(self * row).sum().entries[0] for row in rows])

    def __matmul__(self, matrix: Any) -> Expressions:
        return self.__rmatmul__(_array(matrix).T)

    def sum(self) -> Expressions:
        return Expressions([total(self.entries)])

    def __bool__(self) -> NoReturn:
        raise InputError("x and y have no truth value; compare them")


Statement = Callable[[Expressions, Expressions], Conditions]


def within(box: Any, shape: Shape) -> Formula:
    """That the input lies in the box, or in one of several."""
    several = isinstance(box, list | tuple) and (len(box) != 2 or any(isinstance(b, Domain) for b in box))
    boxes: list[Any] = list(box) if several else [as_domain(box)]
    if not boxes or not all(isinstance(b, Domain) and b.low is not None and b.within is None for b in boxes):
        raise InputError("a property needs a box with no ball: give Domain(low, high), or a list of them")
    choices = []
    for fitted in (domain.fitted(shape) for domain in boxes):
        bounds: list[Formula] = [
            Bound(index, sign, Decimal.from_float(sign * end), closed=True)
            for sign, ends in ((-1, fitted.low), (1, fitted.high))
            for index, end in enumerate(ends.flatten().tolist())
        ]
        choices.append(joined(bounds, conjunction=True))
    return joined(choices, conjunction=False)


def violation(
    inputs: int, outputs: int, safe: Statement | None, unsafe: Statement | None, label: int | None
) -> Formula:
    """Where `safe` fails, `unsafe` holds, or output `label` is not above all the others."""
    if sum(given is not None for given in (safe, unsafe, label)) != 1:
        raise InputError("give one of safe, unsafe and label")
    x = Expressions([Linear.of(index) for index in range(inputs)])
    y = Expressions([Linear.of(-1 - index) for index in range(outputs)])
    if label is not None:
        return negation(_wins(y, label))
    statement = unsafe if safe is None else safe
    conditions = statement(x, y) if callable(statement) and _takes_two(statement) else None
    if not isinstance(conditions, Conditions):
        raise InputError("safe or unsafe must be a function of x and y, such as lambda x, y: y[0] <= 3")
    if len(conditions.formulas) != 1:
        raise InputError(f"there are {len(conditions.formulas)} conditions; join them with .all() or .any()")
    return conditions.formulas[0] if safe is None else negation(conditions.formulas[0])


def _takes_two(function: Statement) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    return True


def _wins(y: Expressions, label: Any) -> Formula:
    if len(y) == 1:
        raise InputError("one output has no rival; give its threshold, as in safe=lambda x, y: y[0] > 0")
    try:
        winner = range(len(y)).index(operator.index(label))
    except (TypeError, ValueError) as error:
        raise InputError(f"the label must be a whole number from 0 to {len(y) - 1}, not {label}") from error
    return (y[winner] > y[np.arange(len(y)) != winner]).all().formulas[0]


def _entries(value: Any) -> list[Linear]:
    return value.entries if isinstance(value, Expressions) else [Linear({}, n) for n in _numbers(value)]


def _numbers(value: Any) -> list[Fraction]:
    """A number or a vector, exactly."""
    array = _array(value)
    if not array.size or array.squeeze().ndim > 1:
        raise InputError(f"x and y are flat, so give a number or a vector, not the shape {array.shape}")
    try:
        return [Fraction(n.item() if isinstance(n, np.generic | torch.Tensor) else n) for n in array.flat]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"a condition takes finite numbers only: {error}") from error


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Expressions):
        raise InputError("the condition is not linear; only multiply or divide by numbers")
    return np.array(value.tolist() if torch.is_tensor(value) else value, dtype=object)


def _paired(left: list[Any], right: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Entry by entry. A single one goes with each of the others."""
    size = max(len(left), len(right))
    if {len(left), len(right)} - {1, size}:
        raise InputError(f"the condition combines vectors of {len(left)} and {len(right)} entries")
    return zip(left * (size // len(left)), right * (size // len(right)), strict=True)
