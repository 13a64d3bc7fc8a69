"""Subproblems of all of Rⁿ, which only their ranges can show to be empty (lemma `unbounded-ranges`)."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.cuts import Cut
from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.graph import Node
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, known_above, known_below
from certgsvd.core.trees.subproblems import Duals, Roots, Subproblems


class UnboundedRoots(Roots):
    def refined(self, parts: Subproblems, tuned: Iterable[int] = ()) -> tuple[Subproblems, State]:
        return parts, self.state

    def inherited(self, parts: Subproblems) -> State:
        return self.state

    def bound(self, parts: Subproblems, state: State, duals: Duals) -> tuple[Tensor, Cut]:
        """Lower bounds (B, 1) on Σ m·entry − Σ m·entry, each sum bounded another way. There is no cut."""
        cut = Cut(torch.zeros_like(parts.normal[:, None]), torch.zeros_like(parts.level[:, None]))
        if (m := duals.multipliers) is None:
            return cut.level - math.inf, cut
        ranged = slice(self.graph.input.size, None)
        terms = [_least(Ball.exact(-m[:, ranged]), parts.low[:, ranged], parts.high[:, ranged])]
        for node, a in self.substituted(m):
            terms.append(_least(a, *self.box_of(parts, node)))
        return known_below(Ball.exact(torch.cat(terms, 1)).sum(1, keepdim=True).low), cut

    def box_of(self, parts: Subproblems, node: Node[Any]) -> activations.Interval:
        """For a node that `substituted` yields, the flat ends of what its coefficients multiply."""
        if node.is_linear:
            zeros = (Ball.exact(parts.low.new_zeros(1, *shape)) for shape in node.input_shapes)
            offset = linear.enclose_forward(node, *zeros, with_offset=True)
            low, high = offset.low, offset.high
        elif isinstance(node.op, ops.Activation):
            low, high = activations.image(
                node.op, *self._ends(parts, node.inputs[0], self.places[node.inputs[0]])
            )
        else:
            low, high = self.state.known[node.index].low, self.state.known[node.index].high
        return known_below(low).reshape(len(low), -1), known_above(high).reshape(len(low), -1)

    def substituted(self, rows: Tensor) -> Iterator[tuple[Node[Any], Ball]]:
        """Moves coefficients (B, entries) on nodes back to the nearest nonlinear nodes, or to the input.

        Yields the flat coefficients on the values of those, and on the offsets of the linear nodes between.
        """
        nodes = self.graph.nodes
        # Which rows reach each node. The others stay exactly 0 there, and do not meet an infinite end.
        reach = {index: rows[:, own].any(1) for index, own in self.places.items() if rows[:, own].any()}
        pending = {i: Ball.exact(rows[:, self.places[i]].reshape(len(rows), *nodes[i].shape)) for i in reach}
        while pending:
            node = nodes[max(pending)]
            a, reached = pending.pop(node.index), reach[node.index]
            yield node, Ball(*(t.reshape(len(t), -1).where(reached[:, None], 0) for t in (a.mid, a.rad)))
            if node.is_linear:
                for source, moved in zip(node.inputs, linear.enclose_adjoint(node, a), strict=True):
                    pending[source] = pending[source] + moved if source in pending else moved
                    reach[source] = reached | reach.get(source, reached)


def _least(a: Ball, low: Tensor, high: Tensor) -> Tensor:
    """Lower bounds on each a·value, for finite values between ends that may be infinite."""
    zero = (a.mid == 0) & (a.rad == 0)
    corners = torch.stack([own * end for own in (a.low, a.high) for end in (low, high)])
    return down(corners.amin(0)).masked_fill(zero, 0)
