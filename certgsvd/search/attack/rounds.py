"""Minimum-norm attacks. Untrusted: only `record.confirmed` turns a point into a distance."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.radii.classifier import Classifier, Regressor
from certgsvd.core.rigor.rounding import FLOAT32_UNIT
from certgsvd.options import Effort
from certgsvd.search.attack.record import Record
from certgsvd.search.attack.walks import REFINING, SCOUTING, Walks, starting_offsets, walk_to_boundary
from certgsvd.search.cost import ENTRY_COST, pass_cost
from certgsvd.search.folding import RowSpace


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
    Round(1e9, rivals=128, starts=1, scouting_steps=6, walks=3, least_steps=12, steps=50),
    Round(3e9, rivals=16, starts=3, scouting_steps=12, walks=4, least_steps=30, steps=150),
    Round(3e10, rivals=32, starts=10, scouting_steps=25, walks=10, least_steps=100, steps=400),
)
# A higher effort repeats the rounds of a lower one, so it never finds less.

# How many tensor entries a chunk's walks hold: a processor's cache wants few, a GPU many.
CHUNK_ENTRIES = {"cpu": 2**22, "cuda": 2**26}
# How many copies of its input a walk keeps, and how often a step handles each of its entries.
INPUT_COPIES = 6
HANDLINGS = 3
STEEPNESS_STEPS = 8
# The most that finding the first layer's row space may cost: less than it saves on one sample.
BASIS_WORK = 2e8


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
    earlier: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """For each sample, the nearest confirmed counterexample found and an upper bound on its distance.

    Where none is found, these are the sample itself and inf. `domain` is fitted, and `indices` are the
    samples' numbers in their data set, on which (with `seed`) their random starts depend. `earlier` is the
    result at the effort below, if that is at hand.
    """
    start = earlier or (x.clone(), x.new_full((len(x),), math.inf))
    record = Record(network, classifier, x, labels, norm, domain, *start)
    if not len(x):
        return record.points, record.distances
    everyone = torch.arange(len(x), device=x.device)
    standing = everyone[~record.offer(everyone, x)]
    # With no domain in the way, the nearest counterexample in L2 moves only along the first layer's rows.
    free = norm == 2 and not domain.is_bounded
    space = RowSpace.of(classifier.graph, BASIS_WORK) if free else RowSpace(classifier.graph)
    numbers, single = torch.as_tensor(indices).to(x.device), space.graph.to(dtype=torch.float32)
    for number, full in list(enumerate(ROUNDS))[len(effort.rungs) - 1 if earlier else 0 : len(effort.rungs)]:
        plan = _affordable(full, classifier)
        size = max(CHUNK_ENTRIES[x.device.type] // (_entries(single) * plan.rivals * plan.starts), 1)
        for first in range(0, len(standing), size):
            rows = standing[first : first + size]
            noise = _noise(seed, numbers[rows], number, plan, single.input.size)
            offsets, crossed = _search(record, rows, space, single, plan, noise)
            record.offer_near_boundary(rows[crossed], offsets[crossed])
    return record.points, record.distances


def _entries(graph: Graph) -> int:
    return sum(node.size for node in graph.nodes) + INPUT_COPIES * graph.input.size


def _affordable(plan: Round, classifier: Classifier) -> Round:
    """The round cut down to its work, of which scouting takes at most half."""
    graph = classifier.graph
    passes = int(plan.work / (2 * pass_cost(graph) + HANDLINGS * ENTRY_COST * _entries(graph)))
    scouts = max(passes // (2 * plan.scouting_steps), 2)
    rivals = min(plan.rivals, classifier.margin_count, scouts)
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
    record: Record, rows: Tensor, space: RowSpace, single: Graph, plan: Round, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """One round for those samples: each one's shortest offset across a boundary, and whether it has one.

    `single` is the space's graph in float32.
    """
    classifier, x, labels, known = (
        record.classifier,
        record.x[rows],
        record.labels[rows],
        record.distances[rows, None],
    )
    logits, origins = evaluate(classifier.graph, x), space.coordinates(x)
    suits = _suits(classifier, single, origins, logits)
    graph, dtype = (single, torch.float32) if suits else (space.graph, torch.float64)
    scouts = plan.rivals * plan.starts
    weights = _nearest_margins(classifier, x, logits, labels, plan.rivals)
    levels = torch.zeros_like(weights[..., :1])
    if isinstance(classifier, Regressor):
        levels = weights @ labels[..., None] - classifier.tolerance
    margins = (part.repeat_interleave(plan.starts, 1).flatten(0, 1).to(dtype) for part in (weights, levels))
    origins = origins.flatten(1).to(dtype).repeat_interleave(scouts, 0)
    walks = Walks(graph, record.norm, record.inner, origins, *margins)
    directions = noise.to(walks.x).repeat(1, plan.rivals, 1).flatten(0, 1)
    scales = (part.to(dtype).repeat_interleave(scouts, 0) for part in (walks.length(x.flatten(1)), known))
    offsets = starting_offsets(walks, directions, plan.starts, *scales)
    offsets, _, estimates = walk_to_boundary(walks, offsets, SCOUTING, plan.scouting_steps)
    kept = _least(estimates, len(x), plan.walks)
    offsets, lengths, _ = walk_to_boundary(walks.take(kept), offsets[kept], REFINING, plan.steps)
    best = _least(lengths, len(x), 1)
    return space.offsets(offsets[best].double()).view_as(x), lengths[best, 0].isfinite()


def _suits(classifier: Classifier, single: Graph, x: Tensor, logits: Tensor) -> bool:
    """Whether float32 has the range for these samples, and resolves their logits' differences."""
    spread = logits.amax(1) - logits.amin(1) if classifier.rule.threshold is None else logits.abs().amax(1)
    spread = torch.full_like(spread, classifier.tolerance) if isinstance(classifier, Regressor) else spread
    error = (evaluate(single, (x * (1 + 2 * FLOAT32_UNIT)).float()) - logits).abs().amax(1)
    sizes = torch.cat([spread, x.flatten(1).abs().amax(1)])
    in_range = (sizes == 0) | ((sizes > 1e-10) & (sizes < 1e10))
    return bool(in_range.all() & (error <= 1e-4 * spread).all())


def _nearest_margins(classifier: Classifier, x: Tensor, logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """The rows of `Classifier.margins` that are least at the logits, without building the rest."""
    weights = logits.new_zeros(len(logits), count, logits.shape[1])
    if isinstance(classifier, Regressor):
        # All margins are equal at the sample, so the steepest outputs come first, each in both directions.
        order = _steepness(classifier.graph, x).argsort(descending=True, stable=True)
        signs = logits.new_tensor([1, -1]).repeat(len(x), count)[:, :count, None]
        return weights.scatter(2, order.repeat_interleave(2, 1)[:, :count, None], signs)
    if classifier.rule.threshold is not None:
        signs = (2 * labels - 1).to(logits).view_as(logits)
        order = (signs * logits).nan_to_num().argsort(stable=True)[:, :count]
        return weights.scatter(2, order[..., None], signs.gather(1, order)[..., None])
    order = logits.nan_to_num().scatter(1, labels[:, None], -math.inf).argsort(descending=True, stable=True)
    weights = weights.scatter(2, order[:, :count, None], -1)
    return weights.scatter(2, labels.view(-1, 1, 1).expand(-1, count, 1), 1)


def _steepness(graph: Graph, x: Tensor) -> Tensor:
    """How much each output moves for a few small random steps from each sample: (samples, outputs)."""
    steps = np.random.default_rng(0).standard_normal((STEEPNESS_STEPS, 1, *x.shape[1:]))
    sizes = per_sample(1e-4 * (1 + x.flatten(1).abs().amax(1)), x)
    moved = torch.stack([evaluate(graph, x + sizes * step) for step in torch.from_numpy(steps).to(x)])
    return moved.std(0).nan_to_num()


def _least(scores: Tensor, samples: int, count: int) -> Tensor:
    """The rows of each sample's lowest-scoring walks."""
    scores = scores.view(samples, -1)
    firsts = scores.shape[1] * torch.arange(samples, device=scores.device)
    return (firsts[:, None] + scores.argsort(stable=True)[:, :count]).flatten()
