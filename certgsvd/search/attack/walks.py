"""Gradient walks to a decision boundary. Untrusted: they only propose offsets.

A walk belongs to one sample and one rival class. It steps down their margin's gradient, then
rescales its offset to lie just past the linearised boundary. The step follows FMN (Pintor et al.,
2021) and the rescaling DeepFool (Moosavi-Dezfooli et al., 2016).
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from certgsvd.core.graph.activations import activate
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.graph.ops import Activation
from certgsvd.domains import project


@dataclass(frozen=True)
class Pace:
    """A walk's first and last step, over its offset's norm, and its blur, which fades by `sharp_from`."""

    first: float
    last: float
    blur: float
    sharp_from: float


SCOUTING = Pace(first=1.0, last=0.3, blur=0.5, sharp_from=2.0)
REFINING = Pace(first=0.5, last=0.005, blur=0.3, sharp_from=0.4)

# The slope that a blur of 1 adds to every activation, so that even a plateau has a way down.
LEAK = 0.01


@dataclass(frozen=True)
class Walks:
    """What stays fixed along a batch of walks. `x` is flat, and a margin is `weights`·logits − `levels`."""

    graph: Graph
    norm: float
    domain: Domain
    x: Tensor
    weights: Tensor
    levels: Tensor

    def take(self, rows: Tensor) -> "Walks":
        return dataclasses.replace(self, x=self.x[rows], weights=self.weights[rows], levels=self.levels[rows])

    @cached_property
    def room(self) -> tuple[Tensor, Tensor] | None:
        """The least and the largest offsets that the box allows."""
        if self.domain.low is None:
            return None
        return self.domain.low.flatten().to(self.x) - self.x, self.domain.high.flatten().to(self.x) - self.x

    def boxed(self, offsets: Tensor) -> Tensor:
        return offsets if self.room is None else offsets.clamp(*self.room)

    def inside(self, offsets: Tensor) -> Tensor:
        if self.domain.within is None:
            return self.boxed(offsets)
        return project(self.domain, self.points(self.boxed(offsets))).flatten(1) - self.x

    def points(self, offsets: Tensor) -> Tensor:
        return (self.x + offsets).view(-1, *self.graph.input.shape)

    def length(self, offsets: Tensor) -> Tensor:
        return offsets.norm(dim=1, keepdim=True) if self.norm == 2 else offsets.abs().amax(1, keepdim=True)

    def steepest(self, descent: Tensor) -> Tensor:
        """The offset of length 1 that gains most."""
        return descent / self.length(descent).clamp(min=1e-30) if self.norm == 2 else descent.sign()

    def usable(self, descent: Tensor, offsets: Tensor) -> Tensor:
        """The descent without the entries that push against the box."""
        if self.room is None:
            return descent
        return descent * (self.boxed(offsets + descent) - offsets).sign().abs()

    @torch.enable_grad()
    def linearised(self, offsets: Tensor, blur: float) -> tuple[Tensor, Tensor]:
        """Each margin and its negated gradient, both over that gradient's largest entry."""
        points = self.points(offsets).requires_grad_()
        rules = dict(VALUE_RULES)
        if blur > 0:
            rules[Activation] = partial(_blurred, blur)
        logits = walk_to_output(self.graph, rules, points).reshape(len(points), -1)
        margins = _dot(logits, self.weights) - self.levels
        descent = torch.autograd.grad(-margins.sum(), points)[0].flatten(1)
        largest = descent.abs().amax(1, keepdim=True)
        margins = (margins.detach() / largest).nan_to_num(math.inf, math.inf, -math.inf)
        return margins, (descent / largest).nan_to_num(0, 0, 0)


def _blurred(blur: float, node: Node[Activation], x: Tensor) -> Tensor:
    """The activation's value, with a wide secant's slope: units that are nearly active have a say."""
    fixed = x.detach()
    width = blur * fixed.abs().mean(tuple(range(1, x.ndim)), keepdim=True) + 1e-20
    slope = (activate(node.op, fixed + width) - activate(node.op, fixed - width)).div_(2 * width)
    return torch.addcmul(activate(node.op, fixed), slope.add_(LEAK * blur), x - fixed)


def starting_offsets(walks: Walks, directions: Tensor, starts: int, scale: Tensor, known: Tensor) -> Tensor:
    """Offsets to set out from: down the gradient to the linearised boundary, or at random for restarts.

    `scale` is the length of each walk's sample, and `known` the distance of its nearest counterexample.
    """
    zero = torch.zeros_like(walks.x)
    margins, descent = walks.linearised(zero, SCOUTING.blur)
    # Where the gradient is nearly flat, the linearised boundary says nothing about the scale.
    scale = scale.where(scale > 0, 1)
    reach = margins / _dot(descent, walks.steepest(descent))
    reach = reach.clamp(min=1e-6 * scale).where(reach < 1e3 * scale, scale)
    heading = descent.where(descent.any(1, keepdim=True), directions)
    restart = (torch.arange(len(zero), device=zero.device) % starts > 0)[:, None]
    reach = known.where(restart & known.isfinite(), reach)
    offsets = reach * walks.steepest(directions.where(restart, heading))
    return walks.inside(offsets)


def walk_to_boundary(walks: Walks, offsets: Tensor, pace: Pace, steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each walk's shortest offset across its boundary (else its last), that offset's length (else inf),
    and an estimate of the boundary's distance."""
    best, shortest = offsets, torch.full_like(offsets[:, :1], math.inf)
    overshoot = torch.full_like(shortest, 0.02)
    for step in range(steps):
        done = step / (steps - 1)
        stride = pace.first * (pace.last / pace.first) ** done
        margins, descent = walks.linearised(offsets, pace.blur * (1 - done / pace.sharp_from))
        length, crossed = walks.length(offsets), margins < 0
        keep = (crossed & (length < shortest)) | shortest.isinf()
        best, shortest = offsets.where(keep, best), length.where(keep & crossed, shortest)
        usable = walks.usable(descent, offsets)
        rate = _dot(usable, walks.steepest(usable))
        estimates = (length + margins / rate).clamp(min=length / 2).nan_to_num(math.inf, math.inf)
        # Kinks hold the margin above its linearisation, so a walk that falls short aims further.
        overshoot = (overshoot * torch.where(crossed, 0.5, 1.5).to(overshoot)).clamp(1e-4, 0.2)
        wanted = _dot(descent, offsets) + margins + overshoot * length * rate
        # A walk that has yet to cross may double its offset; one that has settles down with its stride.
        limit = torch.full_like(length, 1 + max(stride, 0.02)).masked_fill(shortest.isinf(), 2.0)
        moved = _stepped(walks, offsets, descent, usable, stride * length)
        offsets = walks.inside(_rescaled(walks, moved, descent, wanted, rate * length, limit))
    return best, shortest, estimates.minimum(shortest)


def _stepped(walks: Walks, offsets: Tensor, descent: Tensor, usable: Tensor, step: Tensor) -> Tensor:
    """A step of steepest descent, back at about the offset's length. Entries may overhang the box."""
    length = walks.length(offsets)
    if walks.norm != 2:
        return (offsets + step * descent.sign()).clamp(-length, length)
    moved = offsets + descent * (step / walks.length(usable).clamp(min=1e-6))
    return moved * (length / walks.length(walks.boxed(moved))).nan_to_num(1, 1)


def _rescaled(
    walks: Walks, offsets: Tensor, descent: Tensor, wanted: Tensor, most_rate: Tensor, limit: Tensor
) -> Tensor:
    """The multiple of each offset, by at most `limit` either way, that gains what is wanted in the box."""
    factor = torch.ones_like(wanted)
    for _ in range(1 if walks.room is None else 2):
        scaled = factor * offsets
        boxed = walks.boxed(scaled)
        rate = _dot(descent, offsets * (1 - (scaled - boxed).sign().abs())).maximum(most_rate / 4)
        factor = (factor + ((wanted - _dot(descent, boxed)) / rate).nan_to_num(0)).clamp(1 / limit, limit)
    return factor * offsets


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
