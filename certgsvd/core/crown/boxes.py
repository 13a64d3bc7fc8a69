"""Bounds from a node's box alone: past the lookback, for a user's layer, and for a range's multiplier."""

from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.relaxations import Substitution
from certgsvd.core.crown.rows import Rows, dot
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph.graph import Node
from certgsvd.core.graph.ops import Custom
from certgsvd.core.rigor.rounding import TINY


def on_box(y: Enclosure, a: Tensor, rows: Rows, part: Part, rounding: float) -> Tensor:
    """Lower bounds on a·(value − reference) + |a|·allowance."""
    middle, spread = (y.low + y.high) / 2 - y.reference, (y.high - y.low) / 2 + rounding * y.size + TINY
    offset, gap = rows.read(part, middle, spread - y.allowance * (1 - rounding))
    return dot(a, offset) - dot(a.abs(), gap)


def of_constraint(y: Enclosure, m: Tensor, rows: Rows, part: Part, rounding: float) -> Tensor:
    """Lower bounds on −m·(value − reference) − |m|·allowance (lemma `range-multipliers`)."""
    pad = y.allowance * (1 + rounding) + rounding * y.size + TINY
    below, above = rows.read(part, y.reference - y.low + pad, y.high - y.reference + pad)
    return -torch.where(m == 0, 0, m.abs() * torch.where(m > 0, above, below)).sum(2)


def by_range(node: Node[Custom], x: Enclosure, y: Enclosure, rounding: float, tunable: bool) -> Substitution:
    def substitute(a: Tensor, rows: Rows, part: Part, tuning: Tensor | None) -> Any:
        return (a.new_zeros(*a.shape[:2], x.low[0].numel()),), on_box(y, a, rows, part, rounding)

    return substitute
