"""A formula's disjunctive normal form: clauses, each a box of inputs and the inequalities that are left."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from certgsvd.core.errors import InputError
from certgsvd.frontends.properties.formulas import And, Bound, Formula, Inequality, Or, meet, name_of, opposed

MAX_CLAUSES = 2**20
# Of all clauses together, leaving out the bounds of their boxes.
MAX_ROWS = 2**23
# Two for each input of each distinct box.
MAX_BOUNDS = 2**24

Box = dict[tuple[int, int], Bound]  # by input and sign


@dataclass
class NormalForm:
    """Each clause is the number of its box, and its other inequalities.

    `dropped` counts the clauses that contradict themselves, and `reason` says how the first one does.
    """

    boxes: list[Box] = field(default_factory=list)
    clauses: list[tuple[int, tuple[Inequality, ...]]] = field(default_factory=list)
    dropped: int = 0
    reason: str = "it compares constants, and the comparison is false"


def normal_form(formula: Formula) -> NormalForm:
    _checked_count(formula)
    form, boxes = NormalForm(), _Boxes()
    clauses = list(_clauses(formula, boxes))
    if (
        sum(len(boxes.all[box]) for pieces in {pieces for pieces, _ in clauses} for box in pieces)
        > MAX_BOUNDS
    ):
        raise InputError(f"its boxes have more than {MAX_BOUNDS:,} bounds; split it into several properties")
    for pieces, rows in clauses:
        box = boxes.intersection(pieces)
        reason = boxes.emptiness(box) or _clash(rows)
        if reason is None:
            form.clauses.append((box, rows))
        else:
            form.dropped, form.reason = form.dropped + 1, form.reason if form.dropped else reason
    used = {box: number for number, box in enumerate(dict.fromkeys(box for box, _ in form.clauses))}
    form.boxes = [boxes.all[box] for box in used]
    form.clauses = [(used[box], rows) for box, rows in form.clauses]
    return form


def check_count(clauses: int, rows: int) -> None:
    for count, limit, what in ((clauses, MAX_CLAUSES, "clauses"), (rows, MAX_ROWS, "inequalities")):
        if count > limit:
            raise InputError(
                f"written as an 'or' of 'and's, it has more than {limit:,} {what}; "
                "split it into several properties"
            )


def tightest(bounds: Iterable[Bound]) -> Box:
    box: Box = {}
    for bound in bounds:
        key = bound[:2]
        if key not in box or bound < box[key]:
            box[key] = bound
    return box


def emptiness(box: Box) -> str | None:
    """Why no point meets the bounds, if none does."""
    for (variable, sign), bound in box.items():
        if sign > 0 and (variable, -1) in box and not meet(bound, box[variable, -1]):
            return f"the bounds on {name_of(variable)} leave an empty interval"
    return None


def _clash(rows: tuple[Inequality, ...]) -> str | None:
    """Why the rows cannot all hold, if two of them bound one sum from opposite sides."""
    if len(rows) < 2:
        return None
    by_variables: dict[tuple[int, ...], list[Inequality]] = {}
    for row in rows:
        by_variables.setdefault(tuple(variable for variable, _ in row.terms), []).append(row)
    for variables, alike in by_variables.items():
        if len(alike) > 1:
            least = {row.terms: row for row in sorted(alike, key=lambda row: row[-2:], reverse=True)}
            for terms, row in least.items():
                opposite = least.get(opposed(terms))
                if opposite is not None and not meet(row, opposite):
                    return f"two conditions on {', '.join(map(name_of, variables[:5]))} exclude each other"
    return None


class _Boxes:
    """Numbers the distinct boxes, so that the work on a large one is done once for all of its clauses."""

    def __init__(self) -> None:
        self.all: list[Box] = []
        self._numbers: dict[frozenset[Bound], int] = {}
        self._intersections: dict[tuple[int, ...], int] = {}
        self._reasons: dict[int, str | None] = {}

    def number(self, bounds: Iterable[Bound]) -> int:
        box = tightest(bounds)
        number = self._numbers.setdefault(frozenset(box.values()), len(self.all))
        if number == len(self.all):
            self.all.append(box)
        return number

    def intersection(self, pieces: tuple[int, ...]) -> int:
        if len(pieces) == 1:
            return pieces[0]
        if pieces not in self._intersections:
            bounds = (bound for piece in pieces for bound in self.all[piece].values())
            self._intersections[pieces] = self.number(bounds)
        return self._intersections[pieces]

    def emptiness(self, number: int) -> str | None:
        if number not in self._reasons:
            self._reasons[number] = emptiness(self.all[number])
        return self._reasons[number]


def _checked_count(formula: Formula) -> tuple[int, int]:
    """The clauses, and the rows in all of them."""
    if not isinstance(formula, And | Or):
        return 1, 0 if _bounds_input(formula) else 1
    conjunction = isinstance(formula, And)
    clauses, rows = int(conjunction), 0
    for more, their_rows in map(_checked_count, formula.parts):
        if conjunction:
            clauses, rows = clauses * more, rows * more + their_rows * clauses
        else:
            clauses, rows = clauses + more, rows + their_rows
        # At once, since a later part that is false would hide the work that this one takes.
        check_count(clauses, rows)
    return clauses, rows


def _clauses(formula: Formula, boxes: _Boxes) -> Iterator[tuple[tuple[int, ...], tuple[Inequality, ...]]]:
    """For each clause, the boxes whose intersection is its own, and its rows."""
    if isinstance(formula, Or):
        for part in formula.parts:
            yield from _clauses(part, boxes)
        return
    bounds, rows, choices = [], [], []
    for part in formula.parts if isinstance(formula, And) else [formula]:
        if isinstance(part, And | Or):
            choices.append(_clauses(part, boxes))
        elif isinstance(part, Bound) and _bounds_input(part):
            bounds.append(part)
        else:
            rows.append(part)
    shared = (boxes.number(bounds),) if bounds else (), tuple(rows)
    if not choices:
        yield shared
        return
    for chosen in itertools.product([shared], *choices):
        pieces, inequalities = zip(*chosen, strict=True)
        yield tuple(itertools.chain(*pieces)), tuple(itertools.chain(*inequalities))


def _bounds_input(inequality: Inequality) -> bool:
    return isinstance(inequality, Bound) and inequality.variable >= 0
