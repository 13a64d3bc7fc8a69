"""L2 radii from an ellipsoid over the pairs (x, x₀) alone (lemma `anchored-radius`)."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import node_ranges
from certgsvd.core.crown.refinement import Refiner
from certgsvd.core.ellipsoids import dense, steps
from certgsvd.core.ellipsoids.anchored import anchored_slopes
from certgsvd.core.ellipsoids.check import Proposals, advance
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.ellipsoids.sectors import Sector, between_slopes
from certgsvd.core.ellipsoids.stages import Stage
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import Node, walk
from certgsvd.core.lipschitz.chains import MOST_ENTRIES
from certgsvd.core.lipschitz.rules import feeds_max_pool
from certgsvd.core.radii.query import Query
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.definite import add_to_diagonal_, diagonal
from certgsvd.core.rigor.rounding import down, inflate, up


class Anchored:
    """The relaxation of one sample x₀ on the ball of one radius.

    Execution errors do not shrink with the radius, so it proves radii down to `least_share` of its own.
    """

    def __init__(self, query: Query, x: Tensor, radius: float, refiner: Refiner, least_share: float) -> None:
        graph = query.graph
        if query.norm != 2 or not 0 < least_share <= 1:
            raise ProofFailure("an ellipsoid proves L2 radii only, down to a share in (0, 1] of its own")
        if relax(graph, Section(0, 0, graph.output.index), {}).largest_matrix(unfactored=True) > MOST_ENTRIES:
            raise ProofFailure("the model is too large for an anchored ellipsoid")
        self.query, self.radius, self.least_radius = query, radius, least_share * radius * query.rounds
        self.ranges = node_ranges(query.problem(x[None], x.new_tensor([radius])), refiner)
        self.boxes = {index: (low[0], high[0]) for index, (low, high) in self.ranges.items()}
        self.anchors = {node.index: ball for node, ball in walk(graph, ENCLOSURE_RULES, Ball.exact(x[None]))}
        self.relaxation = relax(graph, Section(0, 0, graph.output.index), self.boxes)
        # What a pass leaves for the search: how far each sector's input moves per unit of radius,
        # and the radii that would hold if the slopes held at any radius.
        self.reaches: dict[str, Tensor] = {}
        self.promised = x.new_zeros(0)

    def sector(self, sector: Sector, reach: Tensor | None) -> Sector:
        """The sector narrowed to secants from the anchor, if its input moves by at most reach·radius."""
        node = self.query.graph.nodes[int(sector.key.partition(".")[0])]
        if not isinstance(node.op, ops.Activation):
            return sector
        anchor, (low, high) = (
            self.anchors[node.inputs[0]].rearranged(lambda t: t[0]),
            self.boxes[node.inputs[0]],
        )
        if reach is not None:
            moved = up(reach.view(node.shape) * self.radius)
            low, high = low.fmax(down(anchor.low - moved)), high.fmin(up(anchor.high + moved))
        return between_slopes(sector.key, sector.groups, *anchored_slopes(node, anchor, (low, high)))

    def first_matrix(self) -> Tensor:
        """M after the first stage. Samples share it, unless that stage holds an activation's steepness."""
        graph, shared = self.query.graph, self.query.shared
        if "first matrix" not in shared or any(feeds_max_pool(graph, node) for node in graph.nodes):
            variances = self.anchors[0].mid.new_ones(graph.input.size)
            shared["first matrix"] = dense.as_matrix(
                dense.from_diagonal(self.relaxation.dense_stages[0], variances)
            )
        return shared["first matrix"]

    def radii(self, specs: Tensor, least: Tensor, proposals: Proposals) -> Tensor:
        """For each margin, a radius up to this one on which it exceeds `least`.

        A proposal is multipliers times sector radii.
        """
        first, *others = self.relaxation.dense_stages
        errors = self._errors()
        matrix, growth = self._with_errors(self.first_matrix().clone(), 1.0, first, errors)
        for stage in others:
            node: Any = stage.sector
            variances = diagonal(matrix)[stage.positions([stage.operand], dense.width, matrix.device)]
            self.reaches[node.op.key] = steps.lengths(up(variances * growth))
            stage = replace(stage, sector=replace(node, op=self.sector(node.op, self.reaches[node.op.key])))
            state: dense.Ellipsoid = matrix
            state = advance(dense.advance, state, stage, lambda sector: _divided(sector, proposals(sector)))
            matrix, growth = self._with_errors(dense.as_matrix(state), growth, stage, errors)
        rows = Ball.exact(specs)
        squares = ((rows @ Ball.exact(matrix)) * rows).sum(1).high
        logits = self.anchors[self.query.graph.output.index].rearranged(lambda t: t.reshape(-1, 1))
        room = down((rows @ logits).low[:, 0] - least)
        self.promised = radii = down(room / steps.lengths(up(squares * growth)))
        return torch.where(radii >= self.least_radius, radii.clamp(max=self.radius), 0)

    def _errors(self) -> dict[int, Tensor]:
        """Each node's execution error, flat, by its index in the relaxed graph."""
        graph, placed = self.query.graph, self.relaxation.placed
        nodes = graph.nodes if self.query.rounds else ()
        return {
            placed[node.index]: execution_error(graph, node, self.ranges, self.query.arithmetic).reshape(
                1, -1
            )
            for node in nodes
        }

    def _with_errors(
        self, matrix: Tensor, growth: float, stage: Stage, errors: dict[int, Tensor]
    ) -> tuple[Tensor, float]:
        """Add the box of the stage's execution errors. The ellipsoid is that of growth·matrix."""
        if not errors:
            return matrix, growth

        def own(node: Node[Any]) -> Tensor:
            return errors.get(node.index, matrix.new_zeros(1, node.size))

        def apply(node: Node[Any], *inputs: Tensor) -> Tensor:
            shaped = (part.view(1, *shape) for part, shape in zip(inputs, node.input_shapes, strict=True))
            moved = linear.enclose_forward(node, *(Ball(torch.zeros_like(part), part) for part in shaped))
            return up(moved.rad.reshape(1, -1) + own(node))

        passing = [matrix.new_zeros(1, node.size) for node in stage.sources[:-1]]
        box = stage.push(torch.cat([*passing, own(stage.sources[-1])], 1), dense.width, apply)[0]
        # A GPU divides by a number through its reciprocal, which rounds twice.
        box = inflate(box / self.least_radius, 2)
        squares = inflate(box * box.sum(), len(box) + 1)
        share = min(max(float((squares.sum() / (4 * growth * diagonal(matrix).sum())).sqrt()), 2.0**-40), 1.0)
        if not squares.isfinite().all() or math.isnan(share):
            raise ProofFailure("the execution may overflow")
        matrix = add_to_diagonal_(matrix, inflate(squares / share / growth, 4))
        return matrix, math.nextafter(growth * math.nextafter(1 + share, math.inf), math.inf)


def _divided(sector: Sector, proposals: Iterable[Tensor]) -> Iterable[Tensor]:
    """Multipliers for these slopes. Those of linear coordinates play no part."""
    for proposal in proposals:
        if proposal.shape != sector.groups:
            raise ProofFailure(f"the multipliers of node {sector.key} have the wrong shape")
        yield proposal.to(sector.radius) / sector.radius.clamp(min=2.0**-40)
