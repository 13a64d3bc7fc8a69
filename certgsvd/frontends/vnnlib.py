"""Reads the input box of a VNN-LIB 1 property. What it says about the outputs is ignored."""

import itertools
import math
import re
import sys
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.ops import Shape
from certgsvd.files import Limit, reading

LIMIT = Limit(2**28, "keep only the bounds on the inputs")
MAX_DEPTH = 100

_TOKEN = re.compile(r";[^\n]*|[()]|[^\s();]+")
_INPUT = re.compile(r"X_(0|[1-9]\d{0,9})")
_OUTPUT = re.compile(r"Y_\d+")
_DECIMAL = re.compile(r"[-+]?(\d{1,1100}(\.\d{0,1100})?|\.\d{1,1100})([eE][-+]?\d{1,3})?")
_LOW, _HIGH = "lower", "upper"
# The ends that a comparison gives its left side. Strict ones give the closed box, which is larger.
_ENDS = {"<=": [_HIGH], "<": [_HIGH], ">=": [_LOW], ">": [_LOW], "=": [_LOW, _HIGH]}
_OPPOSITE = {_LOW: _HIGH, _HIGH: _LOW}
_TIGHTER = {_LOW: max, _HIGH: min}
_IGNORED_COMMANDS = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")

Term = Any  # a word, or a list of terms
Bounds = dict[tuple[int, str], Fraction]  # by input and end


def read_vnnlib(path: str | Path, shape: Shape) -> Domain:
    """The input box of a VNN-LIB file, as the smallest float64 box that holds the stated one.

    `shape` is one sample's, and X_i is entry i of the flattened sample. Constraints on outputs are ignored.
    """
    path, size = Path(path), math.prod(shape)
    with reading(path, LIMIT):
        declared, assertions = _statements(_parse(path.read_text(encoding="utf-8-sig", errors="replace")))
        bounds = _intersection(map(_bounds, assertions))
        inputs = declared | {index for index, _ in bounds}
        if inputs != set(range(size)):
            raise InputError(
                f"it has {len(inputs)} inputs, but the model takes {size}, X_0 to X_{size - 1}; "
                "give the property that was written for this model"
            )
        ends = torch.tensor([_interval(bounds, index) for index in range(size)], dtype=torch.float64)
    low, high = ends.T.contiguous()
    return Domain(low.reshape(shape), high.reshape(shape))


def _parse(text: str) -> list[Term]:
    if "\0" in text:
        raise InputError("it is UTF-16 or binary; save it as UTF-8 text")
    open_lists: list[list[Term]] = [[]]
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "(":
            open_lists[-1].append([])
            open_lists.append(open_lists[-1][-1])
            if len(open_lists) > MAX_DEPTH:
                raise InputError(f"its parentheses are nested more than {MAX_DEPTH} deep")
        elif token == ")":
            open_lists.pop()
            if not open_lists:
                line = text.count("\n", 0, match.start()) + 1
                raise InputError(f"line {line} closes a parenthesis that is not open")
        elif not token.startswith(";"):
            open_lists[-1].append(token)
    if len(open_lists) > 1:
        raise InputError("a parenthesis is never closed; the file may be truncated")
    return open_lists[0]


def _statements(commands: list[Term]) -> tuple[set[int], list[Term]]:
    """The declared inputs, and the asserted formulas."""
    declared, assertions = set(), []
    for command in commands:
        match command:
            case ["assert", formula]:
                assertions.append(formula)
            case ["declare-const", str(name), "Real"] if _INPUT.fullmatch(name):
                declared.add(int(name[2:]))
            case ["declare-const", str(name), "Real"] if _OUTPUT.fullmatch(name):
                pass
            case [str(name), *_] if name in _IGNORED_COMMANDS:
                pass
            case _:
                raise InputError(
                    f"{_shown(command)} is not understood; the file must be VNN-LIB 1, "
                    "which declares the reals X_0, X_1, ... and Y_0, Y_1, ... and asserts bounds on them"
                )
    return declared, assertions


def _bounds(formula: Term) -> Bounds:
    """Bounds on the inputs that hold wherever the formula does."""
    match formula:
        case ["and", *parts]:
            return _intersection(map(_bounds, parts))
        case ["or", first, *others]:
            bounds = _bounds(first)
            if any(_bounds(other) != bounds for other in others):
                raise InputError("it joins different input boxes with 'or'; put each in a file of its own")
            return bounds
        case [str(relation), _, _, *_] if relation in _ENDS and _mentions_input(formula):
            return _intersection(_compared(relation, *pair) for pair in itertools.pairwise(formula[1:]))
    if _mentions_input(formula):
        raise _not_a_bound(formula)
    return {}


def _compared(relation: str, left: Term, right: Term) -> Bounds:
    ends = _ENDS[relation]
    for name, other, sides in ((left, right, ends), (right, left, [_OPPOSITE[end] for end in ends])):
        if isinstance(name, str) and _INPUT.fullmatch(name) and (value := _constant(other)) is not None:
            return {(int(name[2:]), end): value for end in sides}
    raise _not_a_bound([relation, left, right])


def _constant(term: Term) -> Fraction | None:
    match term:
        case str() if _DECIMAL.fullmatch(term):
            return Fraction(term)
        case ["-", inner] if (value := _constant(inner)) is not None:
            return -value
        case ["/", top, bottom] if (value := _constant(top)) is not None and (divisor := _constant(bottom)):
            return value / divisor
    return None


def _intersection(boxes: Iterable[Bounds]) -> Bounds:
    bounds: Bounds = {}
    for box in boxes:
        for key, value in box.items():
            bounds[key] = _TIGHTER[key[1]](bounds[key], value) if key in bounds else value
    return bounds


def _interval(bounds: Bounds, index: int) -> tuple[float, float]:
    for end in (_LOW, _HIGH):
        if (index, end) not in bounds:
            raise InputError(f"X_{index} has no {end} bound; every input needs both")
    low, high = bounds[index, _LOW], bounds[index, _HIGH]
    if low > high:
        raise InputError(f"the box is empty: the lower bound of X_{index} lies above its upper bound")
    if max(-low, high) > sys.float_info.max:
        raise InputError(f"a bound of X_{index} is past the range of float64; narrow it")
    return -_rounded_up(-low), _rounded_up(high)


def _rounded_up(value: Fraction) -> float:
    nearest = float(value)
    return nearest if nearest >= value else math.nextafter(nearest, math.inf)


def _mentions_input(term: Term) -> bool:
    return term.startswith("X") if isinstance(term, str) else any(map(_mentions_input, term))


def _not_a_bound(formula: Term) -> InputError:
    return InputError(
        f"{_shown(formula)} does not compare one input with a number; only a box of inputs is supported"
    )


def _shown(term: Term) -> str:
    text = term if isinstance(term, str) else f"({' '.join(map(_shown, term[:20]))})"
    return text if len(text) <= 80 else f"{text[:77]}..."
