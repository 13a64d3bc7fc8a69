"""The block bound as a formula over named blocks, and what each block contributes to it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.lipschitz.blocks import Unit, compose
from certgsvd.core.rigor.scalar import ONE, UpperBound

OPERANDS = ("left", "right")
ATTENTION_OPERANDS = ("queries", "keys", "values")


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
        own, term = blocks[unit.output], list(terms[unit.inputs[0]])
        if len(unit.inputs) > 1:
            weights = [block.symbol for block in own] or [1] * len(unit.inputs)
            parts = (sympy.Mul(weight, *terms[i]) for weight, i in zip(weights, unit.inputs, strict=True))
            term = [sympy.root(sympy.Add(*(part**unit.power for part in parts)), unit.power)]
        elif unit.bound != ONE:
            term.append(own[0].symbol)
        if unit.output in cuts:
            factors, term = factors + term, []
        elif len(unit.inputs) > 1 or (len(graph.consumers[unit.output]) > 1 and len(term) > 1):
            symbol = sympy.Symbol(f"T{len(definitions) + 1}", positive=True)
            definitions[symbol], term = sympy.Mul(*term), [symbol]
        terms[unit.output] = term
    return Formula(sympy.Mul(*factors), definitions, tuple(block for own in blocks.values() for block in own))


def _blocks(units: Sequence[Unit]) -> dict[int, list[Block]]:
    """By each unit's output: one block, none for a plain join or reshape, or one for each weight."""
    sensitivities, taken = _sensitivities(units), Counter[str]()

    def block(name: str, op: str, stem: str, bound: UpperBound, sensitivity: float) -> Block:
        stem = "L_" + re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
        taken[stem] += 1
        # A stem never holds two underscores in a row, so numbered names cannot clash with others.
        symbol = sympy.Symbol(stem if taken[stem] == 1 else f"{stem}__{taken[stem]}", positive=True)
        return Block(name, op, symbol, bound, sensitivity * bound.log10 if bound.value not in (0, 1) else 0.0)

    blocks: dict[int, list[Block]] = {unit.output: [] for unit in units}
    for unit in units:
        working = [node for node in unit.nodes if not isinstance(node.op, ops.Reshape)]
        if unit.weights:
            op, roles = (
                (_kind(working[0]), OPERANDS) if len(working) == 1 else ("attention", ATTENTION_OPERANDS)
            )
            for role, weight, sensitivity in zip(
                roles, unit.weights, sensitivities[unit.output], strict=True
            ):
                name = f"{working[-1].name} ({role})"
                blocks[unit.output].append(block(name, op, name, weight, sensitivity))
        elif working and len(unit.inputs) == 1:
            main = next((node for node in working if hasattr(node.op, "weight")), working[0])
            name, op = (
                "+".join(dict.fromkeys(parts)) for parts in ([n.name for n in working], map(_kind, working))
            )
            blocks[unit.output].append(block(name, op, main.name, unit.bound, *sensitivities[unit.output]))
    return blocks


def _kind(node: Node[Any]) -> str:
    return node.op.kind if isinstance(node.op, ops.Activation) else type(node.op).__name__


def _sensitivities(units: Sequence[Unit]) -> dict[int, list[float]]:
    """By each unit's output: ∂ log(total)/∂ log(what each of its inputs contributes)."""
    reach, found = compose(units), {}
    through: dict[int, float] = defaultdict(float, {max(reach): 1.0})
    for unit in reversed(units):
        parts = [part.log10 for part in unit.parts(reach)]
        shares = [1.0 if part == max(parts) else 10 ** (unit.power * (part - max(parts))) for part in parts]
        found[unit.output] = [through[unit.output] * share / sum(shares) for share in shares]
        for source, sensitivity in zip(unit.inputs, found[unit.output], strict=True):
            through[source] += sensitivity
    return found
