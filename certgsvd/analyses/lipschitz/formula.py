"""The block bound as a formula over named blocks, and what each block contributes to it.

All of it follows from the blocks' figures, so a report derives it without the model. A block's *place*
counts from 1, and place 0 is the input.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

from certgsvd.core.certificate.schema import BlockFigures
from certgsvd.core.rigor.scalar import UpperBound

# It takes a quarter of a second to import, and most commands write no formula.
if TYPE_CHECKING:
    import sympy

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
    symbol_name: str
    exact_bound: UpperBound
    decades: float

    @property
    def bound(self) -> float:
        return float(self.exact_bound)

    @property
    def symbol(self) -> "sympy.Symbol":
        import sympy

        return sympy.Symbol(self.symbol_name, positive=True)


@dataclass(frozen=True)
class Formula:
    """`expression` may use the symbols of `definitions`, and each definition those before it."""

    expression: "sympy.Expr"
    definitions: "dict[sympy.Symbol, sympy.Expr]"
    blocks: tuple[Block, ...]

    def __str__(self) -> str:
        defined = "; ".join(f"{symbol} = {value}" for symbol, value in self.definitions.items())
        return f"{self.expression}, where {defined}" if defined else str(self.expression)


def describe(figures: Sequence[BlockFigures]) -> Formula:
    """The formula of the blocks, which come each after those that it reads."""
    import sympy

    blocks, on_cut = named_blocks(figures), cuts(figures)
    readers = Counter(source for block in figures for source in block.inputs)
    factors: list[sympy.Expr] = []
    definitions: dict[sympy.Symbol, sympy.Expr] = {}
    # Each tensor's constant since the last cut, as a list of factors, so that long chains stay cheap.
    terms: list[list[sympy.Expr]] = [[]]
    for place, (block, own) in enumerate(zip(figures, blocks, strict=True), 1):
        term, power = list(terms[block.inputs[0]]), _power(block)
        if len(block.inputs) > 1:
            weights = [named.symbol for named in own] or [1] * len(block.inputs)
            parts = (sympy.Mul(weight, *terms[i]) for weight, i in zip(weights, block.inputs, strict=True))
            term = [sympy.root(sympy.Add(*(part**power for part in parts)), power)]
        elif block.bounds and Decimal(block.bounds[0]) != 1:
            term.append(own[0].symbol)
        if place in on_cut:
            factors, term = factors + term, []
        elif len(block.inputs) > 1 or (readers[place] > 1 and len(term) > 1):
            symbol = sympy.Symbol(f"T{len(definitions) + 1}", positive=True)
            definitions[symbol], term = sympy.Mul(*term), [symbol]
        terms.append(term)
    return Formula(sympy.Mul(*factors), definitions, tuple(named for own in blocks for named in own))


def cuts(figures: Sequence[BlockFigures]) -> set[int]:
    """The places of the blocks that every path from the input to the output goes through."""
    found, earliest = set(), len(figures)
    for place, block in reversed(list(enumerate(figures, 1))):
        if earliest >= place:
            found.add(place)
        earliest = min(earliest, *block.inputs)
    return found


def block_growth(figures: Sequence[BlockFigures]) -> list[float]:
    """log₁₀ of the block bound at each place."""
    growth = [0.0]
    for block in figures:
        parts = _parts(block, growth)
        growth.append(max(parts) + math.log10(sum(_shares(block, parts))) / _power(block))
    return growth


def _power(block: BlockFigures) -> int:
    return 2 if block.op == "Concat" else 1


def _parts(block: BlockFigures, growth: Sequence[float]) -> list[float]:
    """log₁₀ of what each input contributes."""
    weights = [UpperBound.of(bound).log10 for bound in block.bounds] or [0.0] * len(block.inputs)
    return [growth[source] + weight for source, weight in zip(block.inputs, weights, strict=True)]


def _shares(block: BlockFigures, parts: Sequence[float]) -> list[float]:
    """Each input's term in the block's sum, relative to the largest."""
    return [1.0 if part == max(parts) else 10 ** (_power(block) * (part - max(parts))) for part in parts]


def named_blocks(figures: Sequence[BlockFigures]) -> list[list[Block]]:
    """For each place: one block, none for a plain join or reshape, or one for each operand of a product."""
    taken, blocks = Counter[str](), []
    for block, sensitivities in zip(figures, _sensitivities(figures), strict=True):
        roles = ATTENTION_OPERANDS if block.op == "attention" else OPERANDS
        names = [f"{block.name} ({role})" for role in roles] if len(block.bounds) > 1 else [block.name]
        own = []
        for name, text, sensitivity in zip(names, block.bounds, sensitivities, strict=False):
            stem, bound = (
                "L_" + re.sub(r"[^A-Za-z0-9]+", "_", block.layer or name).strip("_"),
                UpperBound.of(text),
            )
            taken[stem] += 1
            # A stem never holds two underscores in a row, so numbered names cannot clash with others.
            symbol = stem if taken[stem] == 1 else f"{stem}__{taken[stem]}"
            decades = sensitivity * bound.log10 if bound.value not in (0, 1) else 0.0
            own.append(Block(name, block.op, symbol, bound, decades))
        blocks.append(own)
    return blocks


def _sensitivities(figures: Sequence[BlockFigures]) -> list[list[float]]:
    """For each block: ∂ log(total)/∂ log(what each of its inputs contributes)."""
    growth, found, through = block_growth(figures), [], [0.0] * len(figures) + [1.0]
    for place, block in reversed(list(enumerate(figures, 1))):
        shares = _shares(block, _parts(block, growth))
        found.append([through[place] * share / sum(shares) for share in shares])
        for source, sensitivity in zip(block.inputs, found[-1], strict=True):
            through[source] += sensitivity
    return found[::-1]
