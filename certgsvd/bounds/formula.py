"""The block bound as a formula over named blocks, and what each block contributes to it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from certgsvd.bounds.blocks import Unit, compose
from certgsvd.graph import ops
from certgsvd.graph.graph import Graph, Node
from certgsvd.rigor.scalar import ONE, UpperBound


@dataclass(frozen=True)
class Block:
    """One factor of the formula. A block whose bound is exactly 1 does not appear in it.

    `decades` is the block's part of log10 of the total: log10 of its bound, times the total's
    relative sensitivity to it.
    """

    name: str
    op: str
    symbol: sympy.Symbol
    exact_bound: UpperBound
    decades: float

    @property
    def bound(self) -> float:
        return float(self.exact_bound)


@dataclass(frozen=True)
class Formula:
    """`expression` may use the symbols of `definitions`, and each definition those before it."""

    expression: sympy.Expr
    definitions: dict[sympy.Symbol, sympy.Expr]
    blocks: tuple[Block, ...]

    def __str__(self) -> str:
        defined = "; ".join(f"{symbol} = {value}" for symbol, value in self.definitions.items())
        return f"{self.expression}, where {defined}" if defined else str(self.expression)


def describe(graph: Graph, units: Sequence[Unit]) -> Formula:
    blocks = _blocks(units)
    cuts = set(graph.cuts)
    factors: list[sympy.Expr] = []
    definitions: dict[sympy.Symbol, sympy.Expr] = {}
    # Each tensor's constant since the last cut, as a list of factors, so that long chains stay cheap.
    terms: dict[int, list[sympy.Expr]] = {0: []}
    for unit in units:
        term = list(terms[unit.inputs[0]])
        if len(unit.inputs) > 1:
            total = sympy.Add(*(sympy.Mul(*terms[source]) ** unit.power for source in unit.inputs))
            term = [sympy.root(total, unit.power)]
        if unit.bound != ONE:
            term.append(blocks[unit.output].symbol)
        if unit.output in cuts:
            factors, term = factors + term, []
        elif len(unit.inputs) > 1 or (len(graph.consumers[unit.output]) > 1 and len(term) > 1):
            symbol = sympy.Symbol(f"T{len(definitions) + 1}", positive=True)
            definitions[symbol], term = sympy.Mul(*term), [symbol]
        terms[unit.output] = term
    return Formula(sympy.Mul(*factors), definitions, tuple(blocks.values()))


def _blocks(units: Sequence[Unit]) -> dict[int, Block]:
    sensitivity, taken, blocks = _sensitivities(units), Counter[str](), {}
    for unit in units:
        working = [node for node in unit.nodes if not isinstance(node.op, ops.Reshape)]
        if not working or (len(unit.inputs) > 1 and unit.bound == ONE):
            continue
        main = next((node for node in working if hasattr(node.op, "weight")), working[0])
        stem = "L_" + re.sub(r"[^A-Za-z0-9]+", "_", main.name).strip("_")
        taken[stem] += 1
        # A stem never holds two underscores in a row, so numbered names cannot clash with others.
        symbol = sympy.Symbol(stem if taken[stem] == 1 else f"{stem}__{taken[stem]}", positive=True)
        name, op = (
            "+".join(dict.fromkeys(parts)) for parts in ([n.name for n in working], map(_kind, working))
        )
        decades = sensitivity[unit.output] * unit.bound.log10 if unit.bound.value not in (0, 1) else 0.0
        blocks[unit.output] = Block(name, op, symbol, unit.bound, decades)
    return blocks


def _kind(node: Node[Any]) -> str:
    return node.op.kind if isinstance(node.op, ops.Activation) else type(node.op).__name__


def _sensitivities(units: Sequence[Unit]) -> dict[int, float]:
    """∂ log(total)/∂ log(bound), by each unit's output."""
    reach = compose(units)
    sensitivity: dict[int, float] = defaultdict(float, {max(reach): 1.0})
    for unit in reversed(units):
        parts = [reach[source].log10 for source in unit.inputs]
        weights = [1.0 if part == max(parts) else 10 ** (unit.power * (part - max(parts))) for part in parts]
        for source, weight in zip(unit.inputs, weights, strict=True):
            sensitivity[source] += sensitivity[unit.output] * weight / sum(weights)
    return sensitivity
