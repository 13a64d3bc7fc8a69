"""Which ranges release 0.2.0 refined. Its slopes and multipliers fit those, so tune nothing here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.intervals import first_layer_norms
from certgsvd.core.crown.refinement import Choose, Refiner, horizon_of, row_groups
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Shape
from certgsvd.search.crown.refining import fan_in, unsettled

# The multiply-adds for one sample of a radius, and for a whole domain.
SAMPLE_WORK, DOMAIN_WORK = 2e10, 5e10
ENTRY_COST, DENSE_FROM = 16, 0.6


def released_refiner(graph: Graph, work: float, lookback: int | None) -> Refiner:
    first_layer, counts = first_layer_norms(graph), row_groups(graph)

    def for_samples(samples: slice) -> Choose:
        left: Any = work

        def choose(state: State, node: Node[Any], projections: bool) -> Iterator[Tensor]:
            nonlocal left
            exact = node.index in first_layer and not (
                state.region.norm == 2 and state.region.domain.is_bounded
            )
            if not projections and (exact or isinstance(node.op, ops.Activation | ops.MaxPool)):
                return
            target = node.inputs[0] if projections else node.index
            cost = _row_cost(graph, target, not projections, horizon_of(graph, target, lookback))
            left = left + torch.zeros_like(state.region.radii)
            for turn in range(1 if projections else 2):
                if projections:
                    wanted = left.new_ones(len(left), counts[node.index, True], dtype=torch.bool)
                else:
                    x = state.known[node.index]
                    lower = (x.reference.reshape(len(left), -1) > 0) ^ bool(turn)
                    wanted = torch.cat([lower, ~lower], 1) & unsettled(graph, node, x).repeat(1, 2)
                wanted &= wanted.cumsum(1) <= left[:, None] / cost
                left = left - wanted.sum(1) * cost
                if not projections:
                    either = wanted.view(len(left), 2, -1).any(1)
                    wanted = torch.cat([either & (turn == 0), either & (turn == 1)], 1)
                yield wanted

        return choose

    return Refiner(for_samples, lookback)


@dataclass(frozen=True)
class _Field:
    """The receptive field of a row at position p: `size` positions from p·scale + shift, padding included."""

    channels: int
    space: Shape
    size: Shape
    scale: Shape
    shift: Shape

    @property
    def entries(self) -> int:
        return self.channels * math.prod(self.size)


def _row_cost(graph: Graph, target: int, one_hot: bool, horizon: int) -> float:
    shape, start = graph.nodes[target].shape, None
    if one_hot and (rank := len(shape) - 2) > 0 and shape[0] == 1:
        start = _Field(shape[1], shape[2:], (1,) * rank, (1,) * rank, (0,) * rank)
    pending, cost = {target: start}, 0.0
    while pending:
        node = graph.nodes[max(pending)]
        own = _kept(node, pending.pop(node.index))
        earlier = _before(node, own) if own and isinstance(node.op, ops.Conv) else own
        for source in node.inputs if node.index > horizon else ():
            pending[source] = _hull(pending[source], earlier) if source in pending else earlier
        cost += (own.entries if own else node.size) * (fan_in(node) + ENTRY_COST)
    return cost


def _kept(node: Node[Any], own: _Field | None) -> _Field | None:
    if own is None or own.entries > DENSE_FROM * node.size:
        return None
    if isinstance(node.op, ops.Conv):
        return own if not node.op.circular and node.shape == (1, own.channels, *own.space) else None
    return (
        own if isinstance(node.op, ops.Input | ops.Reshape | ops.Affine | ops.Add | ops.Activation) else None
    )


def _before(node: Node[ops.Conv], own: _Field) -> _Field:
    op, (_, channels, *space) = node.op, node.input_shapes[0]
    axes = zip(own.size, op.stride, op.weight.shape[2:], op.dilation, strict=True)
    return _Field(
        channels,
        tuple(space),
        tuple((size - 1) * step + (taps - 1) * gap + 1 for size, step, taps, gap in axes),
        tuple(scale * step for scale, step in zip(own.scale, op.stride, strict=True)),
        tuple(at * step - pad for at, step, pad in zip(own.shift, op.stride, op.padding, strict=True)),
    )


def _hull(a: _Field | None, b: _Field | None) -> _Field | None:
    if a is None or b is None or (a.space, a.scale) != (b.space, b.scale):
        return None
    shift = tuple(map(min, a.shift, b.shift))
    ends = zip(a.shift, a.size, b.shift, b.size, shift, strict=True)
    return replace(a, shift=shift, size=tuple(max(p + m, q + n) - at for p, m, q, n, at in ends))
