"""Which entries of each earlier node a chunk of rows can touch (lemma `windows`).

A row is one linear function whose lower bound is sought. Its coefficients on a node are held for a part
of that node alone: a `Window` in a convolutional layer, the `Live` neurons of a dense one, or, as None, all.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Shape


@dataclass(frozen=True)
class Window:
    """All channels of a node that is read as (channels, *space), from `start` to `stop` along each axis."""

    channels: int
    space: Shape
    start: Shape
    stop: Shape

    @property
    def size(self) -> Shape:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))


@dataclass(frozen=True)
class Live:
    """For each sample, the entries at which the ReLU with this index is not proved to be 0."""

    relu: int


Part = Window | Live | None


@dataclass(frozen=True)
class Plan:
    """The way back from one node: that node and its ancestors, last first, each with its part.

    The way ends at the nodes up to `horizon`, whose boxes stand in for all that precedes them.
    `arriving` is, for each node, the part in which its coefficients reach its inputs.
    """

    parts: dict[int, Part]
    arriving: dict[int, Part]
    horizon: int


def plan_from(
    graph: Graph, target: int, horizon: int = 0, window: Window | None = None, sparse: Container[int] = ()
) -> Plan:
    """For rows within a window of the target. `sparse` are the ReLUs whose dead neurons are left out."""
    pending: dict[int, Part] = {target: window}
    parts, arriving = {}, {}
    while pending:
        node = graph.nodes[max(pending)]
        part = parts[node.index] = _kept(node, pending.pop(node.index))
        if node.index > horizon:
            earlier = arriving[node.index] = _before(node, part, sparse)
            for source in node.inputs:
                pending[source] = _hull(pending[source], earlier) if source in pending else earlier
    return Plan(parts, arriving, horizon)


def entries_of(node: Node[Any], part: Part) -> int:
    """The most coefficients that one row has in that part."""
    return part.channels * math.prod(part.size) if isinstance(part, Window) else node.size


def is_matrix(node: Node[Any]) -> bool:
    """Whether the node is one matrix times its whole input."""
    return isinstance(node.op, ops.Dense) and node.size == len(node.op.weight)


def _kept(node: Node[Any], part: Part) -> Part:
    op = node.op
    if isinstance(op, ops.Conv) and isinstance(part, Window):
        return part if not op.circular and node.shape == (1, part.channels, *part.space) else None
    entrywise = isinstance(op, ops.Input | ops.Reshape | ops.Affine | ops.Add | ops.Activation)
    return part if entrywise or (isinstance(part, Live) and is_matrix(node)) else None


def _before(node: Node[Any], part: Part, sparse: Container[int]) -> Part:
    op = node.op
    if is_matrix(node):
        return Live(node.inputs[0]) if node.inputs[0] in sparse else None
    if not (isinstance(op, ops.Conv) and isinstance(part, Window)):
        return part
    _, channels, *space = node.input_shapes[0]
    starts, stops = [], []
    for start, stop, step, taps, gap, before, length in zip(
        part.start, part.stop, op.stride, op.weight.shape[2:], op.dilation, op.padding, space, strict=True
    ):
        starts.append(min(max(start * step - before, 0), length - 1))
        stops.append(min(max((stop - 1) * step + (taps - 1) * gap + 1 - before, starts[-1] + 1), length))
    return Window(channels, tuple(space), tuple(starts), tuple(stops))


def _hull(a: Part, b: Part) -> Part:
    if isinstance(a, Window) and isinstance(b, Window) and a.space == b.space:
        return replace(a, start=tuple(map(min, a.start, b.start)), stop=tuple(map(max, a.stop, b.stop)))
    return a if a == b else None
