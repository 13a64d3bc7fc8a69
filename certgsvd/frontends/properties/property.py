"""A property, both as it was stated and as the boxes and clauses that a proof is about."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.trees.obligations import Clauses
from certgsvd.frontends.arguments import Model, as_network
from certgsvd.frontends.properties.expressions import Statement, violation, within
from certgsvd.frontends.properties.formulas import Formula, Inequality, joined
from certgsvd.frontends.properties.normal_form import NormalForm, check_count, normal_form
from certgsvd.frontends.properties.rounding import FloatRow, box_ends, covering_rows, held_ends

# Of the clauses' dense float64 tensors.
MAX_COEFFICIENTS = 2**28
_INFEASIBLE = 2


@dataclass(frozen=True, eq=False)
class Property:
    """Boxes of inputs, and the clauses that must not hold in them. It is made for one model's shapes.

    The boxes from `low` to `high`, (K, *input_shape) in float64, hold the stated ones, and the `clauses` hold
    wherever the property is violated. `dtype` is the type of the model's input. `notes` are for the user.
    """

    name: str
    low: Tensor = field(repr=False)
    high: Tensor = field(repr=False)
    clauses: Clauses = field(repr=False)
    dtype: torch.dtype
    notes: tuple[str, ...]
    # The ends (K, inputs) between which a counterexample lies, and each clause's stated inequalities.
    _held: tuple[Tensor, Tensor] = field(repr=False)
    _stated: list[tuple[Inequality, ...]] = field(repr=False)

    @staticmethod
    @public
    def of(
        network: Model,
        box: Domain | Sequence[Domain] | tuple[Any, Any],
        *,
        example: Tensor | None = None,
        safe: Statement | None = None,
        unsafe: Statement | None = None,
        label: int | None = None,
        name: str = "property",
    ) -> Property:
        """That in the box, or in each of several, `safe` always holds, `unsafe` never does, or `label` wins.

        Give one of the three. `safe` and `unsafe` take the flat input x and output y, and return a linear
        condition on them, such as `(y[0] <= 3) & (y[1] > y[2] + x[0])`. A tie is no win.
        """
        network = as_network(network, example)
        inside = within(box, network.input_shape)
        wrong = violation(math.prod(network.input_shape), network.output_size, safe, unsafe, label)
        try:
            return violated_where(joined([inside, wrong], conjunction=True), network, name)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    def nearest_input(self, x: Tensor, clause: int) -> Tensor:
        """The nearest input of the model's type in the clause's stated box, in float64 and in x's shape.

        An entry whose stated interval holds no such float gets the float that is nearest to the interval.
        """
        low, high = (end[self.clauses.regions[clause]] for end in self._held)
        return x.detach().cpu().flatten().to(self.dtype).double().clamp(low, high).view(x.shape)

    def violated_by(self, x: Tensor, y: Tensor) -> bool:
        """Whether one input and its output violate the property as it was stated, in exact arithmetic.

        The input must be one that `nearest_input` leaves as it is.
        """
        x, y = (values.detach().cpu().double().flatten() for values in (x, y))
        sizes = self.low[0].numel(), self.clauses.outputs.shape[2]
        if (len(x), len(y)) != sizes:
            raise InputError(f"the property is about {sizes[0]} inputs and {sizes[1]} outputs")
        if not (x.isfinite().all() and y.isfinite().all() and x.to(self.dtype).double().equal(x)):
            return False
        low, high = self._held
        clauses = ((low <= x) & (x <= high)).all(1)[self.clauses.regions].nonzero()[:, 0].tolist()
        values = torch.cat([x, y.flip(0)]).tolist()  # as the variables are numbered

        def holds(row: Inequality) -> bool:
            left = sum(coefficient * Fraction(values[variable]) for variable, coefficient in row.terms)
            return left <= Fraction(row.limit) if row.closed else left < Fraction(row.limit)

        return any(all(map(holds, self._stated[clause])) for clause in clauses)


def violated_where(unsafe: Formula, network: Network, name: str, notes: tuple[str, ...] = ()) -> Property:
    """The property that the formula never holds. One that says nothing about the model is refused."""
    form, size = normal_form(unsafe), math.prod(network.input_shape)
    _refuse_vacuous(form)
    low, high, least, greatest = box_ends(form.boxes, size)
    # A model of several types is given float32, which its runtime may round further.
    dtype = next(iter(network.dtypes)) if len(network.dtypes) == 1 else torch.float32
    floor = low.amin(0).tolist()
    covering = functools.cache(lambda row: covering_rows(row, floor))
    choices = [[covering(row) for row in rows] for _, rows in form.clauses]
    counts = [math.prod(map(len, rows)) for rows in choices]
    check_count(sum(counts), sum(count * len(rows) for count, rows in zip(counts, choices, strict=True)))
    stated = [clause for clause, count in zip(form.clauses, counts, strict=True) for _ in range(count)]
    rounded = [rows for choice in choices for rows in itertools.product(*choice)]
    clauses = _tensors([box for box, _ in stated], rounded, size, network.output_size)
    if clauses.inputs is not None and not any(_may_hold(clauses, c, low, high) for c in range(len(clauses))):
        raise _vacuous("no point of its boxes meets its linear constraints")
    if form.dropped:
        notes += (
            f"{form.dropped:,} of the property's clauses can never hold, and were left out. "
            f"In the first, {form.reason}.",
        )
    return Property(
        name,
        low.view(-1, *network.input_shape),
        high.view(-1, *network.input_shape),
        clauses,
        dtype,
        notes,
        held_ends(least, greatest, low / 2 + high / 2, dtype),
        [rows for _, rows in stated],
    )


def _refuse_vacuous(form: NormalForm) -> None:
    if not form.clauses:
        raise _vacuous(form.reason)
    if not any(row.terms[0][0] < 0 for _, rows in form.clauses for row in rows):
        raise InputError("it has no condition on the outputs; state the outputs that must not occur")


def _vacuous(reason: str) -> InputError:
    return InputError(f"no model could violate it, so a proof would say nothing: {reason}")


def _may_hold(clauses: Clauses, number: int, low: Tensor, high: Tensor) -> bool:
    """Whether some input and some output meet the clause, by a linear program. It only serves to refuse."""
    from scipy.optimize import linprog

    assert clauses.inputs is not None
    rows, box = torch.cat([clauses.inputs[number], clauses.outputs[number]], 1), clauses.regions[number]
    size = rows.abs().amax(1).clamp(min=1e-300)
    ends = [*torch.stack([low[box], high[box]], 1).tolist(), *[(None, None)] * clauses.outputs.shape[2]]
    limits = (clauses.limits[number] / size).nan_to_num()
    solved = linprog([0] * len(ends), (rows / size[:, None]).numpy(), limits.numpy(), bounds=ends)
    return solved.status != _INFEASIBLE


def _tensors(boxes: list[int], clauses: list[tuple[FloatRow, ...]], inputs: int, outputs: int) -> Clauses:
    height, places, limits = max(map(len, clauses)), [], []
    entries: list[tuple[int, int]] = []
    values: list[float] = []
    for number, rows in enumerate(clauses):
        for place, row in enumerate(rows, number * height):
            places.append(place)
            limits.append(row.limit)
            entries += [(place, variable) for variable in row.terms]
            values += row.terms.values()
    at, variables = torch.tensor(entries).T
    coefficients, of_input = torch.tensor(values, dtype=torch.float64), variables >= 0
    if len(clauses) * height * (outputs + inputs * bool(of_input.any())) > MAX_COEFFICIENTS:
        raise InputError(
            f"its clauses have more than {MAX_COEFFICIENTS:,} coefficients, zeros included; "
            "split it into several properties"
        )

    def dense(width: int, rows: Tensor, columns: Tensor, numbers: Tensor) -> Tensor:
        matrix = torch.zeros(len(clauses) * height, width, dtype=torch.float64)
        return matrix.index_put_((rows, columns), numbers).view(len(clauses), height, width)

    return Clauses(
        torch.tensor(boxes),
        dense(outputs, at[~of_input], -1 - variables[~of_input], coefficients[~of_input]),
        dense(1, torch.tensor(places), torch.tensor(0), torch.tensor(limits, dtype=torch.float64))[..., 0],
        dense(inputs, at[of_input], variables[of_input], coefficients[of_input]) if of_input.any() else None,
    )
