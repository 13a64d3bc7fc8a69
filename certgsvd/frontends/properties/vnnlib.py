"""Reads VNN-LIB files, whose assertions together describe the inputs and outputs that must not occur."""

import contextlib
import gc
import math
import re
from collections.abc import Iterator
from pathlib import Path

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Shape
from certgsvd.files import Limit, reading
from certgsvd.frontends.properties.formulas import TRUE, And, Bound, Formula, Or, joined
from certgsvd.frontends.properties.normal_form import Box, emptiness, tightest
from certgsvd.frontends.properties.property import Property, violated_where
from certgsvd.frontends.properties.rounding import box_ends
from certgsvd.frontends.properties.smtlib import Reader, Term, parse, shown

LIMIT = Limit(2**28, "split it into several properties")

_NAME = re.compile(r"([XY])_(0|[1-9][0-9]{0,9})")
_IGNORED_COMMANDS = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")


def read_property(path: str | Path, network: Network) -> Property:
    """The property in a VNN-LIB file. X_i and Y_j are entries of the model's flattened input and output."""
    path = Path(path)
    with reading(path, LIMIT), _without_collection():
        names = _Names(math.prod(network.input_shape), network.output_size)
        unsafe = _conjunction(_assertions(path, names), Reader(names.variable))
        return violated_where(unsafe, network, path.name)


def read_vnnlib(path: str | Path, shape: Shape) -> Domain:
    """The input box of a VNN-LIB file, as the smallest float64 box that holds the stated one.

    `shape` is one sample's, and X_i is entry i of the flattened sample. Constraints on outputs are ignored.
    """
    path, size = Path(path), math.prod(shape)
    with reading(path, LIMIT), _without_collection():
        names = _Names(size, None)
        box = _box(_conjunction(_assertions(path, names), _InputReader(names.variable)))
        if reason := emptiness(box):
            raise InputError(reason)
        low, high, *_ = box_ends([box], size)
    return Domain(low.reshape(shape), high.reshape(shape))


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A large file makes millions of lists and no cycles, which the collector would walk again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Names:
    """The model's inputs and outputs. Any outputs will do if their number is None."""

    def __init__(self, inputs: int, outputs: int | None) -> None:
        self._sizes = {"X": inputs, "Y": outputs}

    def variable(self, word: str) -> int | None:
        if not (name := _NAME.fullmatch(word)):
            return None
        index, size = int(name[2]), self._sizes[name[1]]
        if size is not None and index >= size:
            return None
        return index if name[1] == "X" else -1 - index

    def check(self, declared: set[str]) -> None:
        for letter, kind, verb in (("X", "inputs", "takes"), ("Y", "outputs", "gives")):
            count, size = sum(name[0] == letter for name in declared), self._sizes[letter]
            if size is not None and count and (count > size or (letter == "Y" and count < size)):
                raise InputError(
                    f"it has {count} {kind}, but the model {verb} {size}, {letter}_0 to {letter}_{size - 1}; "
                    "give the property that was written for this model"
                )


def _assertions(path: Path, names: _Names) -> list[Term]:
    declared, assertions = set(), []
    for command in parse(path.read_text(encoding="utf-8-sig", errors="replace")):
        match command:
            case ["assert", formula]:
                assertions.append(formula)
            case ["declare-const", str(name), "Real"] if _NAME.fullmatch(name):
                declared.add(name)
            case [str(name), *_] if name in _IGNORED_COMMANDS:
                pass
            case _:
                raise InputError(
                    f"{shown(command)} is not understood; the file must be VNN-LIB 1, "
                    "which declares the reals X_0, X_1, ... and Y_0, Y_1, ... and asserts bounds on them"
                )
    names.check(declared)
    return assertions


def _conjunction(assertions: list[Term], reader: Reader) -> Formula:
    return joined([reader.formula(assertion) for assertion in assertions], conjunction=True)


class _InputReader(Reader):
    """Takes every condition on the outputs alone to be true, and allows only bounds on the inputs."""

    def atom(self, term: Term, holds: bool) -> Formula:
        if not _mentions_input(term):
            return TRUE
        formula = super().atom(term, holds)
        parts = formula.parts if isinstance(formula, And) else [formula]
        if not all(isinstance(part, Bound) and part.variable >= 0 for part in parts):
            raise InputError(
                f"{shown(term)} does not compare one input with a number; only a box of inputs is supported"
            )
        return formula


def _mentions_input(term: Term) -> bool:
    return term.startswith("X") if isinstance(term, str) else any(map(_mentions_input, term))


def _box(formula: Formula) -> Box:
    if isinstance(formula, And):
        return tightest(bound for part in formula.parts for bound in _box(part).values())
    if isinstance(formula, Or):
        box, *others = map(_box, formula.parts)
        if any(other != box for other in others):
            raise InputError("it joins different input boxes with 'or'; put each in a file of its own")
        return box
    return tightest([formula] if isinstance(formula, Bound) else [])
