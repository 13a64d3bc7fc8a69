"""Radii from the margins' global Lipschitz constants (lemma `constant-radius`)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from certgsvd.core.crown.region import Region
from certgsvd.core.graph import linear
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import Graph, rule_for
from certgsvd.core.lipschitz.blocks import Unit, compose
from certgsvd.core.radii.centres import AtSamples, centres_of
from certgsvd.core.radii.classifier import Regressor
from certgsvd.core.radii.query import Query
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, inflate, norm_up, up


def margin_constants(query: Query, labels: Tensor) -> Tensor:
    """For each sample and rival class, how much the margin can change per unit of the query's norm."""
    assert query.constants is not None
    ellipsoid = query.constants.proof.ellipsoid
    if query.classifier.rule.threshold is not None or isinstance(query.classifier, Regressor):
        repeats = query.classifier.margin_count // query.graph.output.size
        constants = ellipsoid.output_constants().to(labels.device).repeat(len(labels), repeats)
    else:
        constants = ellipsoid.margin_rows(labels).to(labels.device).gather(1, query.classifier.rivals(labels))
    return up(constants * query.euclidean)


def constant_radii(
    query: Query, region: Region, labels: Tensor, by_norms: bool, at: AtSamples | None = None
) -> Tensor:
    """For each sample and rival class, a proved radius no larger than the region's.

    Rounding errors are bounded `by_norms` (see `centres`), or else from a box around each tensor.
    `at` is the former's pass at the centres, if it is at hand.
    """
    specs = query.classifier.margins(labels)
    logits, loss = _by_norms(query, region, specs, at) if by_norms else _by_boxes(query, region, specs)
    margins = Ball.exact(specs) @ Ball.exact(logits.reshape(len(specs), -1, 1))
    room = down(down(margins.low[..., 0] - loss) - query.least_margins(labels))
    radii = down(room / margin_constants(query, labels))
    return torch.where(radii > 0, radii.minimum(region.radii[:, None]), 0)


def _by_norms(query: Query, region: Region, specs: Tensor, at: AtSamples | None) -> tuple[Tensor, Tensor]:
    """The logits at the centres, and what rounding can take from each margin."""
    centres = centres_of(query, region, at)
    loss = centres.execution_loss(specs) + centres.doubt[:, None] * norm_up(specs)
    return centres.values[query.graph.output.index], inflate(loss, 2)


def _by_boxes(query: Query, region: Region, specs: Tensor) -> tuple[Tensor, Tensor]:
    assert query.constants is not None
    graph, units = query.graph, query.constants.units
    values, doubts = _values_at(graph, units, region.centers)
    doubt = doubts[graph.output.index]
    if query.rounds:
        doubt = up(doubt + _drift(query, units, region, values, doubts))
    return values[graph.output.index], up(doubt[:, None] * norm_up(specs))


def _length(batch: Tensor) -> Tensor:
    return norm_up(batch.reshape(len(batch), -1))


def _carried(unit: Unit, distances: dict[int, Tensor], added: Tensor) -> Tensor:
    """How far the unit's output is off, if its inputs are off by those distances and it errs by `added`."""
    parts = torch.stack([distances[source] for source in unit.inputs], 1)
    joined = norm_up(parts) if unit.power == 2 else parts.sum(1)
    return inflate(joined * float(unit.bound) + _length(added), len(unit.inputs) + 2)


def _values_at(graph: Graph, units: Sequence[Unit], x: Tensor) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """Each unit's computed output, and its L2 distance from the exact one, which grows slowly."""
    values, doubts = {0: x}, {0: x.new_zeros(len(x))}
    for unit in units:
        balls = [Ball.exact(values[source]) for source in unit.inputs]
        for node in unit.nodes:
            balls = [rule_for(node, ENCLOSURE_RULES)(node, *balls)]
        values[unit.output], doubts[unit.output] = balls[0].mid, _carried(unit, doubts, balls[0].rad)
    return values, doubts


def _drift(
    query: Query,
    units: Sequence[Unit],
    region: Region,
    values: dict[int, Tensor],
    doubts: dict[int, Tensor],
) -> Tensor:
    """How far, in L2, executed logits can be from the exact ones anywhere in the region."""
    graph, arithmetic, euclidean = query.graph, query.arithmetic, query.euclidean
    ranges: dict[int, Interval] = {0: region.hull()}
    error, reach = execution_error(graph, graph.input, ranges, arithmetic), compose(units)
    ranges[0], drifts = (down(ranges[0][0] - error), up(ranges[0][1] + error)), {0: _length(error)}
    for unit in units:
        for position, node in enumerate(unit.nodes):
            own = execution_error(graph, node, ranges, arithmetic)
            carried = (
                linear.enclose_forward(node, Ball(torch.zeros_like(error), error)).rad if position else 0
            )
            error = up(own + carried)
            box = rule_for(node, ENCLOSURE_RULES)(
                node, *(Ball.between(*ranges[source]) for source in node.inputs)
            )
            ranges[node.index] = down(box.low - own), up(box.high + own)
        index = unit.output
        drifts[index] = _carried(unit, drifts, error)
        moved = inflate(region.radii * euclidean * float(reach[index]) + doubts[index] + drifts[index], 4)
        ball = Ball(values[index], per_sample(moved, values[index]))
        ranges[index] = ranges[index][0].fmax(ball.low), ranges[index][1].fmin(ball.high)
    return drifts[graph.output.index]
