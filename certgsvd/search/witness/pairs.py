"""Finds a steep pair of inputs. Untrusted: only the core's enclosures turn a pair into a number."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.jacobians.check import free_positions
from certgsvd.core.lipschitz.witness import enclosed_rise, slopes_down
from certgsvd.core.options import Progress, silent
from certgsvd.domains import free_axes, project
from certgsvd.options import Effort
from certgsvd.search.cost import pass_cost
from certgsvd.search.folding import FreeInputs
from certgsvd.search.witness.ascent import Candidates, aligned, ascend
from certgsvd.search.witness.derivatives import gradients, jacobians, jacobians_at_once
from certgsvd.search.witness.digits import Witness, proved_witness
from certgsvd.vectors import lengths, unit, uphill

TASK = "Searching for a witness"


@dataclass(frozen=True)
class Round:
    """One batched ascent of about `work` multiply-adds, or `least_steps` from one start if that is more."""

    work: float
    least_steps: int
    most_steps: int
    most_starts: int


ROUNDS = (Round(8e9, 5, 40, 256), Round(4e10, 20, 120, 512), Round(3e11, 100, 400, 1024))

# What visiting a node costs, in multiply-adds.
NODE_COST = 1e6

MOST_ALIGNING_STEPS = 100
MOST_GENERATIONS = 3
# The scale of a restart over that of a first start.
NEARBY = 0.1

# A short pair's length over its distance from 0, and the gain over the best slope that earns it a proof.
SHORT_STEP = 2.0**-22
WORTHWHILE = 1 + 5e-7
# Of the points that another search offers so many are tried, and the best must be so much steeper.
MOST_POINTS, STEEPER = 256, 1 + 2e-5
MOST_LENGTHS = 24


def find_witness(
    graph: Graph, domain: Domain, effort: Effort, seed: int = 0, progress: Progress = silent, norm: float = 2
) -> Witness:
    """The steepest pair x, x′ found in the domain, with a proved slope ≤ ‖f(x) − f(x′)‖/‖x − x′‖.

    An ascent finds points and directions where the Jacobian is large, and pairs of several lengths are laid
    along those. The same seed gives the same pair.
    """
    domain = domain.fitted(graph.input.shape, graph.device)
    free = FreeInputs.of(graph, domain)
    best = Witness(free.middle.cpu(), free.middle.cpu(), 0.0)
    generator = torch.Generator().manual_seed(seed)
    rounds, cost = ROUNDS[: len(effort.rungs)], pass_cost(graph)
    dtype = search_dtype(free.graph, random_starts(free.graph, free.domain, 1, generator)[0])
    rounded = free.graph.to(dtype=dtype)
    steepest: list[Candidates] = []
    for number, plan in enumerate(rounds):

        def report(done: float, number: int = number) -> None:
            progress(TASK, (number + done) / len(rounds))

        candidates = _climb(rounded, dtype, free.domain, plan, generator, report, norm)
        passes = int(plan.work / (16 * cost))
        top, *others = _steepest(candidates, min(1 + passes // 64, 4))
        for candidate in (
            aligned(rounded, dtype, free.domain, top, min(passes, MOST_ALIGNING_STEPS) * (norm == 2)),
            *others,
        ):
            steepest.append(candidate)
            pair = _best_in_float64(graph, domain, free, candidate, min(passes // 4, MOST_LENGTHS), norm)
            best = _better(best, graph, domain, pair, norm)
    del rounded
    # A short pair's slope is about its candidate's gain, but may take many digits to prove.
    for candidate in sorted(steepest, key=lambda candidate: -float(candidate.gains)):
        best = _with_short_pair(best, graph, domain, free, candidate, norm)
    progress(TASK, 1.0)
    return best


def steepest_at(best: Witness, graph: Graph, domain: Domain, points: Tensor, norm: float) -> Witness:
    """That witness, or a steeper pair at one of the first flat `points`, which lie near the fitted domain."""
    free, shape = free_positions(graph, domain), graph.input.shape
    if not len(points := points[: min(jacobians_at_once(graph, free), MOST_POINTS)]):
        return best
    points = project(domain, points.view(-1, *shape))
    matrices = jacobians(graph, points, free).nan_to_num(0, 0, 0)
    gain, top = torch.linalg.matrix_norm(matrices, norm).max(0, keepdim=True)
    if not gain > STEEPER * best.slope:
        return best
    matrix = matrices[top][0]
    if norm == 2:
        along = torch.linalg.svd(matrix, full_matrices=False).Vh[0]
    else:
        along = matrix.abs().sum(0) if norm == 1 else matrix[matrix.abs().sum(1).argmax()]
    direction = points.new_zeros(graph.input.size).index_copy(0, free, uphill(along[None], norm)[0][0])
    candidate = Candidates(points[top], direction.view(1, *shape), gain)
    whole = FreeInputs(graph, domain, points[0])
    pair = _best_in_float64(graph, domain, whole, candidate, MOST_LENGTHS, norm)
    return _with_short_pair(_better(best, graph, domain, pair, norm), graph, domain, whole, candidate, norm)


def _with_short_pair(
    best: Witness, graph: Graph, domain: Domain, free: FreeInputs, candidate: Candidates, norm: float
) -> Witness:
    if not candidate.gains > WORTHWHILE * best.slope:
        return best
    return _better(
        best, graph, domain, pairs_along(free, candidate, candidate.gains.new_tensor([SHORT_STEP])), norm
    )


def _climb(
    graph: Graph,
    dtype: torch.dtype,
    domain: Domain,
    plan: Round,
    generator: torch.Generator,
    report: Callable[[float], None],
    norm: float,
) -> Candidates:
    """One round's ascent. Work that a small model leaves over goes to restarts near the steepest points."""
    # A step carries a value and a tangent, forward and back.
    step_cost, visits = 4 * pass_cost(graph), NODE_COST * len(graph.nodes)
    affordable = int(plan.work / step_cost)
    steps = min(max(min(affordable // 4, int(plan.work / visits)), plan.least_steps), plan.most_steps)
    count = min(max(affordable // steps, 1), plan.most_starts)
    spent = steps * (count * step_cost + visits)
    generations = min(max(int(plan.work / spent), 1), MOST_GENERATIONS)
    candidates, scales = random_starts(graph, domain, count, generator)
    for generation in range(generations):

        def report_part(done: float, generation: int = generation) -> None:
            report((generation + done) / generations)

        if generation:
            candidates, scales = _restarts(graph, domain, candidates, generator)
        candidates = ascend(graph, dtype, domain, candidates, scales, steps, report_part, norm)
    return candidates


def _restarts(
    graph: Graph, domain: Domain, candidates: Candidates, generator: torch.Generator
) -> tuple[Candidates, Tensor]:
    """The steepest eighth of the candidates, and new ones scattered around them, with their scales."""
    fresh, scales = random_starts(graph, domain, len(candidates.gains), generator)
    elite = candidates.gains.argsort(descending=True, stable=True)[: 1 + len(candidates.gains) // 8]
    parents = elite.repeat(8)[: len(candidates.gains)]
    offsets = NEARBY * (fresh.points - domain.middle(graph.input.shape).to(scales))
    offsets[: len(elite)] = 0
    return Candidates(
        project(domain, candidates.points[parents] + offsets), candidates.directions[parents], fresh.gains
    ), NEARBY * scales


def search_dtype(graph: Graph, start: Candidates) -> torch.dtype:
    """float32, unless the model's gain leaves it too little range."""
    single = graph.to(dtype=torch.float32)
    _, in_v = gradients(single, start.points.float(), start.directions.float(), 1.0)
    return torch.float32 if 1e-12 < lengths(in_v) < 1e12 else torch.float64


def random_starts(
    graph: Graph, domain: Domain, count: int, generator: torch.Generator
) -> tuple[Candidates, Tensor]:
    """Random candidates around the domain's middle, and the scale, entry by entry, at which each lies."""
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
    points = project(domain, domain.middle(shape).to(noise) + offsets)
    return Candidates(points, unit(noise[1] * free_axes(domain)), noise.new_zeros(count)), scales


def _half_widths(domain: Domain) -> Tensor:
    low, high = domain.hull()
    halves = high / 2 - low / 2
    return halves if domain.within is None else halves.clamp(max=domain.within / math.sqrt(low.numel()))


def _steepest(candidates: Candidates, count: int) -> list[Candidates]:
    order = candidates.gains.argsort(descending=True, stable=True)[:count]
    return [
        Candidates(candidates.points[i, None], candidates.directions[i, None], candidates.gains[i, None])
        for i in order
    ]


def _better(best: Witness, graph: Graph, domain: Domain, pair: Tensor | None, norm: float) -> Witness:
    if pair is None:
        return best
    first, second = pair.cpu().clone()
    found = proved_witness(graph, domain, first, second, norm=norm)
    return found if found.slope > best.slope else best


def _best_in_float64(
    graph: Graph, domain: Domain, free: FreeInputs, candidate: Candidates, count: int, norm: float
) -> Tensor | None:
    """Of so many pairs of different lengths, the steepest that float64 balls prove, if there is one."""
    if count == 0:
        return None
    pairs = pairs_along(
        free, candidate, torch.logspace(0, -30, count, base=2, dtype=torch.float32).to(candidate.points)
    )
    slope, top = slopes_down(enclosed_rise(graph, pairs, 0, domain), pairs, norm).max(0)
    return torch.stack([half[top] for half in pairs.chunk(2)]) if slope > 0 else None


def pairs_along(free: FreeInputs, candidate: Candidates, shares: Tensor) -> Tensor:
    """The first points, then the second points, of pairs as long as those shares of the candidate's ‖x‖."""
    domain, point = free.domain, candidate.points
    reach = per_sample(shares * lengths(point).clamp(min=1e-3), point) * candidate.directions / 2
    if domain.low is not None:
        # Moving the pair inward keeps its direction, which clamping its ends would not.
        point = point.clamp(domain.low + reach.abs(), domain.high - reach.abs())
    return free.whole(project(domain, torch.cat([point - reach, point + reach])))
