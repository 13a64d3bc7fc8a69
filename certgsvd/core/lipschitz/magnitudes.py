"""How large each tensor's values can be: a box, and a norm for groups of entries (lemma `magnitudes`)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import Problem, node_ranges
from certgsvd.core.crown.refinement import Refiner
from certgsvd.core.crown.region import Region
from certgsvd.core.graph import activations, linear, ops, poles
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.graph import Graph, Node, rule_for, walk
from certgsvd.core.lipschitz.chains import chain_norm
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Arithmetic
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import inflate, known_above, known_below, norm_up, up
from certgsvd.core.rigor.scalar import UpperBound


@dataclass(frozen=True)
class Groups:
    """The entries that share an id have a norm of at most `radius` together."""

    ids: Tensor
    radius: UpperBound

    def hold_fibres(self, axis: int) -> bool:
        """Whether each line along the axis lies within one group."""
        return bool((self.ids == self.ids.narrow(axis, 0, 1)).all())


@dataclass(frozen=True)
class Magnitude:
    """An end that is not known is infinite."""

    low: Tensor
    high: Tensor
    groups: Groups | None = None

    @property
    def size(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    def fibre_norm(self, axis: int, centered: bool = False) -> float:
        """A bound on the norm of each row (axis −1) or column (−2) of the last two axes.

        If `centered`, the norm is taken from any one point that serves all of a matrix's fibres.
        """
        sizes = self.size
        if centered:
            across = -3 - axis
            sizes = Ball.between(
                self.low.amin(across, keepdim=True), self.high.amax(across, keepdim=True)
            ).rad
        by_box = float(norm_up(sizes.movedim(axis, -1)).nan_to_num(math.inf, math.inf).max())
        if self.groups is None or not self.groups.hold_fibres(axis):
            return by_box
        return min(by_box, float(self.groups.radius))


def ranges_on(graph: Graph, domain: Domain, refiner: Refiner) -> Ranges:
    """Boxes for the inputs of the nonlinear nodes. On all of Rⁿ only products and local curves need any."""
    wanted = {source for node in graph.nodes if not node.is_linear for source in node.inputs}
    ranges: Ranges = {}
    if domain.is_bounded:
        region = Region.of_domain(domain.fitted(graph.input.shape, graph.device))
        boxes = node_ranges(Problem(graph, region, Arithmetic.REAL), refiner)
        ranges = {index: (boxes[index][0][0], boxes[index][1][0]) for index in wanted | {0}}
    if any(isinstance(node.op, ops.PRODUCTS) or poles.is_local(node) for node in graph.nodes):
        ranges = {index: (m.low, m.high) for index, m in magnitudes(graph, ranges, wanted).items()}
    return ranges


def magnitudes(graph: Graph, ranges: Ranges, wanted: set[int]) -> dict[int, Magnitude]:
    """What the ranges, and bounded ops such as LayerNorm and sigmoid, prove of the wanted nodes."""

    def rule(node: Node[Any], *inputs: Magnitude) -> Magnitude:
        found = Magnitude(*_box(node, *inputs))
        if type(node.op) in NORM_RULES:
            found = NORM_RULES[type(node.op)](node, found, *inputs)
        return _within(found, ranges.get(node.index))

    far = torch.full(graph.input.shape, math.inf, dtype=torch.float64, device=graph.device)
    start, last = _within(Magnitude(-far, far), ranges.get(0)), max(wanted)
    found = {}
    for node, magnitude in walk(graph, dict.fromkeys(ENCLOSURE_RULES, rule), start):
        if node.index in wanted:
            found[node.index] = magnitude
        if node.index == last:
            break
    return found


def _box(node: Node[Any], *inputs: Magnitude) -> Interval:
    if isinstance(node.op, ops.Activation):
        low, high = activations.image(node.op, inputs[0].low, inputs[0].high)
    else:
        ball = rule_for(node, ENCLOSURE_RULES)(
            node, *(Ball.between(x.low[None], x.high[None]) for x in inputs)
        )
        low, high = ball.low[0], ball.high[0]
    return known_below(low), known_above(high)


def _within(x: Magnitude, box: Interval | None, groups: Groups | None = None) -> Magnitude:
    if box is None:
        return x
    return Magnitude(x.low.fmax(box[0]), x.high.fmin(box[1]), groups or x.groups)


def _bounded(node: Node[Any], own: Magnitude, axis: int, radius: UpperBound, signed: bool) -> Magnitude:
    shape = [1 if i == axis % len(node.shape) else length for i, length in enumerate(node.shape)]
    ids = torch.arange(math.prod(shape), device=own.low.device).view(shape).expand(node.shape)
    limit = own.low.new_full((), float(radius))
    return _within(own, (-limit if signed else 0 * limit, limit), Groups(ids, radius))


def _normalize(node: Node[ops.Normalize], own: Magnitude, x: Magnitude) -> Magnitude:
    return _bounded(node, own, -1, UpperBound.of(node.shape[-1]).sqrt(), signed=True)


def _softmax(node: Node[ops.Softmax], own: Magnitude, x: Magnitude) -> Magnitude:
    return own if node.op.log else _bounded(node, own, node.op.axis, UpperBound.of(1), signed=False)


def _moved(node: Node[Any], own: Magnitude, x: Magnitude) -> Magnitude:
    if x.groups is None:
        return own
    # Zeros that are filled in land in a group of their own.
    ids = linear.forward(node, x.groups.ids[None] + 1)[0]
    return Magnitude(own.low, own.high, Groups(ids, x.groups.radius * chain_norm([node], ids.device)))


def _weighted(node: Node[ops.Affine | ops.Dense], own: Magnitude, x: Magnitude) -> Magnitude:
    op, groups = node.op, x.groups
    if groups is None or (isinstance(op, ops.Dense) and not groups.hold_fibres(op.axis)):
        return own
    zero = Ball.exact(own.low.new_zeros(1, *node.input_shapes[0]))
    offset = linear.enclose_forward(node, zero, with_offset=True).rearranged(lambda t: t[0])
    ids, box = groups.ids, (own.low, own.high)
    if isinstance(op, ops.Dense):
        ids = ids.narrow(op.axis, 0, 1).expand(node.shape)
        reach = up(norm_up(op.weight) * float(groups.radius)).view(-1, *[1] * (len(node.shape) - op.axis - 1))
        ball = Ball(offset.mid, up(offset.rad + reach))
        box = ball.low, ball.high
    squares = offset.mid.new_zeros(int(ids.max()) + 1).index_add(
        0, ids.flatten(), offset.magnitude.square().flatten()
    )
    if not squares.isfinite().all():
        return _within(own, box)
    moved = UpperBound.of(float(inflate(squares, node.size + 1).max())).sqrt()
    return _within(own, box, Groups(ids, groups.radius * chain_norm([node], ids.device) + moved))


# Each tightens the box that intervals give. An op without an entry just keeps that box.
NORM_RULES: dict[type, Callable[..., Magnitude]] = {
    ops.Normalize: _normalize,
    ops.Softmax: _softmax,
    ops.Gather: _moved,
    ops.Reshape: _moved,
    ops.Affine: _weighted,
    ops.Dense: _weighted,
}
