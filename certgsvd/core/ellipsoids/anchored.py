"""Slopes of activations for the pairs (x, x₀) alone, with one fixed *anchor* x₀ (lemma `anchored-slopes`)."""

from collections.abc import Mapping

import torch

from certgsvd.core.graph import ops
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk
from certgsvd.core.lipschitz.rules import Ranges, slopes_on
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, up


class AnchoredRanges(dict[int, Interval]):
    """Ranges that also narrow each activation's `slopes`. What is proved from them holds for (x, x₀) only.

    `anchor` (1, *shape) holds x₀, which lies in the domain of the ranges. A curve's secants are cut into
    so many `parts`.
    """

    def __init__(self, graph: Graph, ranges: Ranges, anchor: Ball, parts: int) -> None:
        super().__init__(ranges)
        values = {
            node.index: ball.rearranged(lambda t: t[0]) for node, ball in walk(graph, ENCLOSURE_RULES, anchor)
        }
        self.slopes: Mapping[int, Interval] = {
            node.index: _narrowest(node, values[node.inputs[0]], ranges[node.inputs[0]], parts)
            for node in graph.nodes
            if isinstance(node.op, ops.Activation) and node.inputs[0] in ranges
        }


def slopes_within(ranges: Ranges, node: Node[ops.Activation]) -> Interval:
    """Bounds on the activation's secant slopes, over the pairs that the ranges are about."""
    if isinstance(ranges, AnchoredRanges) and node.index in ranges.slopes:
        return ranges.slopes[node.index]
    return slopes_on(node, ranges.get(node.inputs[0]))


def anchored_slopes(node: Node[ops.Activation], anchor: Ball, box: Interval) -> Interval:
    """Bounds on the secant slopes between the anchor and any point of the box, which holds the anchor."""
    least, most = slopes_on(node, box)
    if node.op.kind not in ("relu", "leaky_relu"):
        return least, most
    low, high = box
    floor = torch.where(anchor.low > 0, down(anchor.low / up(anchor.low - low.clamp(max=0))), 0)
    ceiling = torch.where(anchor.high < 0, up(high.clamp(min=0) / down(high.clamp(min=0) - anchor.high)), 1)
    slopes = Ball.between(floor.nan_to_num(0).clamp(0, 1), ceiling.nan_to_num(1).clamp(0, 1))
    if node.op.parameters:
        leak = Ball.exact(node.op.parameters[0])
        slopes = leak + (Ball.exact(torch.ones_like(low)) - leak) * slopes
    return least.fmax(slopes.low), most.fmin(slopes.high)


def _narrowest(node: Node[ops.Activation], anchor: Ball, box: Interval, parts: int) -> Interval:
    """A secant's slope is the mean of those of its equal parts, and the early ones lie near the anchor."""
    (low, high), nearer = box, []
    least, most = anchored_slopes(node, anchor, box)
    for part in range(1, parts + 1):
        share = Ball.exact(up(low.new_full((), part / parts)))
        first, last = (anchor + share * (Ball.exact(end) - anchor) for end in box)
        inner = first.low.fmax(low), last.high.fmin(high)
        nearer.append(torch.stack([end.expand(node.shape) for end in slopes_on(node, inner)]))
    means = Ball.exact(torch.stack(nearer, -1)).row_mean()
    return least.fmax(means.low[0, ..., 0]), most.fmin(means.high[1, ..., 0])
