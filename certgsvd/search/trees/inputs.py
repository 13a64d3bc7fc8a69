"""Branch and bound on the input's box. Each subproblem gets a pass of its own, by the core."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.batching import full_chunk, samples_at_once
from certgsvd.core.crown.refinement import unsettled
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import walk
from certgsvd.core.graph.ops import PRODUCTS
from certgsvd.core.trees.subproblems import Duals, Roots, Subproblems
from certgsvd.core.trees.tree import Steps
from certgsvd.search.cost import pass_cost
from certgsvd.search.crown.refining import row_costs
from certgsvd.search.trees.builder import Builder, halves
from certgsvd.search.trees.cases import Cases
from certgsvd.search.trees.frontier import Batch, rows_in
from certgsvd.search.trees.losses import losses
from certgsvd.search.trees.planes import Planes
from certgsvd.search.trees.run import RESERVE, Run

# A clause with more rows tries only its present weights, and those moved towards this many of them.
MOST_TRIED = 8
# A pass takes about so many tensor operations for each node. Its intervals cost so many plain passes, and the
# two ends of an entry so many float32 rows.
CALLS, OTHER_PASSES, ROW_COST = 150, 30, 5
# What the cut adds to them for each input, in multiply-adds.
CUT_COST = 2000
# Even on the smallest graph, a subproblem takes about this much.
LEAST_WORK = 1e5
# A batch takes at most about this much work, so that a deadline is kept.
BATCH_WORK = 1e10
# A small batch is split up to this many times before it is bounded again.
MOST_LEVELS = 4
# A box is not split below this share of its magnitude, where float32 has no more points.
NARROWEST = 2.0**-26


def parts_of(batch: Batch) -> Subproblems:
    return Subproblems(*(batch[name] for name in Subproblems.__dataclass_fields__))


def weigh(
    roots: Roots,
    parts: Subproblems,
    state: State,
    weights: Tensor,
    slopes: Mapping[int, Tensor] | None = None,
) -> tuple[Subproblems, Tensor, Tensor]:
    """Bound each subproblem with weights near its present ones (B, R), and keep the best.

    Returns the subproblems with their new cuts, the weights, and the bounds less their reserve.
    """
    tried, count = weights[:, None], weights.shape[1]
    if count > 1:
        towards = (torch.arange(min(count, MOST_TRIED)) + int(parts.level.ne(0).sum())) % count
        corners = torch.eye(count, dtype=weights.dtype, device=weights.device)[towards].expand(
            len(parts), -1, -1
        )
        tried = torch.cat([tried, corners, tried.lerp(corners, 0.3)], 1)
    bounds, cuts = roots.bound(parts, state, Duals(tried, slopes or {}))
    size = roots.graph.input.size
    low, high = parts.low[:, None, :size], parts.high[:, None, :size]
    spread = (cuts.normal.abs() * (high - low)).sum(2)
    bounds = bounds - RESERVE * (spread + cuts.level.abs())
    # The deepest cut is the one that leaves least of the box.
    depth = ((cuts.normal * torch.where(cuts.normal > 0, low, high)).sum(2) - cuts.level) / spread
    best = torch.where(bounds > 0, math.inf, depth.nan_to_num(-math.inf)).argmax(1)
    rows = torch.arange(len(parts), device=best.device)
    after = Subproblems(
        parts.root, parts.clause, parts.low, parts.high, cuts.normal[rows, best], cuts.level[rows, best]
    )
    return after, tried[rows, best], bounds.amax(1)


def pass_work(roots: Roots, state: State) -> float:
    """About what one subproblem's own pass costs, if it is like those of the state."""
    graph, work = roots.graph, OTHER_PASSES * pass_cost(roots.graph)
    for (index, projections), cost in row_costs(graph, roots.lookback).items():
        if not projections:
            wanted = unsettled(graph, graph.nodes[index], state.known[index])
            work += (ROW_COST * cost + CUT_COST * graph.input.size) * float(wanted.sum()) / len(wanted)
    return work


class InputSplitting:
    def __init__(self, run: Run, roots: Roots, builder: Builder, first: Batch) -> None:
        """`first` has the open cases: their subproblems, `weights` and `bound`."""
        self.run, self.roots, self.builder = run, roots, builder
        graph = roots.graph
        self.free = free_inputs(parts_of(first), graph.input.size).any(0).nonzero()[:, 0]
        self.planes = Planes(graph)
        self.overhead = CALLS * len(graph.nodes) * run.call_work * (2 if self.planes.sizes else 1)
        parts = parts_of(first)
        state = roots.inherited(parts)
        scores, self.each = self._survey(parts, state, first["weights"])[0], self._work(state)
        start = {
            "depth": torch.zeros_like(first["clause"]),
            "scores": scores,
            "tilts": scores.new_zeros(len(scores), self.planes.width, dtype=torch.int8),
            "priority": first["bound"].float(),
        }
        # Other searches may take up the same cases.
        start["node"] = builder.cases(first["root"], first["clause"])
        builder.record(Steps(start["node"], False, first["weights"], {}, None))
        self.cases = Cases(run, first | start)

    def __iter__(self) -> Iterator[None]:
        """Work on the cases, and pause after each batch."""
        graph = self.roots.graph
        while self.cases.going:
            most = min(
                samples_at_once(graph, full_chunk(graph)), int(max(BATCH_WORK, self.overhead) / self.each)
            )
            batch = self._split(self.cases.frontier.take(max(most // 2, 1)))
            for _ in range(MOST_LEVELS - 1):
                if 0 < len(batch["node"]) * self.each < self.overhead / 2:
                    batch = self._split(batch)
            if len(batch["node"]):
                self._bound(batch)
            self.cases.report()
            yield

    def _split(self, batch: Batch) -> Batch:
        parts, rows = parts_of(batch), torch.arange(len(batch["node"]), device=self.free.device)
        low, high = parts.low[:, self.free], parts.high[:, self.free]
        wide = high - low > NARROWEST * torch.maximum(-low, high)
        self.cases.abandoned[parts.clause[~wide.any(1)]] = True
        places = batch["scores"].nan_to_num(0).masked_fill(~wide, -1).argmax(1)
        entries, values = self.free[places], low[rows, places] / 2 + high[rows, places] / 2
        batch["scores"][rows, places] /= 2
        children = self.roots.clipped(halves(parts, entries, values))
        others = {key: value for key, value in batch.items() if key not in vars(parts)}
        both = rows_in(others, rows.repeat(2)) | vars(children)
        both |= {"node": self.builder.split(batch["node"], entries, values), "depth": both["depth"] + 1}
        return rows_in(both, ~children.empty)

    def _bound(self, batch: Batch) -> None:
        parts, state = self.roots.refined(parts_of(batch), self.planes.sizes)
        tilts = self.planes.tuned(self.roots, parts, state, batch["weights"], batch["tilts"])
        parts, weights, bounds = weigh(self.roots, parts, state, batch["weights"], self.planes.slopes(tilts))
        self.builder.record(Steps(batch["node"], True, weights, self.planes.stored(tilts), None))
        (scores, points, excess), self.each = self._survey(parts, state, weights), self._work(state)
        self.run.spend(self.each * len(parts) + self.overhead)
        still = ~((bounds > 0) | parts.empty)
        found = {
            "weights": weights,
            "tilts": tilts,
            "bound": bounds.fmax(batch["bound"]),
            "scores": scores,
            "priority": excess,
        }
        self.cases.frontier.put(rows_in(batch | vars(parts) | found, still))
        widths = (parts.high - parts.low)[still, : points.shape[1]].float()
        self.run.attack_from(points[still], parts.clause[still], widths, excess[still])

    def _work(self, state: State) -> float:
        passes = 2 * len(self.free) + 2 * ROW_COST * self.planes.width
        return max(pass_work(self.roots, state) + passes * self.run.pass_work, LEAST_WORK)

    def _survey(self, parts: Subproblems, state: State, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the model at the middle of each face of each box, and at the corner that the cut points to.

        Returns each free input's score, and the best point with its excess. The
        score is the input's share in the movement of the entries whose ranges matter.
        """
        graph, attack, count = self.roots.graph, self.run.attack, len(self.free)
        low, high = (end[:, : graph.input.size].float() for end in (parts.low, parts.high))
        points = ((low + high) / 2)[:, None].repeat(1, 2 * count + 2, 1)
        faces = torch.arange(count, device=low.device)
        points[:, faces, self.free], points[:, count + faces, self.free] = (
            low[:, self.free],
            high[:, self.free],
        )
        points[:, -1] = torch.where(parts.normal > 0, low, high)
        scores = torch.zeros_like(low[:, self.free])
        stakes = self._stakes(parts, state, weights, points[:, -2])
        for node, value in walk(attack.graph, VALUE_RULES, points.view(-1, *graph.input.shape)):
            if node.index in self.roots.places:
                wanted, value = stakes[node.index], value.reshape(*points.shape[:2], -1)
                moves = (value[:, :-2] - value[:, -2, None]).abs_().unflatten(1, (2, count)).sum(1)
                scores += (moves @ (wanted / moves.sum(1).clamp(min=1e-30))[..., None])[..., 0]
        for extra, weight in (((parts.normal * (high - low)).abs().float(), 0.1), (high - low, 1e-3)):
            scores += weight * torch.nn.functional.normalize(extra[:, self.free], p=1, eps=1e-30)
        least, best = attack.excess(points, parts.clause, value).min(1)
        return scores, points[torch.arange(len(best), device=best.device), best], least

    def _stakes(self, parts: Subproblems, state: State, weights: Tensor, middle: Tensor) -> dict[int, Tensor]:
        """How much each entry's range matters (B, size).

        A split can make a ReLU linear, so all that are not count alike. It never does that to a product, so
        with products each entry counts for its share of the bound's loss.
        """
        graph = self.run.attack.graph
        if not any(isinstance(node.op, PRODUCTS) for node in graph.nodes):
            return {i: unsettled(self.roots.graph, graph.nodes[i], state.known[i]) for i in self.roots.places}
        specs = (weights[:, None] @ self.run.obligation.clauses[parts.clause].outputs.float())[:, 0]
        found = losses(graph, state.known, middle, specs)
        total = torch.cat(list(found.values()), 1).sum(1, keepdim=True).clamp(min=1e-30)
        return {index: loss / total for index, loss in found.items()}


def free_inputs(parts: Subproblems, size: int) -> Tensor:
    """Which inputs (B, size) are not pinned."""
    low, high = parts.low[:, :size], parts.high[:, :size]
    return high - low > NARROWEST * torch.maximum(-low, high)
