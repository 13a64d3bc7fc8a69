"""Linear bounds for a user's layer. Its rule gives no slope, so they are constant."""

from typing import Any

from torch import Tensor

from certgsvd.graph.graph import Node
from certgsvd.graph.ops import Custom
from certgsvd.lirpa.intervals import Enclosure
from certgsvd.lirpa.relaxations import Substitution
from certgsvd.lirpa.rows import Rows, dot
from certgsvd.lirpa.windows import Window
from certgsvd.rigor.rounding import TINY


def by_range(node: Node[Custom], x: Enclosure, y: Enclosure, rounding: float, tunable: bool) -> Substitution:
    middle, spread = (y.low + y.high) / 2 - y.reference, (y.high - y.low) / 2 + rounding * y.size + TINY

    def substitute(a: Tensor, rows: Rows, window: Window | None, tuning: Tensor | None) -> Any:
        offset, gap = rows.read(window, middle, spread)
        return (a.new_zeros(*a.shape[:2], x.low[0].numel()),), dot(a, offset) - dot(a.abs(), gap)

    return substitute
