"""What a report shows of a Lipschitz certificate's blocks: only what follows from checked figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from certgsvd.analyses.lipschitz.formula import describe
from certgsvd.analyses.lipschitz.growth import Layer, growth
from certgsvd.core.certificate.schema import Figures
from certgsvd.storage.format1.details import BlockTable


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    bound: Decimal
    decades: float | None


@dataclass(frozen=True)
class Breakdown:
    """The blocks whose bound is not 1, costliest first; the block bound and its formula; the growth."""

    rows: Sequence[Row] = ()
    total: Decimal | None = None
    formula: str = ""
    growth: Sequence[Layer] = ()


def of_figures(figures: Figures) -> Breakdown:
    formula = describe(figures.blocks)
    rows = [Row(b.name, b.op, b.exact_bound.value, b.decades) for b in formula.blocks]
    return Breakdown(_costliest(rows), Decimal(figures.block_bound), str(formula), growth(figures.blocks))


def of_table(table: BlockTable) -> Breakdown:
    """Of a certificate in format 1."""
    rows = [
        Row(row.name, row.op, Decimal(row.bound), row.decades if table.complete else None)
        for row in filter(table.is_checked, table.rows)
    ]
    return Breakdown(_costliest(rows), Decimal(table.total) if table.complete else None)


def is_wired(figures: Figures) -> bool:
    """Whether each block reads only earlier ones, and has a bound for each input or for none."""
    return all(
        max(block.inputs) < place
        and len(block.bounds) in (0, len(block.inputs))
        and len(block.bounds) <= (3 if block.op == "attention" else 2)
        for place, block in enumerate(figures.blocks, 1)
    )


def _costliest(rows: Sequence[Row]) -> list[Row]:
    costly = [row for row in rows if row.bound != 1]
    return sorted(costly, key=lambda row: row.bound if row.decades is None else row.decades, reverse=True)
