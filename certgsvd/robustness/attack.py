"""Minimum-norm attacks. Untrusted: only `counterexamples.confirmed` turns a point into a distance.

A walk belongs to one sample and one rival class. It steps down their margin's gradient, then
rescales its offset to lie just past the linearised boundary. The step follows FMN (Pintor et al.,
2021) and the rescaling DeepFool (Moosavi-Dezfooli et al., 2016).
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certgsvd.graph.activations import activate
from certgsvd.graph.cost import ENTRY_COST, pass_cost
from certgsvd.graph.domain import Domain
from certgsvd.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.graph.graph import Graph, Node, walk_to_output
from certgsvd.graph.network import Network
from certgsvd.graph.ops import Activation
from certgsvd.options import Effort
from certgsvd.rigor.rounding import FLOAT32_UNIT
from certgsvd.robustness.classifier import Classifier
from certgsvd.robustness.counterexamples import confirmed


@dataclass(frozen=True)
class Round:
    """About `work` multiply-adds a sample: short scouting walks, of which the nearest go on."""

    work: float
    rivals: int
    starts: int
    scouting_steps: int
    walks: int
    least_steps: int
    steps: int


ROUNDS = (
    Round(1.5e9, rivals=128, starts=1, scouting_steps=6, walks=3, least_steps=12, steps=50),
    Round(5e9, rivals=16, starts=3, scouting_steps=12, walks=4, least_steps=30, steps=150),
    Round(4e10, rivals=32, starts=10, scouting_steps=25, walks=10, least_steps=100, steps=400),
)
# A higher effort repeats the rounds of a lower one, so it never finds less.
ROUND_COUNTS = {Effort.FAST: 1, Effort.BALANCED: 2, Effort.THOROUGH: 3}

# How many tensor entries a chunk's walks hold, and how many copies of its input a walk keeps.
CHUNK_ENTRIES = 2**24
INPUT_COPIES = 12

# The first and the last step, over the offset's norm.
SCOUTING_STRIDES = (1.0, 0.3)
STRIDES = (0.5, 0.005)
# What is added to every activation's slope to find a way off a plateau.
LEAK = 0.1
BISECTIONS = 18
# How far past the boundary to replay, over the distance. The first allows for another runtime's rounding.
OVERSHOOTS = (2e-4, 6e-4, 3e-3, 2e-2, 0.2, 3.0, 1e2, 1e4)


@dataclass(frozen=True)
class Walks:
    """What stays fixed along a batch of walks. `x` is flat, and a margin is `weights`·logits."""

    graph: Graph
    norm: float
    domain: Domain
    x: Tensor
    weights: Tensor

    def take(self, rows: Tensor) -> "Walks":
        return dataclasses.replace(self, x=self.x[rows], weights=self.weights[rows])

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
        return self.domain.project(self.points(self.boxed(offsets))).flatten(1) - self.x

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
    def linearised(
        self, offsets: Tensor, rules: dict[type, Callable[..., Tensor]] = VALUE_RULES
    ) -> tuple[Tensor, Tensor]:
        """Each margin and its negated gradient, both over that gradient's largest entry."""
        points = self.points(offsets).requires_grad_()
        logits = walk_to_output(self.graph, rules, points).reshape(len(points), -1)
        margins = _dot(logits, self.weights)
        descent = torch.autograd.grad(-margins.sum(), points)[0].flatten(1)
        largest = descent.abs().amax(1, keepdim=True)
        margins = (margins.detach() / largest).nan_to_num(math.inf, math.inf, -math.inf)
        return margins, (descent / largest).nan_to_num(0, 0, 0)


@torch.no_grad()
def attack(
    network: Network,
    classifier: Classifier,
    x: Tensor,
    labels: Tensor,
    *,
    norm: float,
    domain: Domain,
    effort: Effort,
    seed: int,
    indices: Tensor | Sequence[int],
) -> tuple[Tensor, Tensor]:
    """For each sample, the nearest confirmed counterexample found and an upper bound on its distance.

    Where none is found, these are the sample itself and inf. `domain` is fitted, and `indices` are the
    samples' numbers in their data set, on which (with `seed`) their random starts depend.
    """
    points, distances = x.clone(), x.new_full((len(x),), math.inf)
    numbers, single = torch.as_tensor(indices).cpu(), classifier.graph.to(dtype=torch.float32)
    entries = sum(node.size for node in single.nodes) + INPUT_COPIES * single.input.size
    inner = _with_room_to_round(domain)

    def offer(rows: Tensor, candidates: Tensor) -> Tensor:
        """Keep the candidates that are nearer counterexamples, and say which are counterexamples at all."""
        candidates = _representable(inner.project(candidates), domain)
        found = confirmed(network, classifier, x[rows], labels[rows], candidates, norm, domain)
        nearer = found < distances[rows]
        points[rows[nearer]], distances[rows[nearer]] = candidates[nearer], found[nearer]
        return found.isfinite()

    for number, full in enumerate(ROUNDS[: ROUND_COUNTS[effort]]):
        plan = _affordable(full, classifier)
        size = max(CHUNK_ENTRIES // (entries * plan.rivals * plan.starts), 1)
        for first in range(0, len(x), size):
            rows = torch.arange(first, min(first + size, len(x)), device=x.device)
            if number == 0:
                offer(rows, x[rows])
            noise = _noise(seed, numbers[first : first + size], number, plan, single.input.size)
            offsets, crossed = _search(
                classifier, single, x[rows], labels[rows], norm, inner, plan, noise, distances[rows]
            )
            _replay_near_boundary(classifier, x, labels, inner, rows[crossed], offsets[crossed], offer)
    return points, distances


def _affordable(plan: Round, classifier: Classifier) -> Round:
    """The round cut down to its work, of which scouting takes at most half."""
    graph = classifier.graph
    passes = int(plan.work / (2 * pass_cost(graph) + ENTRY_COST * INPUT_COPIES * graph.input.size))
    scouts = max(passes // (2 * plan.scouting_steps), 2)
    rivals = min(plan.rivals, classifier.classes - 1, scouts)
    starts = min(plan.starts, scouts // rivals)
    left = passes - rivals * starts * plan.scouting_steps
    walks = min(plan.walks, rivals * starts, max(2 * left // plan.steps, 1))
    steps = min(plan.steps, max(left // walks, plan.least_steps))
    return dataclasses.replace(plan, rivals=rivals, starts=starts, walks=walks, steps=steps)


def _noise(seed: int, indices: Tensor, number: int, plan: Round, size: int) -> Tensor:
    """Random directions, as (samples, starts, size)."""
    streams = (np.random.default_rng([seed % 2**64, index, number]) for index in indices.tolist())
    return torch.from_numpy(np.stack([s.standard_normal((plan.starts, size), np.float32) for s in streams]))


def _search(
    classifier: Classifier,
    single: Graph,
    x: Tensor,
    labels: Tensor,
    norm: float,
    domain: Domain,
    plan: Round,
    noise: Tensor,
    known: Tensor,
) -> tuple[Tensor, Tensor]:
    """One round: each sample's shortest offset across a boundary, and whether it has one."""
    logits = evaluate(classifier.graph, x)
    graph, dtype = (single, torch.float32) if _suits(single, x, logits) else (classifier.graph, torch.float64)
    scouts = plan.rivals * plan.starts
    weights = _nearest_margins(logits, labels, plan.rivals).repeat_interleave(plan.starts, 1).flatten(0, 1)
    walks = Walks(graph, norm, domain, x.flatten(1).to(dtype).repeat_interleave(scouts, 0), weights.to(dtype))
    directions = noise.to(walks.x).repeat(1, plan.rivals, 1).flatten(0, 1)
    offsets = _starts(walks, directions, plan.starts, known.to(dtype).repeat_interleave(scouts)[:, None])
    offsets, _, estimates = _walk(walks, offsets, SCOUTING_STRIDES, plan.scouting_steps)
    kept = _least(estimates, len(x), plan.walks)
    offsets, lengths, _ = _walk(walks.take(kept), offsets[kept], STRIDES, plan.steps)
    best = _least(lengths, len(x), 1)
    return offsets[best].double().view_as(x), lengths[best, 0].isfinite() & (known > 0)


def _suits(single: Graph, x: Tensor, logits: Tensor) -> bool:
    """Whether float32 has the range for these samples, and resolves their logits' differences."""
    spread = logits.abs()[:, 0] if logits.shape[1] == 1 else logits.amax(1) - logits.amin(1)
    error = (evaluate(single, (x * (1 + 2 * FLOAT32_UNIT)).float()) - logits).abs().amax(1)
    sizes = torch.cat([spread, x.flatten(1).abs().amax(1)])
    in_range = (sizes == 0) | ((sizes > 1e-10) & (sizes < 1e10))
    return bool(in_range.all() & (error <= 1e-4 * spread).all())


def _nearest_margins(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """The rows of `Classifier.margins` for the rivals with the largest logits, without building the rest."""
    if logits.shape[1] == 1:
        return (2 * labels - 1).to(logits).view(-1, 1, 1)
    order = logits.nan_to_num().scatter(1, labels[:, None], -math.inf).argsort(descending=True, stable=True)
    weights = logits.new_zeros(len(logits), count, logits.shape[1]).scatter(2, order[:, :count, None], -1)
    return weights.scatter(2, labels.view(-1, 1, 1).expand(-1, count, 1), 1)


def _least(scores: Tensor, samples: int, count: int) -> Tensor:
    """The rows of each sample's lowest-scoring walks."""
    scores = scores.view(samples, -1)
    firsts = scores.shape[1] * torch.arange(samples, device=scores.device)
    return (firsts[:, None] + scores.argsort(stable=True)[:, :count]).flatten()


def _leaky(node: Node[Any], x: Tensor) -> Tensor:
    return activate(node.op, x) + LEAK * (x - x.detach())


def _starts(walks: Walks, directions: Tensor, starts: int, known: Tensor) -> Tensor:
    """Offsets to set out from: down the gradient to the linearised boundary, or at random for restarts."""
    zero = torch.zeros_like(walks.x)
    margins, descent = walks.linearised(zero)
    _, leaky = walks.linearised(zero, {**VALUE_RULES, Activation: _leaky})
    # Where the gradient is nearly flat, the linearised boundary says nothing about the scale.
    scale = walks.length(walks.x)
    scale = scale.where(scale > 0, 1)
    reach = margins / _dot(descent, walks.steepest(descent))
    flat = ~(reach < 1e3 * scale)
    reach = reach.clamp(min=1e-6 * scale).where(~flat, scale)
    heading = descent.where(~flat, leaky.where(leaky.any(1, keepdim=True), directions))
    restart = (torch.arange(len(zero), device=zero.device) % starts > 0)[:, None]
    reach = known.where(restart & known.isfinite(), reach)
    offsets = reach * walks.steepest(directions.where(restart, heading))
    return walks.inside(offsets)


def _walk(
    walks: Walks, offsets: Tensor, strides: tuple[float, float], steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each walk's shortest offset across its boundary (else its last), that offset's length (else inf),
    and an estimate of the boundary's distance."""
    best, shortest = offsets, torch.full_like(offsets[:, :1], math.inf)
    overshoot = torch.full_like(shortest, 0.02)
    for step in range(steps):
        stride = strides[0] * (strides[1] / strides[0]) ** (step / (steps - 1))
        margins, descent = walks.linearised(offsets)
        length, crossed = walks.length(offsets), margins < 0
        keep = (crossed & (length < shortest)) | shortest.isinf()
        best, shortest = offsets.where(keep, best), length.where(keep & crossed, shortest)
        usable = walks.usable(descent, offsets)
        rate = _dot(usable, walks.steepest(usable))
        estimates = (length + margins / rate).clamp(min=length / 2).nan_to_num(math.inf, math.inf)
        # Kinks hold the margin above its linearisation, so a walk that falls short aims further.
        overshoot = (overshoot * torch.where(crossed, 0.5, 1.5)).clamp(1e-4, 0.2)
        wanted = _dot(descent, offsets) + margins + overshoot * length * rate
        # A walk that has yet to cross may double its offset; one that has settles down with its stride.
        limit = torch.where(shortest.isinf(), 2.0, 1 + max(stride, 0.02)).to(length)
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


def _replay_near_boundary(
    classifier: Classifier,
    x: Tensor,
    labels: Tensor,
    domain: Domain,
    rows: Tensor,
    offsets: Tensor,
    offer: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Bisect each offset in float64, then offer points ever further past the boundary until one counts."""
    if not len(rows):
        return
    per_sample = partial(torch.reshape, shape=(-1, *[1] * (x.ndim - 1)))
    samples, own, share = x[rows], labels[rows], x.new_ones(len(rows))
    for halving in range(1, BISECTIONS + 1):
        middle = share - 2.0**-halving
        crossed = classifier.predict(domain.project(samples + per_sample(middle) * offsets)) != own
        share = middle.where(crossed, share)
    offsets = per_sample(share) * offsets
    for overshoot in OVERSHOOTS:
        pending = ~offer(rows, x[rows] + (1 + overshoot) * offsets)
        rows, offsets = rows[pending], offsets[pending]
        if not len(rows):
            return


def _with_room_to_round(domain: Domain) -> Domain:
    """The domain with its ball shrunk by what rounding a point to float32 can move it."""
    if domain.within is None:
        return domain
    rounding = 2 * FLOAT32_UNIT * (float(domain.center.norm()) + domain.within)
    return dataclasses.replace(domain, within=max(domain.within - rounding, domain.within / 2))


def _representable(points: Tensor, domain: Domain) -> Tensor:
    """The points rounded to float32, into the box. An entry stays if no float32 in the box is near it."""
    single = points.float()
    if domain.low is None:
        return single.double().where(single.isfinite(), points)
    inward = torch.where(single < domain.low, math.inf, -math.inf).to(single)
    single = single.where((single >= domain.low) & (single <= domain.high), single.nextafter(inward))
    return single.double().where((single >= domain.low) & (single <= domain.high), points)
