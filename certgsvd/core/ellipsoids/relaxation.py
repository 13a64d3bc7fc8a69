"""A stretch of the graph with every nonlinear node replaced by its sector (lemma `sector-relaxation`)."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from certgsvd.core.ellipsoids.anchored import slopes_within
from certgsvd.core.ellipsoids.centring import CENTRED_RULES
from certgsvd.core.ellipsoids.embedding import crop, embed
from certgsvd.core.ellipsoids.sectors import Builder, Sector, between_slopes, scaling
from certgsvd.core.ellipsoids.stages import Stage, schedule
from certgsvd.core.graph import ops
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.lipschitz.pins import spreading
from certgsvd.core.lipschitz.products import spectral_norms
from certgsvd.core.lipschitz.rules import (
    BLOCK_RULES,
    Ranges,
    feeds_max_pool,
    normalize_gains,
    steepest,
)
from certgsvd.core.rigor.ball import Ball


@dataclass(frozen=True)
class Section:
    """The nodes between cuts: in frequency form from `start` to `handover`, then dense to `stop`."""

    start: int
    handover: int
    stop: int


@dataclass(frozen=True)
class Relaxation:
    """`graph` can produce every Δ that the section can. Up to `handover` it lies on circular grids."""

    graph: Graph
    handover: int
    # For each node of the dense part, the index of the node in `graph` that stands for it.
    placed: dict[int, int]
    # The nodes whose sectors lie around their Jacobians.
    centred: frozenset[int] = frozenset()

    @cached_property
    def frequency_stages(self) -> list[Stage]:
        return schedule(self.graph, 0, self.handover, on_grids=True) if self.handover else []

    @cached_property
    def dense_stages(self) -> list[Stage]:
        last = self.graph.output.index
        return schedule(self.graph, self.handover, last) if self.handover < last or not last else []

    def largest_matrix(self, unfactored: bool = False) -> float:
        """The most entries that a pass holds in one matrix. `unfactored`, it starts from a full matrix."""
        largest = 0.0
        for stage in self.frequency_stages:
            for live in (stage.before, stage.after) if stage.sector else (stage.after,):
                largest = max(
                    largest, (math.prod(live[0].shape[2:]) + 4) * sum(n.shape[1] for n in live) ** 2
                )
        full = unfactored
        for stage in self.dense_stages:
            sources, outputs = (sum(node.size for node in live) for live in (stage.sources, stage.after))
            fresh, sector = stage.sources[-1].size, stage.sector
            restarts = sector.op.center is None and len(stage.sources) == 1 if sector else not full
            largest = max(largest, stage.operand.size**2 if full and sector else 0)
            largest = max(largest, sources**2 if full and not restarts else 2 * fresh * outputs)
            full = not restarts or fresh >= outputs or bool(self.handover and not sector)
            largest = max(largest, outputs**2 * full)
        return largest


def relax(graph: Graph, section: Section, ranges: Ranges, centred: Collection[int] = ()) -> Relaxation:
    """The section as a graph of linear nodes and sectors, which hold for values within `ranges`.

    In its dense part, the sectors of the `centred` nodes lie around their Jacobians.
    """
    if section.start < section.handover:
        builder = embed(graph, section.start, section.handover, ranges)
    else:
        builder = _from_moving(graph.nodes[section.start], graph.device)
    handover = builder.nodes[-1].index if section.start < section.handover else 0
    if handover and section.handover < section.stop:
        crop(builder, graph.nodes[section.handover])
    relaxed = {section.handover: builder.nodes[-1]}
    for node in graph.nodes[section.handover + 1 : section.stop + 1]:
        inputs, box = [relaxed[source] for source in node.inputs], ranges.get(node.inputs[0])
        if node.is_linear:
            relaxed[node.index] = builder.add(node.name, node.op, inputs, node.shape)
        elif feeds_max_pool(graph, node) and node.index < section.stop:
            relaxed[node.index] = builder.add(node.name, scaling(steepest(node, box)), inputs, node.shape)
        else:
            relaxed[node.index] = relax_node(builder, node, ranges, inputs, node.index in centred)
    placed = {index: node.index for index, node in relaxed.items()}
    return Relaxation(builder.finish(), handover, placed, centred_in(graph, [section], centred))


def relax_node(
    builder: Builder, node: Node[Any], ranges: Ranges, inputs: Sequence[Node[Any]], centred: bool
) -> Node[Any]:
    """Add what stands for a nonlinear node, and return the last of it."""
    if not centred:
        return rule_for(node, SECTOR_RULES)(builder, node, ranges, *inputs)
    boxes = [Ball.between(*(end.to(builder.device) for end in box)) for box in _factor_boxes(node, ranges)]
    return rule_for(node, CENTRED_RULES)(builder, node, boxes, inputs)


def centred_in(graph: Graph, sections: Collection[Section], centred: Collection[int]) -> frozenset[int]:
    """Those of the nodes that have a centred rule, and lie in the dense part of a section."""
    dense = (node for own in sections for node in graph.nodes[own.handover + 1 : own.stop + 1])
    return frozenset(node.index for node in dense if node.index in centred and type(node.op) in CENTRED_RULES)


def _from_moving(start: Node[Any], device: torch.device) -> Builder:
    """A relaxed graph whose input is the entries of that node that can move (lemma `pinned-inputs`)."""
    builder = Builder(start.shape if start.moving is None else (len(start.moving),), device)
    if start.moving is not None:
        _spread(builder, start, builder.nodes[0])
    return builder


def _spread(builder: Builder, node: Node[Any], x: Node[Any]) -> Node[Any]:
    """From the node's moving entries to all."""
    op = ops.Reshape() if node.moving is None else spreading(node.moving, node.shape)
    return builder.add(node.name, op, [x], node.shape)


def _activation(builder: Builder, node: Node[ops.Activation], ranges: Ranges, x: Node[Any]) -> Node[Any]:
    key, slopes = str(node.index), slopes_within(ranges, node)
    if node.moving is None:
        return builder.add(node.name, between_slopes(key, node.shape, *slopes), [x], node.shape)
    x = builder.add(node.name, ops.Gather(node.moving), [x], (len(node.moving),))
    least, most = (end.to(builder.device).expand(node.shape).flatten()[node.moving] for end in slopes)
    return _spread(
        builder, node, builder.add(node.name, between_slopes(key, x.shape, least, most), [x], x.shape)
    )


def _max_pool(builder: Builder, node: Node[ops.MaxPool], ranges: Ranges, x: Node[Any]) -> Node[Any]:
    ordered = node.op.windows.sort(1).values
    repeated = F.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
    positions = torch.arange(x.size, device=ordered.device).view(*x.shape[:2], -1)
    index = torch.where(repeated, -1, positions[..., ordered])
    index = index if node.moving is None else index.flatten(0, -2)[node.moving]
    windows = builder.add(node.name, ops.Gather(index), [x], tuple(index.shape))
    groups = (*index.shape[:-1], 1)
    sector = Sector(str(node.index), groups, None, torch.ones((), dtype=torch.float64))
    return _spread(builder, node, builder.add(node.name, sector, [windows], groups))


def _normalize(builder: Builder, node: Node[ops.Normalize], ranges: Ranges, x: Node[Any]) -> Node[Any]:
    sector = Sector(
        str(node.index), (*node.shape[:-1], 1), None, normalize_gains(node, ranges.get(node.inputs[0]))
    )
    return builder.add(node.name, sector, [x], node.shape)


def _softmax(builder: Builder, node: Node[ops.Softmax], ranges: Ranges, x: Node[Any]) -> Node[Any]:
    groups = tuple(1 if axis == node.op.axis else length for axis, length in enumerate(node.shape))
    bound = BLOCK_RULES[ops.Softmax].bound
    assert bound is not None
    radius = torch.tensor(float(bound(node, None)), dtype=torch.float64)
    return builder.add(node.name, Sector(str(node.index), groups, None, radius), [x], node.shape)


def _length(builder: Builder, node: Node[ops.Length], ranges: Ranges, x: Node[Any]) -> Node[Any]:
    sector = Sector(str(node.index), node.shape, None, torch.ones((), dtype=torch.float64))
    return builder.add(node.name, sector, [x], node.shape)


def _custom(builder: Builder, node: Node[ops.Custom], ranges: Ranges, x: Node[Any]) -> Node[Any]:
    sector = Sector(str(node.index), (1,), None, torch.tensor(node.op.lipschitz, dtype=torch.float64))
    flat = builder.add(node.name, ops.Reshape(), [x], (x.size,))
    moved = builder.add(node.name, sector, [flat], (node.size,))
    return builder.add(node.name, ops.Reshape(), [moved], node.shape)


def _factor_boxes(node: Node[Any], ranges: Ranges) -> list[Interval]:
    """Infinite where nothing is known, which the checking pass then refuses."""
    far = [torch.full(shape, math.inf, dtype=torch.float64) for shape in node.input_shapes]
    return [ranges.get(source, (-end, end)) for source, end in zip(node.inputs, far, strict=True)]


def _summed(
    builder: Builder, node: Node[Any], sectors: list[Sector], inputs: Sequence[Node[Any]]
) -> Node[Any]:
    terms = [
        builder.add(node.name, sector, [x], node.shape) for sector, x in zip(sectors, inputs, strict=True)
    ]
    return builder.add(node.name, ops.Add(), terms, node.shape)


def _multiply(builder: Builder, node: Node[ops.Multiply], ranges: Ranges, *inputs: Node[Any]) -> Node[Any]:
    """Each factor's slopes are the other's values (lemma `product`)."""
    others = reversed(_factor_boxes(node, ranges))
    sectors = [between_slopes(f"{node.index}.{side}", node.shape, *box) for side, box in enumerate(others)]
    return _summed(builder, node, sectors, inputs)


def _matmul(builder: Builder, node: Node[ops.MatMul], ranges: Ranges, *inputs: Node[Any]) -> Node[Any]:
    """Each row of the left factor meets the whole right one, and each column of the right the whole left."""
    *leading, rows, columns = node.shape
    left, right = (
        spectral_norms(torch.maximum(-low, high))[..., None, None]
        for low, high in _factor_boxes(node, ranges)
    )
    sectors = [
        Sector(f"{node.index}.0", (*leading, rows, 1), None, right),
        Sector(f"{node.index}.1", (*leading, 1, columns), None, left),
    ]
    return _summed(builder, node, sectors, inputs)


SECTOR_RULES: dict[type, Callable[..., Node[Any]]] = {
    ops.Activation: _activation,
    ops.MaxPool: _max_pool,
    ops.Normalize: _normalize,
    ops.Softmax: _softmax,
    ops.Length: _length,
    ops.Custom: _custom,
    ops.Multiply: _multiply,
    ops.MatMul: _matmul,
}
