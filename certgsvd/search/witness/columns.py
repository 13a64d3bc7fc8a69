"""Finds a steep pair of inputs along each column of a GSVD's U. Untrusted: the core proves their slopes.

The slope of a pair along the column u is uᵀ(f(x) − f(x′))/‖x − x′‖.
"""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.core.gsvd import Witnesses, check_witnesses, slopes_along
from certgsvd.core.lipschitz.witness import enclosed_rise
from certgsvd.core.options import Progress
from certgsvd.core.rigor.ball import Ball
from certgsvd.domains import free_axes, project
from certgsvd.options import Effort
from certgsvd.search.cost import pass_cost
from certgsvd.search.folding import FreeInputs
from certgsvd.search.witness.ascent import Candidates, ascend
from certgsvd.search.witness.digits import proved_witness
from certgsvd.search.witness.pairs import NODE_COST, ROUNDS, Round, pairs_along, random_starts, search_dtype
from certgsvd.vectors import lengths, unit

TASK = "Searching for the witnesses of σ"
# The pairs are stored whole, so a large model gets them for the leading columns only.
MOST_ENTRIES = 2**23
MOST_STARTS, MOST_TURNS = 16, 40
# The lengths at which a pair is laid along its direction, as shares of its distance from 0.
SHARES = (2.0**-1, 2.0**-6, 2.0**-12, 2.0**-20)
# Where float64 proves less than this share of a slope, more digits are tried.
RESOLVED = 0.9
# What a claim leaves over, so that another machine proves it too: radii of its enclosure, and a share.
SPARE_RADII, SPARE_SHARE = 4, 2.0**-30


@torch.no_grad()
def find_witnesses(
    graph: Graph,
    domain: Domain,
    U: Tensor,
    anchor: Tensor | None,
    effort: Effort,
    seed: int,
    progress: Progress,
) -> Witnesses:
    """Checked pairs for as many leading columns as the effort affords. With an `anchor`, each ends there."""
    plan, domain = ROUNDS[len(effort.rungs) - 1], domain.fitted(graph.input.shape, graph.device)
    affordable = int(plan.work / (4 * pass_cost(graph) * plan.least_steps))
    U = U[:, : max(min(affordable, MOST_ENTRIES // (2 * graph.input.size)), 1)].to(graph.device)
    if anchor is None:
        tries = _between_any(graph, domain, U.T, plan, seed, progress)
    else:
        tries = _from_anchor(graph, domain, U.T, anchor.to(graph.device), plan, seed, progress)
    found = _steepest(graph, domain, U, tries, 0)
    seen = _slopes(graph, U.T, *tries[-1].chunk(2))
    if (found.slopes < RESOLVED * seen.cpu()).any():
        pair = tries[-1].unflatten(0, (2, -1))[:, int((found.slopes / seen.cpu()).nan_to_num(1).argmin())]
        digits = proved_witness(graph, domain, *pair).digits
        if 0 < digits**2 * len(tries[-1]) * pass_cost(graph) <= 4 * plan.work:
            with contextlib.suppress(OverflowError):
                finer = _steepest(graph, domain, U, tries[-1:], digits)
                found = max(
                    found, finer, key=lambda own: float((own.slopes / seen.cpu()).nan_to_num(0, 0, 0).sum())
                )
    check_witnesses(graph, domain, U, found)
    progress(TASK, 1.0)
    return found


def _size(graph: Graph, columns: int, plan: Round) -> tuple[int, int]:
    """The steps of an ascent, and its starts for each column."""
    if not graph.nonlinear:
        return 1, 1
    affordable = int(plan.work / (4 * pass_cost(graph) * columns))
    steps = min(affordable // 2, int(plan.work / (NODE_COST * len(graph.nodes))))
    steps = min(max(steps, plan.least_steps), plan.most_steps)
    return steps, min(max(affordable // steps, 1), MOST_STARTS, max(plan.most_starts // columns, 1))


def _between_any(
    graph: Graph, domain: Domain, columns: Tensor, plan: Round, seed: int, progress: Progress
) -> list[Tensor]:
    """Batches of pairs, ever shorter, along the steepest gradient that an ascent finds for each column."""
    free, count = FreeInputs.of(graph, domain), len(columns)
    steps, starts = _size(graph, count, plan)
    start, scales = random_starts(
        free.graph, free.domain, count * starts, torch.Generator().manual_seed(seed)
    )
    dtype = search_dtype(free.graph, replace(start, points=start.points[:1], directions=start.directions[:1]))
    found = ascend(
        free.graph.to(dtype=dtype),
        dtype,
        free.domain,
        start,
        scales,
        steps,
        lambda done: progress(TASK, done),
        2,
        columns.repeat_interleave(starts, 0),
    )
    top = _tops(found.gains, count)
    # A pair rises from its second point to its first.
    best = Candidates(found.points[top], -found.directions[top], found.gains[top])
    return [pairs_along(free, best, columns.new_full((count,), share)) for share in SHARES]


def _from_anchor(
    graph: Graph, domain: Domain, columns: Tensor, anchor: Tensor, plan: Round, seed: int, progress: Progress
) -> list[Tensor]:
    """Two batches of pairs: from the longest starts, and the steepest of all.

    Each start keeps its distance from the anchor, and turns towards the gradient at its end.
    """
    count, (steps, starts) = len(columns), _size(graph, len(columns), plan)
    steps, starts = min(steps, MOST_TURNS), max(starts - starts % 2, 2)
    # Starts alternate between raising and lowering the output.
    numbers = torch.arange(starts, device=graph.device).repeat(count)
    signs, readouts = (1 - 2 * (numbers % 2)).double(), columns.repeat_interleave(starts, 0)
    low, high = domain.hull()
    reach = domain.within or float(lengths((high - anchor).maximum(anchor - low)[None]))
    x = anchor.expand(len(numbers), *anchor.shape)
    distances, origin = per_sample(reach * 0.4 ** (numbers // 2).double(), x), evaluate(graph, anchor[None])
    best, gains, direction = x, torch.zeros_like(signs), torch.zeros_like(x)
    # Where the model is flat, the two starts of one length leave in opposite directions.
    noise = torch.randn(
        len(x) // 2, *anchor.shape, generator=torch.Generator().manual_seed(seed), dtype=x.dtype
    )
    scattered = noise.to(x).repeat_interleave(2, 0) * per_sample(signs, x) * free_axes(domain)
    for step in range(steps + 1):
        progress(TASK, step / (steps + 1))
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            rises = signs * ((evaluate(graph, point) - origin) * readouts).sum(1)
            (gradient,) = torch.autograd.grad(rises.sum(), point)
        slopes = (rises.detach().abs() / lengths(x - anchor)).nan_to_num(0, 0, 0)
        best, gains = torch.where(per_sample(slopes > gains, x), x, best), gains.maximum(slopes)
        direction = unit(direction + unit(gradient * free_axes(domain)))
        direction = direction.where(per_sample(lengths(direction) > 0, x), unit(scattered))
        x = project(domain, anchor + distances * direction)
    longest = _tops(gains * (numbers < 2), count)
    return [torch.cat([best[top], anchor.expand_as(best[top])]) for top in (longest, _tops(gains, count))]


def _tops(gains: Tensor, count: int) -> Tensor:
    """The place of each column's best start."""
    rows = gains.view(count, -1)
    return rows.argmax(1) + rows.shape[1] * torch.arange(count, device=gains.device)


def _slopes(graph: Graph, columns: Tensor, first: Tensor, second: Tensor) -> Tensor:
    rises = ((evaluate(graph, first) - evaluate(graph, second)) * columns).sum(1)
    return (rises.abs() / lengths(first - second)).nan_to_num(0, 0, 0)


def _steepest(graph: Graph, domain: Domain, U: Tensor, tries: list[Tensor], digits: int) -> Witnesses:
    """Each column's best pair, by what those digits prove. One outside the domain gives way to no pair."""
    proved, kept = [], []
    for pairs in tries:
        first, second = pairs.chunk(2)
        second = second.where(
            per_sample(domain.contains(second), second), domain.middle(graph.input.shape).to(second)
        )
        pairs = torch.cat([first.where(per_sample(domain.contains(first), first), second), second])
        rise = enclosed_rise(graph, pairs, digits, domain)
        proved.append(slopes_along(U, Ball(rise.mid, SPARE_RADII * rise.rad), pairs))
        kept.append(pairs.unflatten(0, (2, -1)))
    slopes, top = torch.stack(proved).max(0)
    pairs = torch.stack(kept)[top, :, torch.arange(len(top), device=top.device)].transpose(0, 1)
    return Witnesses(pairs.cpu().contiguous(), slopes.cpu() * (1 - SPARE_SHARE), digits)
