"""Closes the bracket on each end of a model's outputs, by asking the engine about ever closer limits.

An end's *bound* is proved, its *attained* value is the least one seen, and its *gap* lies between the two.
A search that runs out of work proves nothing. So the limits approach from the safe side: each round divides
the widest gaps by their *strides*, which grow while rounds stay cheap and shrink where one fails.
A *wall* is a limit that the engine gave up on with work to spare.
"""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from certgsvd.core.claims.ranges import ends_at, obligation_for
from certgsvd.core.crown.propagation import Problem, margin_bounds
from certgsvd.core.crown.region import Region
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.options import Arithmetic, Progress
from certgsvd.core.trees.check import Tree
from certgsvd.core.trees.obligations import Obligation
from certgsvd.domains import project, representable
from certgsvd.search.cost import pass_cost
from certgsvd.search.crown import refining
from certgsvd.search.crown.domains import refuse_poles
from certgsvd.search.trees.attack import Attack
from certgsvd.search.trees.engine import Limits, Outcome, decide

# The first limits lie these shares of their size below CROWN's bounds. Each is for the ends that are left.
RESERVES = (1e-7, 1e-3, 1.0)
# A round may take as much work as all before it, and at least this.
LEAST_ROUND_WORK = 2e10
# One end's part in a round costs at least about so many passes through the model.
END_PASSES = 300
FIRST_STRIDE, LEAST_STRIDE, MOST_STRIDE = 8.0, 1.01, 1e3
# A stride below this is not worth a round so near a wall.
WALL_STRIDE = 1.2
# A round takes the ends that promise at least this share of the best one's gain.
FAIR_SHARE = 0.1
# No limit comes nearer to an attained value than so many times what rounding takes at a single input.
ROUNDINGS, FLOOR_POINTS = 1.5, 8
ATTACK_WORK, ATTACK_ENTRIES, ATTACK_STEPS, MOST_STARTS = 2e10, 2**22, 40, 32


class Brackets:
    """`bounds` and `attained` are (2n,), on the CPU. `points` has the input behind each attained value."""

    def __init__(
        self,
        graph: Graph,
        domain: Domain,
        arithmetic: Arithmetic,
        limits: Limits,
        seed: int,
        progress: Progress,
    ) -> None:
        self.graph, self.domain, self.arithmetic = graph, domain, arithmetic
        self.limits, self.seed, self.progress, self.work = limits, seed, progress, 0.0
        self._started = time.monotonic()
        self.bounds = torch.full((2 * graph.output.size,), -math.inf, dtype=torch.float64)
        self.attained, self.points = -self.bounds, dict[int, Tensor]()
        self._proofs: dict[int, list[tuple[Tree, Tensor]]] = {}
        self._specs = self._obligation(torch.zeros_like(self.bounds)).clauses.outputs[:, 0]
        refuse_poles(graph, Region.of_domain(domain), arithmetic)
        self._offer(domain.middle(graph.input.shape)[None])
        if not self.attained.isfinite().all():
            raise InputError(
                "the model's output at the domain's middle is not finite; check the inputs' units"
            )

    @property
    def trees(self) -> list[tuple[Tree, Tensor]]:
        """The trees of the rounds that proved the present bounds, each with the limits that it is about."""
        return list({id(pair): pair for own in self._proofs.values() for pair in own}.values())

    @property
    def over(self) -> bool:
        return self.work >= self.limits.work or time.monotonic() >= self.limits.deadline

    @property
    def spreads(self) -> Tensor:
        """For each end, the distance between its output's two attained values."""
        return -(self.attained + self.attained.roll(self.graph.output.size))

    def start(self) -> None:
        """CROWN's bounds, whatever the limits, and an attack on each end."""
        self.progress("Bounding the outputs", 0.0)
        bounds = self._crown(Region.of_domain(self.domain))
        sizes = bounds.abs() + (self.attained - bounds).abs() + 1e-100
        for reserve in RESERVES:
            limits = bounds - reserve * sizes
            if len(ends := (limits.isfinite() & self.bounds.isinf()).nonzero()[:, 0]):
                self._decide(ends, limits, Limits(work=1, memory=self.limits.memory))
        self.progress("Attacking", 0.0)
        self._attack(torch.arange(len(bounds)), afresh=True)
        self._attack(torch.arange(len(bounds)), afresh=False)

    def reach(self, required: Tensor) -> None:
        """Try to prove those bounds (2n,), until one is seen to be false."""
        ends = (self.bounds < required).nonzero()[:, 0]
        if len(ends) and not (self.over or (self.attained < required).any()):
            self._decide(ends, required, self._within(math.inf), stop=True)

    def close(self, gap: float) -> Tensor:
        """Narrow each gap to gap/2 of its spread, within the limits. Returns rounding's floors (2n,)."""
        strides, before = torch.full_like(self.bounds, FIRST_STRIDE), 0.0
        floors, walls = self._floors(), torch.full_like(self.bounds, math.inf)
        first = (self.attained - self.bounds).nan_to_num(0, 0)
        while not self.over:
            # An output that is not seen to vary has no spread to measure its gap by.
            scales = self.spreads.where(self.spreads > floors, first)
            gaps, goals = self.attained - self.bounds, (gap / 2 * scales).maximum(floors)
            steps = self._below(walls, strides)
            gains = (1 - 1 / steps) * gaps / (self.spreads + floors)
            gains = gains.where((gaps > goals) & gaps.isfinite(), 0)
            if not gains.any():
                break
            allowed = max(LEAST_ROUND_WORK, self.work)
            count = max(int(allowed / (END_PASSES * pass_cost(self.graph))), 1)
            ends = gains.argsort(descending=True, stable=True)[:count]
            ends = ends[gains[ends] >= FAIR_SHARE * gains.max()]
            # Just inside the goal, which leaves room for a slightly better attained value.
            attained = self.attained.clone()
            limits = attained - (gaps / steps).maximum(0.9 * goals)
            outcome = self._decide(ends, limits, self._within(allowed))
            refuted = torch.tensor(list(outcome.counterexamples), dtype=torch.int64)
            self._attack(refuted, afresh=False)
            failed = ends[~outcome.proved[ends] & ~torch.isin(ends, refuted)]
            growth = (
                2.0
                if outcome.work < max(2 * before, allowed / 20)
                else 1.0
                if outcome.work < allowed / 2
                else 0.5
            )
            strides = strides.where(~outcome.proved, strides**growth).clamp(max=MOST_STRIDE)
            # Where one better input was hidden, more may be, and each would cost a round with no proof.
            strides[refuted] = (gaps / (attained - limits))[refuted].sqrt().clamp(min=2)
            if outcome.work >= allowed:
                strides[failed] = self._retreat(limits, outcome)[failed]
            else:
                walls[failed] = limits[failed]
            before = outcome.work
        return floors

    def _retreat(self, limits: Tensor, outcome: Outcome) -> Tensor:
        """The strides after a round that ran out of work."""
        gaps = self.attained - self.bounds
        halfway = (gaps / (self.attained - limits)).sqrt()
        # The same work again would prove the bound that the worst open subproblem has reached.
        reached = 0.99 * gaps / (self.attained - limits - outcome.lowest.clamp(max=0))
        return reached.where(reached > halfway**0.1, halfway).nan_to_num(1).clamp(min=LEAST_STRIDE)

    def _below(self, walls: Tensor, strides: Tensor) -> Tensor:
        """The strides, cut to go at most halfway to the walls. One of 1 gives its end up."""
        halfway = ((self.attained - self.bounds) / (self.attained - walls).clamp(min=0)).sqrt()
        return strides.fmin(halfway).where(halfway > WALL_STRIDE, 1)

    def _floors(self) -> Tensor:
        """The gaps (2n,) that rounding may leave, judged at a few of the attained inputs."""
        count = len(self.bounds)
        affordable = min(max(int(LEAST_ROUND_WORK / (count * pass_cost(self.graph))), 1), FLOOR_POINTS)
        losses = torch.zeros_like(self.bounds)
        for end in () if self.over else range(0, count, math.ceil(count / affordable)):
            point = self.points[end][None].to(self.graph.device)
            seen = ends_at(self.graph, point)[0][0].cpu()
            losses = losses.maximum(seen - self._crown(Region.of_boxes(point, point)))
        sizes = self.attained.abs() + self.spreads + 1e-3 * (self.attained - self.bounds).nan_to_num(0, 0)
        return ROUNDINGS * losses + RESERVES[0] * sizes + 1e-100

    def _crown(self, region: Region) -> Tensor:
        self.work += len(self._specs) * pass_cost(self.graph)
        problem = Problem(self.graph, region, self.arithmetic)
        return margin_bounds(problem, self._specs[None], refining.within_budget(self.graph))[0].cpu()

    def _obligation(self, limits: Tensor) -> Obligation:
        return obligation_for(self.graph, self.domain, self.arithmetic, limits.nan_to_num(0, 0, 0))

    def _within(self, work: float) -> Limits:
        return replace(self.limits, work=min(work, self.limits.work - self.work))

    def _report(self, doing: str, done: float) -> None:
        """The engine's own share starts again in every round, so this gives the share of the limits."""
        elapsed = (time.monotonic() - self._started) / max(self.limits.deadline - self._started, 1e-9)
        self.progress("Narrowing the ranges", min(max(self.work / self.limits.work, elapsed), 1.0))

    def _decide(self, ends: Tensor, limits: Tensor, within: Limits, stop: bool = False) -> Outcome:
        def confirm(points: Tensor, clauses: Tensor) -> list[Tensor | None]:
            self._offer(points)
            return [
                self.points[end] if self.attained[end] < limits[end] else None for end in clauses.tolist()
            ]

        obligation = self._obligation(limits)
        outcome = decide(
            obligation,
            confirm,
            within,
            seed=self.seed,
            progress=self._report,
            clauses=ends.to(self.graph.device),
            stop_at_counterexample=stop,
        )
        self.work += outcome.work
        proved = outcome.proved.nonzero()[:, 0]
        found = [(tree, obligation.clauses.limits[:, 0].cpu()) for tree in outcome.trees]
        self._proofs |= dict.fromkeys(proved.tolist(), found)
        self.bounds[proved] = limits[proved]
        return outcome

    def _offer(self, candidates: Tensor) -> None:
        """Note the ends at those points (K, *shape), or at the nearest that the domain and float32 hold."""
        inside = project(self.domain, candidates.to(self.graph.device, torch.float64))
        rounded = representable(inside, self.domain)
        points = torch.cat([rounded, inside[~self.domain.contains(rounded)]])
        if not len(points := points[self.domain.contains(points)]):
            return
        values, rows = ends_at(self.graph, points)[0].nan_to_num(math.inf, math.inf, math.inf).cpu().min(0)
        better = (values < self.attained).nonzero()[:, 0]
        kept = {row: points[row].to("cpu", copy=True) for row in set(rows[better].tolist())}
        self.points |= {
            end: kept[row] for end, row in zip(better.tolist(), rows[better].tolist(), strict=True)
        }
        self.attained[better] = values[better]

    def _attack(self, ends: Tensor, afresh: bool) -> None:
        """By gradient descent: from random points, or with short steps from the best so far."""
        graph, walks = self.graph, ATTACK_WORK / (2 * ATTACK_STEPS * pass_cost(self.graph))
        if not len(ends := ends[: max(int(walks), 2)]):
            return
        starts = min(max(int(walks / len(ends)), 1), MOST_STARTS) if afresh else 1
        # The attack stops at its limits, so these are out of its reach, but near enough for float32.
        attack = Attack(self._obligation(self.attained - 4 * self.spreads), self.seed)
        for part in ends.split(max(ATTACK_ENTRIES // (8 * starts * max(n.size for n in graph.nodes)), 1)):
            if time.monotonic() >= self.limits.deadline:
                return
            clauses, widths = part.to(graph.device), None
            if afresh:
                points = attack.random(clauses, 8 * starts, starts)
            else:
                points = (
                    torch.stack([self.points[end] for end in part.tolist()])
                    .to(attack.low)
                    .view(len(part), 1, -1)
                )
                widths = (attack.high - attack.low).expand(len(part), -1) / 16
            self._offer(attack.descend(points, clauses, ATTACK_STEPS, widths)[0].view(-1, *graph.input.shape))
            self.work += 2 * len(part) * starts * ATTACK_STEPS * pass_cost(graph)
