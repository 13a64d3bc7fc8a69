"""How each stage takes part in the dual ascent, for a batch of ranges. Untrusted.

The lines are the core's, so that the parameters found here give the same bounds there.
"""

from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.backward import BACKWARD_RULES
from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.lines import lines_of
from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.slopes import TUNABLE
from certgsvd.core.graph import activations, ops
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import rule_for
from certgsvd.search.trees.relaxed import Relaxed, Stage, kept_op
from certgsvd.vectors import pulled_back

# A curve's score is what the relaxation's solution loses there, plus this times the most that it could.
GAP_WEIGHT = 0.5
KINKS = {"leaky_relu": (0.0,), "hardswish": (-3.0, 3.0)}


class Rule:
    """The stage's rows lie in [low, high] (B, rows). Its tuning t (B, outputs) lies in [−1, 1]."""

    def __init__(self, model: Relaxed, stage: Stage, low: Tensor, high: Tensor) -> None:
        self.stage, self.low, self.high = stage, low, high

    def backward(self, a: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """From coefficients on the outputs, those on the rows, and a constant (B,)."""
        raise NotImplementedError

    def forward(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs on the last lines at the rows' values p, and the bound's gradient in t."""
        raise NotImplementedError

    def scores(self, a: Tensor, p: Tensor, z: Tensor) -> Tensor:
        """What splitting each row promises, from the relaxation's mean coefficients and solution."""
        raise NotImplementedError

    def points(self) -> Tensor:
        """Where each row would be split."""
        return (self.low + self.high) / 2


class Curve(Rule):
    def __init__(self, model: Relaxed, stage: Stage, low: Tensor, high: Tensor) -> None:
        super().__init__(model, stage, low, high)
        self.op = kept_op(stage)
        self.lines = lines_of(self.op, low, high, tunable=True)

    def backward(self, a: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        below, lines = a > 0, self.lines
        self.a, self.line = (
            a,
            [torch.where(below, *pair) for pair in zip(lines.lower, lines.upper, strict=True)],
        )
        # The core's tilts come as left and right below, then left and right above.
        side = [
            torch.where(t < 0, left, right)
            for first in (0, 2)
            for left, right in zip(lines.tilts[first].line, lines.tilts[first + 1].line, strict=True)
        ]
        self.turn = [
            torch.where(below, side[k], side[k + 2]).sub_(self.line[k]).mul_(1 - 2 * (t < 0)) for k in (0, 1)
        ]
        self.line = [own.addcmul_(turn, t) for own, turn in zip(self.line, self.turn, strict=True)]
        return a * self.line[0], (a * self.line[1]).sum(1)

    def forward(self, p: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(self.line[1], self.line[0], p), torch.addcmul(
            self.turn[1], self.turn[0], p
        ).mul_(self.a)

    def scores(self, a: Tensor, p: Tensor, z: Tensor) -> Tensor:
        point = self.points()
        gap = (
            (self.lines.upper.slope - self.lines.lower.slope) * point
            + self.lines.upper.offset
            - self.lines.lower.offset
        )
        lost = a * (activations.activate(self.op, p.clamp(self.low, self.high)) - z)
        return (lost.relu() + GAP_WEIGHT * a.abs() * gap) * (gap > 1e-6 * (self.high - self.low))

    def points(self) -> Tensor:
        points = super().points()
        for kink in self.op.parameters if self.op.kind == "clamp" else KINKS.get(self.op.kind, ()):
            points = torch.where((self.low < kink) & (kink < self.high), kink, points)
        return points


class Relu(Rule):
    """`Curve` for a ReLU, in fewer operations."""

    def __init__(self, model: Relaxed, stage: Stage, low: Tensor, high: Tensor) -> None:
        super().__init__(model, stage, low, high)
        self.chord = high.relu() / (high.relu() - low.clamp(max=0) + 1e-30)
        self.height, self.half = -low.clamp(max=0) * self.chord, ((low < 0) & (high > 0)) / 2
        self.lean = ((low >= 0) & (high > 0)) + self.half - self.chord

    def backward(self, a: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        below = a.sign().relu_()
        self.a, self.slope = a, torch.addcmul(self.lean, self.half, t).mul_(below).add_(self.chord)
        self.offset = torch.addcmul(self.height, self.height, below, value=-1)
        return a * self.slope, (a * self.offset).sum(1)

    def forward(self, p: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(self.offset, self.slope, p), (self.a.relu() * p).mul_(self.half)

    def scores(self, a: Tensor, p: Tensor, z: Tensor) -> Tensor:
        """The chord's share of the bound, as in BaBSR (Bunel et al., 2020)."""
        return (torch.maximum(-a, 0.01 * a) * self.height + 1e-20) * self.half

    def points(self) -> Tensor:
        return torch.zeros_like(self.low)


class Other(Rule):
    """Any other op, by the core's own substitution, whose derivatives autograd gives."""

    def __init__(self, model: Relaxed, stage: Stage, low: Tensor, high: Tensor) -> None:
        super().__init__(model, stage, low, high)
        node, self.sizes = stage.node, [model.roots.graph.nodes[source].size for source in stage.node.inputs]
        known = [_copies(model, index, len(low)) for index in (*node.inputs, node.index)]
        for x, own_low, own_high in zip(
            known, low.split(self.sizes, 1), high.split(self.sizes, 1), strict=False
        ):
            x["low"], x["high"] = own_low.reshape_as(x["low"]), own_high.reshape_as(x["low"])
        self.references = (
            torch.cat([x["reference"].flatten(1) for x in known[:-1]], 1),
            known[-1]["reference"].flatten(1),
        )
        self.tunable = isinstance(node.op, TUNABLE)
        relax = rule_for(node, BACKWARD_RULES).function
        self.substitute = relax(node, *(Enclosure(**x) for x in known), 0.0, self.tunable)
        samples = torch.arange(len(low), device=low.device)
        self.rows, self.widths = (
            Rows(samples, 0 * samples[:, None], 1, {}),
            (model.base.high - model.base.low)[:, model.entries[stage.rows]],
        )

    @torch.enable_grad()
    def backward(self, a: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        self.a, self.t = a.clone().requires_grad_(), t.clone().requires_grad_()
        moved, constant = self.substitute(
            self.a[:, None], self.rows, None, self.t[:, None] if self.tunable else None
        )
        self.moved = torch.cat(moved, 2)[:, 0]
        self.constant = (
            constant[:, 0] + (self.a * self.references[1]).sum(1) - (self.moved * self.references[0]).sum(1)
        )
        return self.moved.detach().clone(), self.constant.detach()

    @torch.enable_grad()
    def forward(self, p: Tensor) -> tuple[Tensor, Tensor]:
        total = (self.moved * p).sum() + self.constant.sum()
        z, gradient = torch.autograd.grad(total, [self.a, self.t], materialize_grads=True)
        return z, gradient

    @torch.enable_grad()
    def scores(self, a: Tensor, p: Tensor, z: Tensor) -> Tensor:
        """Each output's loss goes to the rows that move it, at the solution or at the top of the ranges."""
        lost = (a * (self._value(p.clamp(self.low, self.high)) - z)).relu() + 1e-20
        at = torch.cat([p.clamp(self.low, self.high), self.high]).requires_grad_()
        (slopes,) = pulled_back(self._value(at), [at], lost.repeat(2, 1))
        moves = slopes.abs().unflatten(0, (2, -1)).sum(0).nan_to_num(0) * (self.high - self.low)
        return moves * (lost.sum(1) / moves.sum(1).clamp(min=1e-30))[:, None]

    def _value(self, p: Tensor) -> Tensor:
        node = self.stage.node
        inputs = (
            part.reshape(-1, *shape)
            for part, shape in zip(p.split(self.sizes, 1), node.input_shapes, strict=True)
        )
        return rule_for(node, VALUE_RULES)(node, *inputs).reshape(len(p), -1)


def _copies(model: Relaxed, index: int, count: int) -> dict[str, Any]:
    """The fields of the root's enclosure of a node, in float32, for so many subproblems."""
    x, rows = model.roots.state.known[index], model.base.root.expand(count)
    fields = {
        name: getattr(x, name)[rows].float() for name in ("low", "high", "reference", "error", "allowance")
    }
    return fields | {"projected": None if x.projected is None else x.projected[:, rows].float()}


def rule_of(model: Relaxed, stage: Stage, low: Tensor, high: Tensor) -> Rule:
    op = stage.node.op
    rule = Other if not isinstance(op, ops.Activation) else Relu if op.kind == "relu" else Curve
    return rule(model, stage, low[:, stage.rows], high[:, stage.rows])
