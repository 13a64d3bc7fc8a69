"""Finds, for a stack of samples, the radius at which to try an anchored ellipsoid, and its multipliers."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import node_ranges
from certgsvd.core.ellipsoids.anchored import anchored_slopes
from certgsvd.core.ellipsoids.sectors import Sector, between_slopes
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk
from certgsvd.core.radii.query import Query
from certgsvd.core.rigor.ball import Ball
from certgsvd.search.crown import refining
from certgsvd.search.ellipsoids.ascent import Multipliers, backward, widened
from certgsvd.search.ellipsoids.stacked import StackedAscent
from certgsvd.search.folding import with_fewest_inputs
from certgsvd.search.radii.best import BestRadii

COLUMNS, RIVALS = 9, 3
STEPS, LAST_STEPS = 8, 24
AIMS = 3
# Multipliers at the very edge give the best margin but inflate the ranges, which the search takes as fixed.
WIDENING = 0.003
# Far more than a Lipschitz bound wants, so that the multipliers also serve the rivals that are not aimed at.
NOISE = 0.03
# A stack's columns hold about so many entries at the widest node.
STACK_ENTRIES = 2**18
EXCESS_STEPS = 24


@dataclass(frozen=True)
class Target:
    """A sample of `best`, and what its next pass starts from.

    `known` (rivals) are radii that are proved already. The pass aims at the `rivals` that seem closest.
    `reaches` are as in `Anchored`. A pass should fall short of its search by the logarithm `shortfall`.
    """

    sample: int
    known: Tensor
    radius: float
    rivals: Tensor
    reaches: dict[str, Tensor]
    shortfall: float = 0.0


def stack_size(graph: Graph) -> int:
    """How many samples to search at once. Only activations' sectors are narrowed for each of a stack."""
    nodes = [graph.nodes[index] for index in graph.nonlinear]
    if not all(isinstance(node.op, ops.Activation) for node in nodes):
        return 1
    return max(STACK_ENTRIES // (COLUMNS * max(node.size for node in nodes)), 1)


@dataclass(frozen=True)
class Moves:
    """For each activation's key: its input at a stack of anchors, and how far down and up that goes per unit
    of radius. A range is taken to grow in proportion to the radius, as an ellipsoid's does.
    """

    nodes: dict[str, tuple[Node[ops.Activation], Tensor, Tensor, Tensor]]

    @staticmethod
    def of(query: Query, x: Tensor, radii: Tensor, reaches: dict[str, Tensor]) -> "Moves":
        graph, nodes = query.graph, {}
        ranges = node_ranges(query.problem(x, radii), refining.within_budget(graph))
        values = {node.index: value for node, value in walk(graph, VALUE_RULES, x)}
        for node in (node for node in graph.nodes if isinstance(node.op, ops.Activation)):
            key, anchor = str(node.index), values[node.inputs[0]]
            reach = reaches[key].view(-1, *node.shape) if key in reaches else anchor.new_full((), math.inf)
            down, up = (
                ((end - anchor).abs() / per_sample(radii, anchor)).fmin(reach)
                for end in ranges[node.inputs[0]]
            )
            nodes[key] = node, anchor, down, up
        return Moves(nodes)

    def narrowed(self, relaxed: Graph, radii: Tensor) -> Graph:
        """The stack of relaxed graphs, with about the sectors that `Anchored` would give each sample."""

        def stacked(sector: Sector) -> Sector:
            groups = (len(radii), *sector.groups)
            if sector.key not in self.nodes:
                return replace(sector, groups=groups)
            node, anchor, down, up = self.nodes[sector.key]
            box = anchor - down * per_sample(radii, anchor), anchor + up * per_sample(radii, anchor)
            return between_slopes(sector.key, groups, *anchored_slopes(node, Ball.exact(anchor), box))

        nodes = (node if node.is_linear else replace(node, op=stacked(node.op)) for node in relaxed.nodes[1:])
        return replace(relaxed, nodes=(relaxed.input, *nodes))


def first_targets(
    best: BestRadii, relaxed: Graph, samples: Tensor, known: Tensor, radii: Tensor, reaches: dict[str, Tensor]
) -> list[Target]:
    """For a stack of samples, of which only the first layer's `reaches` are known."""
    graph = Moves.of(best.query, best.x[samples], radii, reaches).narrowed(with_fewest_inputs(relaxed), radii)
    orders = _closest_first(graph, best.specs[samples] / best.room[samples, :, None])
    starts = zip(samples.tolist(), known, radii.tolist(), orders[:, :RIVALS], strict=True)
    return [Target(*start, reaches) for start in starts]


def _closest_first(graph: Graph, readouts: Tensor) -> Tensor:
    """Each sample's rivals by their slope with every sector at its centre, if all sectors have one."""
    if any(node.op.center is None for node in graph.nodes[1:] if not node.is_linear):
        return readouts.norm(dim=2).argsort(descending=True)
    rows = readouts.transpose(0, 1).reshape(-1, *graph.output.shape)
    slopes = backward(
        graph, rows, lambda node, v: (node.op.center * v.unflatten(0, (-1, len(readouts)))).flatten(0, 1)
    )
    return slopes.flatten(1).norm(dim=1).view(-1, len(readouts)).T.argsort(descending=True)


def aimed(
    best: BestRadii, relaxed: Graph, targets: Sequence[Target], seed: int
) -> Iterator[tuple[Target, Multipliers, float]]:
    """Each target at the radius that should just use its margins up, with its multipliers and its gain."""
    relaxed, x = with_fewest_inputs(relaxed), best.x[[target.sample for target in targets]]
    reaches = {key: torch.stack([target.reaches[key] for target in targets]) for key in targets[0].reaches}
    logs, shortfalls = x.new_tensor([(math.log(own.radius), own.shortfall) for own in targets]).T
    readouts = [
        best.specs[own.sample, own.rivals] / best.room[own.sample, own.rivals, None] for own in targets
    ]
    ranges = Moves.of(best.query, x, logs.exp(), reaches)
    graph = ranges.narrowed(relaxed, logs.exp())
    ascent = StackedAscent(graph, torch.stack(readouts, 1), COLUMNS, seed)
    ascent.noise, powers, moves, before = NOISE, torch.full_like(logs, 2.0), torch.zeros_like(logs), logs
    for _ in range(AIMS):
        for _ in range(STEPS):
            ascent.step()
        used = logs + ascent.gains.log() + shortfalls
        powers = torch.where(moves == 0, powers, ((used - before) / moves).clamp(1, 16))
        moves, before = (-used / powers).where(used.isfinite() & (used.abs() > 2 * WIDENING), 0), used
        if moves.any():
            logs = logs + moves
            ascent.graph = ranges.narrowed(relaxed, logs.exp()).to(dtype=torch.float32)
    for _ in range(LAST_STEPS):
        ascent.step()
    figures = torch.stack([logs.exp(), ascent.gains, ascent.excesses(EXCESS_STEPS)], 1).tolist()
    for target, found, (radius, gain, excess) in zip(
        targets, ascent.each(ascent.ratios()), figures, strict=True
    ):
        if 0 < gain * radius < math.inf:
            with contextlib.suppress(ProofFailure):
                yield replace(target, radius=radius), widened(graph, found, excess + WIDENING), gain
