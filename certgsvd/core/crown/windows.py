"""Receptive fields: which entries of each earlier node one row of coefficients can touch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Shape

# Looking entries up costs more than skipping them saves, once a window covers this share of a node.
DENSE_FROM = 0.6

# One entry's passes through memory cost about as much as this many multiply-adds.
ENTRY_COST = 16


@dataclass(frozen=True)
class Window:
    """All channels of a node read as (channels, *space), at `size` positions along each axis.

    For a row that bounds an entry at position p, they start at p·scale + shift. Positions outside
    the space are padding, and their coefficients are 0.
    """

    channels: int
    space: Shape
    size: Shape
    scale: Shape
    shift: Shape

    @property
    def entries(self) -> int:
        return self.channels * math.prod(self.size)


@dataclass(frozen=True)
class Plan:
    """The way back from one node: its ancestors, last first, each with its window or None for all of it.

    `cost` is about the multiply-adds for one row, and `width` the most entries that one row holds.
    The way ends at the nodes up to `horizon`, whose boxes stand in for all that precedes them.
    """

    windows: dict[int, Window | None]
    cost: float
    width: int
    horizon: int


def plan_from(graph: Graph, target: int, one_hot: bool, horizon: int = 0) -> Plan:
    """`one_hot` says that each row bounds one entry of the target (lemma `windows`)."""
    shape = graph.nodes[target].shape
    rank, start = len(shape) - 2, None
    if one_hot and rank > 0 and shape[0] == 1:
        start = Window(shape[1], shape[2:], (1,) * rank, (1,) * rank, (0,) * rank)
    pending, windows, cost, width = {target: start}, {}, 0.0, 1
    while pending:
        node = graph.nodes[max(pending)]
        window = windows[node.index] = _kept(node, pending.pop(node.index))
        earlier = window_before(node, window)
        for source in node.inputs if node.index > horizon else ():
            pending[source] = _hull(pending[source], earlier) if source in pending else earlier
        entries = node.size if window is None else window.entries
        cost += entries * (_fan_in(node) + ENTRY_COST)
        held = sum(graph.nodes[i].size if w is None else w.entries for i, w in pending.items())
        width = max(width, entries, held)
    return Plan(windows, cost, width, horizon)


def range_plan(graph: Graph, target: int, one_hot: bool) -> Plan:
    """The way back from an inner node, within the graph's lookback."""
    return plan_from(graph, target, one_hot, graph.horizon(target))


def window_before(node: Node[Any], window: Window | None) -> Window | None:
    """The window on the node's inputs that the node's own window reads."""
    op = node.op
    if window is None or not isinstance(op, ops.Conv):
        return window
    axes = zip(window.size, op.stride, op.weight.shape[2:], op.dilation, strict=True)
    return Window(
        node.input_shapes[0][1],
        node.input_shapes[0][2:],
        tuple((size - 1) * step + (taps - 1) * gap + 1 for size, step, taps, gap in axes),
        tuple(scale * step for scale, step in zip(window.scale, op.stride, strict=True)),
        tuple(at * step - pad for at, step, pad in zip(window.shift, op.stride, op.padding, strict=True)),
    )


def _kept(node: Node[Any], window: Window | None) -> Window | None:
    if window is None or window.entries > DENSE_FROM * node.size:
        return None
    if isinstance(node.op, ops.Conv):
        return window if not node.op.circular and node.shape == (1, window.channels, *window.space) else None
    entrywise = isinstance(node.op, ops.Input | ops.Reshape | ops.Affine | ops.Add | ops.Activation)
    return window if entrywise else None


def _hull(a: Window | None, b: Window | None) -> Window | None:
    if a is None or b is None or (a.space, a.scale) != (b.space, b.scale):
        return None
    shift = tuple(map(min, a.shift, b.shift))
    ends = zip(a.shift, a.size, b.shift, b.size, shift, strict=True)
    return replace(a, shift=shift, size=tuple(max(p + m, q + n) - at for p, m, q, n, at in ends))


def _fan_in(node: Node[Any]) -> int:
    if isinstance(node.op, ops.MatMul):
        return 2 * node.input_shapes[0][-1]
    weighted = isinstance(node.op, ops.Dense | ops.Conv | ops.ConvTranspose)
    return node.op.weight[0].numel() if weighted else 0
