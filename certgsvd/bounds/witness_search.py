"""Finds a steep pair of inputs. Untrusted: only `witness.proved_slope` turns a pair into a number."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.bounds.witness import Witness, enclosed_rise, proved_slope, slopes_down
from certgsvd.bounds.witness_ascent import Probes, ascend, free_axes, gradients, lengths, per_sample, unit
from certgsvd.graph.domain import Domain
from certgsvd.graph.graph import Graph
from certgsvd.graph.ops import Conv, ConvTranspose, Dense, MaxPool
from certgsvd.options import Effort, Progress, silent

TASK = "Searching for a witness"


@dataclass(frozen=True)
class Round:
    """One batched ascent of about `work` multiply-adds, or `least_steps` from one start if that is more."""

    work: float
    least_steps: int
    most_steps: int
    most_starts: int


ROUNDS = (Round(8e9, 5, 40, 64), Round(4e10, 20, 120, 256), Round(3e11, 100, 400, 512))
# A higher effort repeats the rounds of a lower one, so it never finds less.
ROUND_COUNTS = {Effort.FAST: 1, Effort.BALANCED: 2, Effort.THOROUGH: 3}

# What handling one entry of one node costs, in multiply-adds.
ENTRY_COST = 30


def find_witness(
    graph: Graph, domain: Domain, effort: Effort, seed: int = 0, progress: Progress = silent
) -> Witness:
    """The steepest pair found in the domain, with its proved slope. The same seed gives the same pair."""
    domain = domain.fitted(graph.input.shape, graph.device)
    middle = domain.middle(graph.input.shape).to(graph.device)
    best = Witness(middle.cpu(), middle.cpu(), 0.0)
    generator = torch.Generator().manual_seed(seed)
    rounds, cost = ROUNDS[: ROUND_COUNTS[effort]], _pass_cost(graph)
    dtype = _search_dtype(graph, _starts(graph, domain, 1, generator)[0])
    rounded = graph.to(dtype=dtype)
    for number, plan in enumerate(rounds):
        # A step carries a value and a tangent, forward and back.
        affordable = int(plan.work / (4 * cost))
        steps = min(max(affordable // 4, plan.least_steps), plan.most_steps)
        start, scales = _starts(graph, domain, min(max(affordable // steps, 1), plan.most_starts), generator)

        def report(done: float, number: int = number) -> None:
            progress(TASK, (number + done) / len(rounds))

        probes = ascend(rounded, dtype, domain, start, scales, steps, report)
        best = _improved(best, graph, domain, probes, passes=int(plan.work / (16 * cost)))
    progress(TASK, 1.0)
    return best


def _pass_cost(graph: Graph) -> float:
    """About how many multiply-adds one sample's forward pass takes."""
    cost = 0.0
    for node in graph.nodes:
        cost += ENTRY_COST * node.size * (node.op.windows.shape[1] if isinstance(node.op, MaxPool) else 1)
        if isinstance(node.op, Dense | Conv | ConvTranspose):
            cost += node.size * node.op.weight[0].numel()
    return cost


def _search_dtype(graph: Graph, start: Probes) -> torch.dtype:
    """float32, unless the model's gain leaves it too little range."""
    single = graph.to(dtype=torch.float32)
    _, in_v = gradients(single, start.points.float(), start.directions.float(), 1.0)
    return torch.float32 if 1e-12 < lengths(in_v) < 1e12 else torch.float64


def _starts(graph: Graph, domain: Domain, count: int, generator: torch.Generator) -> tuple[Probes, Tensor]:
    """Random probes around the domain's middle, and the scale, entry by entry, at which each lies."""
    shape = graph.input.shape
    noise = torch.randn(2, count, *shape, generator=generator, dtype=torch.float64).to(graph.device)
    # A low-discrepancy sequence, so that even a few starts spread over the scales.
    spread = (0.5 + torch.arange(count).to(noise) * (math.sqrt(5) - 1) / 2) % 1
    if domain.is_bounded:
        scales = per_sample(10 ** (-spread), noise[0]) * _half_widths(domain)
    else:
        scales = per_sample(10 ** (1 - 3 * spread), noise[0])
    offsets = scales * noise[0]
    # The middle itself, where a model that saturates at every one of these scales may still be steep.
    offsets[3:4] = 0
    points = domain.project(domain.middle(shape).to(noise) + offsets)
    return Probes(points, unit(noise[1] * free_axes(domain)), noise.new_zeros(count)), scales


def _half_widths(domain: Domain) -> Tensor:
    low, high = domain.hull()
    halves = high / 2 - low / 2
    return halves if domain.within is None else halves.clamp(max=domain.within / math.sqrt(low.numel()))


def _improved(best: Witness, graph: Graph, domain: Domain, probes: Probes, passes: int) -> Witness:
    """The better of `best` and of the pairs that about so many passes can make from the probes."""
    for index in probes.gains.argsort(descending=True, stable=True)[: min(1 + passes // 64, 4)]:
        if probes.gains[index] < best.slope:
            break
        point, direction = probes.points[index, None], probes.directions[index, None]
        pairs = _pairs(domain, point, direction, _step_lengths(point, min(max(passes // 4, 3), 24)))
        first, second = pairs.chunk(2)
        top = slopes_down(enclosed_rise(graph, pairs), pairs).argmax()
        slope = proved_slope(graph, domain, first[top], second[top])
        if slope > best.slope:
            best = Witness(first[top].cpu().clone(), second[top].cpu().clone(), slope)
    return best


def _step_lengths(point: Tensor, count: int) -> Tensor:
    return lengths(point).clamp(min=1e-3) * torch.logspace(0, -30, count, base=2).to(point)


def _pairs(domain: Domain, point: Tensor, direction: Tensor, steps: Tensor) -> Tensor:
    """The first points, then the second points, of one pair for each step length."""
    reach = per_sample(steps, point) * direction / 2
    if domain.low is not None:
        # Moving the pair inward keeps its direction, which clamping its ends would not.
        point = point.clamp(domain.low + reach.abs(), domain.high - reach.abs())
    return domain.project(torch.cat([point - reach, point + reach]))
