"""Reads VNN-LIB files, whose assertions together describe the inputs and outputs that must not occur."""

import contextlib
import gc
import io
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.ops import Shape
from certgsvd.files import Limit, read_unpacked, reading
from certgsvd.frontends.arguments import Model, as_network
from certgsvd.frontends.properties.declarations import Names, declared
from certgsvd.frontends.properties.formulas import TRUE, And, Bound, Formula, Or, joined, negated
from certgsvd.frontends.properties.normal_form import Box, emptiness, tightest
from certgsvd.frontends.properties.property import Property, violated_where
from certgsvd.frontends.properties.rounding import box_ends
from certgsvd.frontends.properties.smtlib import Reader, Term, parse, shown

LIMIT = Limit(2**28, "split it into several properties")

_IGNORED_COMMANDS = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")


@public
def read_property(path: str | Path, network: Model, example: Tensor | None = None) -> Property:
    """The property in a file of VNN-LIB 1 or 2, which may be gzipped.

    X_i and Y_j are entries of the model's flattened input and output. A property that no model could
    violate is refused.
    """
    path, network = Path(path), as_network(network, example)
    with reading(path), _without_collection():
        assertions, names = _statements(path, network.input_shape, network.output_size)
        unsafe = _conjunction(assertions, Reader(names.variable))
        return violated_where(unsafe, network, path.name, names.notes)


@public
def read_vnnlib(path: str | Path, shape: Shape) -> Domain:
    """The input box of a VNN-LIB file, as the smallest float64 box that holds the stated one.

    `shape` is one sample's, and X_i is entry i of the flattened sample. Constraints on outputs are ignored.
    An input that the file pins to a number between two floats is `pinned`.
    """
    path, size = Path(path), math.prod(shape)
    with reading(path), _without_collection():
        assertions, names = _statements(path, shape, None)
        box = _box(_conjunction(assertions, _InputReader(names)))
        if reason := emptiness(box):
            raise InputError(reason)
        low, high, *_ = box_ends([box], size)
    equal = torch.tensor([box[i, 1].limit == negated(box[i, -1].limit) for i in range(size)])
    pinned = (equal & (low < high)).reshape(shape)
    return Domain(low.reshape(shape), high.reshape(shape), pinned=pinned if pinned.any() else None)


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


def _statements(path: Path, shape: Shape, outputs: int | None) -> tuple[list[Term], Names]:
    """The asserted formulas, and the names in them."""
    text = io.TextIOWrapper(io.BytesIO(read_unpacked(path, LIMIT)), "utf-8-sig", "replace").read()
    assertions, declarations = [], []
    for command in parse(text):
        match command:
            case ["assert", formula]:
                assertions.append(formula)
            case [str(name), *_] if name in _IGNORED_COMMANDS:
                pass
            case _:
                declarations.append(command)
    return assertions, declared(declarations, shape, outputs)


def _conjunction(assertions: list[Term], reader: Reader) -> Formula:
    return joined([reader.formula(assertion) for assertion in assertions], conjunction=True)


class _InputReader(Reader):
    """Takes every condition on the outputs alone to be true, and allows only bounds on the inputs."""

    def __init__(self, names: Names) -> None:
        super().__init__(names.variable)
        self._names = names

    def atom(self, term: Term, holds: bool) -> Formula:
        if not self._mentions_input(term):
            return TRUE
        formula = super().atom(term, holds)
        parts = formula.parts if isinstance(formula, And) else [formula]
        if not all(isinstance(part, Bound) and part.variable >= 0 for part in parts):
            raise InputError(
                f"{shown(term)} does not compare one input with a number; only a box of inputs is supported"
            )
        return formula

    def _mentions_input(self, term: Term) -> bool:
        return self._names.is_input(term) if isinstance(term, str) else any(map(self._mentions_input, term))


def _box(formula: Formula) -> Box:
    if isinstance(formula, And):
        return tightest(bound for part in formula.parts for bound in _box(part).values())
    if isinstance(formula, Or):
        # As closed boxes, which is how they are returned.
        box, *others = ({k: b._replace(closed=True) for k, b in _box(part).items()} for part in formula.parts)
        if any(other != box for other in others):
            raise InputError("it joins different input boxes with 'or'; put each in a file of its own")
        return box
    return tightest([formula] if isinstance(formula, Bound) else [])
