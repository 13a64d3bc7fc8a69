"""Interval arithmetic, the forward half of bound propagation.

Each node gets a box that holds its value in every execution, and a reference, which is its computed value
at the region's centre. CROWN's linear bounds are written in the deviation from that reference.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.activations import Interval, image
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.evaluate import VALUE_RULES, windows_of
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import TINY, gamma, inflate, known_above, known_below


@dataclass(frozen=True)
class Enclosure:
    """What is known of a node. Each tensor is (B, *shape).

    Its value lies in [low, high]. Coefficients apply to the value minus `reference`. `error` bounds
    the node's own execution error. Coefficients a, moved from the node back through linear nodes only,
    lose at most |a|·allowance to execution errors and to our own rounding (lemma `allowance`).
    `projected` is what `backward.projection_bounds` found for a node that has projections, or what
    `correlations.correlate` found for a product.
    """

    low: Tensor
    high: Tensor
    reference: Tensor
    error: Tensor
    allowance: Tensor
    projected: Tensor | None = None

    @cached_property
    def size(self) -> Tensor:
        """A bound on |value| + |reference|, but for one rounding."""
        return (torch.maximum(-self.low, self.high) + self.reference.abs()).detach()


def rounding_of(graph: Graph) -> float:
    """A relative error that covers every chain of roundings in the pass several times over."""
    longest = max(max(node.size, linear.roundings(node) if node.is_linear else 0) for node in graph.nodes)
    return gamma(8 * (longest + 8 * sum(len(node.inputs) for node in graph.nodes) + 64))


def enclose_input(box: Interval, reference: Tensor, error: Tensor, rounding: float) -> Enclosure:
    low, high = _widened(*box, error, rounding)
    return Enclosure(low, high, reference, error, error)


def enclose_node(node: Node[Any], inputs: list[Enclosure], error: Tensor, rounding: float) -> Enclosure:
    """The node's enclosure from those of its inputs (lemmas `allowance` and `ball-arithmetic`)."""
    reference = rule_for(node, VALUE_RULES)(node, *(x.reference for x in inputs))
    return rule_for(node, INTERVAL_RULES)(node, inputs, reference, error, rounding)


def without_dead(x: Enclosure, live: Tensor) -> Enclosure:
    """The enclosure with so much allowance where it is not `live` that a coefficient there may be dropped."""
    x = replace(x, reference=torch.where(live, x.reference, 0))
    return replace(x, allowance=torch.where(live, x.allowance, 2 * x.size))


def _widened(low: Tensor, high: Tensor, error: Tensor, rounding: float) -> Interval:
    """The box grown by the error, with each end that is not known as an infinity."""
    low, high = low - error, high + error
    # Scaling keeps an end at 0 exactly there, so that a following ReLU stays linear.
    low, high = low - rounding * low.abs(), high + rounding * high.abs()
    return known_below(low), known_above(high)


def _weighted(
    node: Node[Any], inputs: list[Enclosure], reference: Tensor, error: Tensor, rounding: float
) -> Enclosure:
    unsigned, pads = linear.absolute(node), [rounding * x.size + TINY for x in inputs]
    own = error if (constant := linear.offset(unsigned)) is None else error + rounding * constant

    def carried(*sizes: Tensor) -> Tensor:
        return (linear.forward(unsigned, *map(torch.add, sizes, pads)) + own) * (1 + rounding) + TINY

    middle = linear.apply(node, *((x.low + x.high) / 2 for x in inputs))
    spread, allowance = (
        carried(*((x.high - x.low) / 2 for x in inputs)),
        carried(*(x.allowance for x in inputs)),
    )
    return Enclosure(*_widened(middle, middle, spread, rounding), reference, error, allowance)


def _moved(
    node: Node[Any], inputs: list[Enclosure], reference: Tensor, error: Tensor, rounding: float
) -> Enclosure:
    low, high = (
        linear.forward(node, *(x.low for x in inputs)),
        linear.forward(node, *(x.high for x in inputs)),
    )
    allowance = linear.forward(node, *(x.allowance + rounding * x.size for x in inputs))
    return Enclosure(
        *_widened(low, high, error, rounding), reference, error, (allowance + error) * (1 + rounding)
    )


def _nonlinear(box: Callable[..., Interval]) -> Callable[..., Enclosure]:
    def rule(
        node: Node[Any], inputs: list[Enclosure], reference: Tensor, error: Tensor, rounding: float
    ) -> Any:
        low, high = _widened(*box(node, *(end for x in inputs for end in (x.low, x.high))), error, rounding)
        return Enclosure(low, high, reference, error, error.new_zeros(()).expand_as(error))

    return rule


def _by_balls(node: Node[Any], *ends: Tensor) -> Interval:
    ball = rule_for(node, ENCLOSURE_RULES)(node, *map(Ball.between, ends[::2], ends[1::2]))
    # Some rules answer in float64 whatever they are given, and a search goes on in float32.
    return ball.low.to(ends[0]), ball.high.to(ends[0])


INTERVAL_RULES: dict[type, Callable[..., Enclosure]] = {
    **dict.fromkeys((ops.Dense, ops.Conv, ops.ConvTranspose, ops.Affine, ops.Add), _weighted),
    **dict.fromkeys((ops.Gather, ops.Reshape, ops.Concat), _moved),
    ops.Activation: _nonlinear(lambda node, low, high: image(node.op, low, high)),
    ops.MaxPool: _nonlinear(
        lambda node, low, high: (windows_of(node, low).amax(-1), windows_of(node, high).amax(-1))
    ),
    **dict.fromkeys((ops.Normalize, ops.Softmax, ops.Length, *ops.PRODUCTS), _nonlinear(_by_balls)),
    ops.Custom: _nonlinear(_by_balls),
}


def narrowed(x: Enclosure, below: Tensor, above: Tensor, rounding: float) -> Enclosure:
    """The enclosure, given that back-substitution puts value − reference in [−below, above]."""
    pad = x.allowance + rounding * (x.reference.abs() + x.allowance)
    low = x.reference - (below + rounding * below.detach().abs() + pad)
    high = x.reference + (above + rounding * above.detach().abs() + pad)
    return replace(x, low=raised(x.low, low), high=-raised(-x.high, -high))


def raised(old: Tensor, new: Tensor) -> Tensor:
    """The better of two lower bounds. A new one that is not finite proves nothing."""
    new = known_below(new)
    best = torch.maximum(old, new)
    if not new.requires_grad:
        return best
    # The same value, with the new bound's gradient even where it loses, so that a search can make it win.
    return torch.where(new.isfinite(), best.detach() + (new - new.detach()), old)


def first_layer_norms(graph: Graph) -> dict[int, Tensor]:
    """Bounds (1, *shape) on the row norms of the nodes that are one weighted sum of the scaled input.

    Intervals are exact for these nodes on a box, and the norms on a ball (lemma `first-layer`).
    """
    norms = {0: torch.ones(1, *graph.input.shape, dtype=torch.float64, device=graph.device)}
    unmixed = {0}
    for node in graph.nodes[1:]:
        op, source = node.op, node.inputs[0]
        if isinstance(op, ops.Reshape | ops.Affine) and source in norms:
            norms[node.index] = inflate(linear.forward(node, norms[source]).abs(), linear.roundings(node))
            unmixed |= {node.index} if source in unmixed else set()
        elif source in unmixed and (
            isinstance(op, ops.Dense) or (isinstance(op, ops.Conv) and not op.circular)
        ):
            squared = replace(node, op=replace(op, weight=inflate(op.weight.double().square(), 1)))
            total = linear.forward(squared, inflate(norms[source].square(), 1))
            norms[node.index] = inflate(inflate(total, linear.roundings(node)).sqrt(), 2)
    return norms
