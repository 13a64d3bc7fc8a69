"""Bounds from a node's box alone: past the lookback, and for a user's layer, whose rule gives no slope."""

from typing import Any

from torch import Tensor

from certgsvd.graph.graph import Node
from certgsvd.graph.ops import Custom
from certgsvd.lirpa.intervals import Enclosure
from certgsvd.lirpa.relaxations import Substitution
from certgsvd.lirpa.rows import Rows, dot
from certgsvd.lirpa.windows import Window
from certgsvd.rigor.rounding import TINY


def on_box(y: Enclosure, a: Tensor, rows: Rows, window: Window | None, rounding: float) -> Tensor:
    """Lower bounds on a·(value − reference) + |a|·slack."""
    middle, spread = (y.low + y.high) / 2 - y.reference, (y.high - y.low) / 2 + rounding * y.size + TINY
    offset, gap = rows.read(window, middle, spread - y.slack * (1 - rounding))
    return dot(a, offset) - dot(a.abs(), gap)


def by_range(node: Node[Custom], x: Enclosure, y: Enclosure, rounding: float, tunable: bool) -> Substitution:
    def substitute(a: Tensor, rows: Rows, window: Window | None, tuning: Tensor | None) -> Any:
        return (a.new_zeros(*a.shape[:2], x.low[0].numel()),), on_box(y, a, rows, window, rounding)

    return substitute
