"""What one search has spent and found so far, over all its trees."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.options import Progress
from certgsvd.core.trees.obligations import Obligation
from certgsvd.search.cost import pass_cost
from certgsvd.search.trees.attack import Attack

# For candidates (K, *shape) and their clauses (K,), each real counterexample, or None.
Confirm = Callable[[Tensor, Tensor], list[Tensor | None]]

# What a small tensor operation costs, in multiply-adds.
CALL_WORK = {"cpu": 1e5, "cuda": 2e7}
# A bound closes a subproblem if it passes 0 by this share of the margin's scale, so that it does so elsewhere
# too.
RESERVE = 1e-9
# The attack gets about this share of the work.
ATTACK_SHARE = 0.1
ATTACK_STEPS, LEAST_STARTS, MOST_STARTS = 24, 4, 256
# A step of the attack costs so many plain passes.
STEP_PASSES = 3
ATTACK_ENTRIES = 2**22


@dataclass(frozen=True)
class Limits:
    """`work` is in multiply-adds, `deadline` by `time.monotonic`, and `memory` in bytes.

    The open subproblems may take that much, and the tree as much again.
    """

    work: float = math.inf
    deadline: float = math.inf
    memory: int = 2**31


class Run:
    """For each clause: whether it is `wanted` or `refuted`, and in `cases` its finished case, or −1."""

    def __init__(
        self,
        obligation: Obligation,
        confirm: Confirm,
        limits: Limits,
        wanted: Tensor,
        seed: int,
        progress: Progress,
        stop_at_counterexample: bool,
    ) -> None:
        self.obligation, self.confirm, self.limits, self.progress = obligation, confirm, limits, progress
        self.attack, self.stops = Attack(obligation, seed), stop_at_counterexample
        self.wanted, self.refuted, self.cases = (
            wanted,
            torch.zeros_like(wanted),
            torch.full_like(wanted, -1, dtype=torch.int64),
        )
        self.shares = torch.zeros_like(wanted, dtype=torch.float64)
        self.lowest = torch.full_like(self.shares, -math.inf)
        self.counterexamples: dict[int, Tensor] = {}
        self.work, self._attack_work = 0.0, 0.0
        self.call_work, self.pass_work = CALL_WORK[wanted.device.type], pass_cost(obligation.graph)

    @property
    def over(self) -> bool:
        spent = self.work >= self.limits.work or time.monotonic() >= self.limits.deadline
        return spent or (self.stops and bool(self.counterexamples))

    @property
    def settled(self) -> Tensor:
        return self.refuted | (self.cases >= 0)

    @property
    def share(self) -> float:
        return float(self.shares[self.wanted].mean())

    def spend(self, work: float, calls: float = 0) -> None:
        self.work += work + calls * self.call_work

    def offer(self, points: Tensor, clauses: Tensor, excess: Tensor) -> None:
        """Have each clause's best point (B, inputs) confirmed, if it seems to satisfy the clause."""
        if not len(rows := ((excess <= 0) & ~self.settled[clauses]).nonzero()[:, 0]):
            return
        rows = rows[excess[rows].argsort()]
        best = dict(zip(clauses[rows].tolist()[::-1], rows.tolist()[::-1], strict=True))
        shape = self.obligation.graph.input.shape
        found = self.confirm(
            points[list(best.values())].double().view(-1, *shape).cpu(), torch.tensor(list(best))
        )
        for clause, point in zip(best, found, strict=True):
            if point is not None:
                self.counterexamples[clause], self.refuted[clause] = point, True

    def attack_afresh(self, clauses: Tensor) -> None:
        """From random points. The more work is done, the more of them."""
        graph, attack = self.obligation.graph, self.attack
        calls = 8 * len(graph.nodes) + 60
        due = max(ATTACK_SHARE * self.work / ATTACK_STEPS, calls * self.call_work)
        starts = min(max(int(due / (len(clauses) * STEP_PASSES * self.pass_work)), LEAST_STARTS), MOST_STARTS)
        # Where inputs are few, random points find what no gradient leads to.
        tried = starts * (ATTACK_STEPS if graph.input.size <= ATTACK_STEPS else 1)
        for part in clauses.split(max(ATTACK_ENTRIES // (tried * max(node.size for node in graph.nodes)), 1)):
            points, excess = attack.descend(attack.random(part, tried, starts), part, ATTACK_STEPS)
            self._spend_on_attack(len(part) * (starts * ATTACK_STEPS + tried / 2))
            self.offer(points, part, excess)
            if self.over:
                return

    def attack_from(
        self, points: Tensor, clauses: Tensor, widths: Tensor | None = None, excess: Tensor | None = None
    ) -> None:
        """From points (B, inputs) of open subproblems: at once, and by descent when that is due."""
        if not len(points):
            return
        points = self.attack.projected(points[:, None], clauses)
        excess = self.attack.excess(points, clauses)[:, 0] if excess is None else excess
        self.offer(points[:, 0], clauses, excess)
        if self._attack_work < ATTACK_SHARE * self.work and not self.over:
            best = excess.argsort()[: 8 * LEAST_STARTS]
            scale = None if widths is None else widths[best]
            found, least = self.attack.descend(points[best], clauses[best], ATTACK_STEPS, scale)
            self._spend_on_attack(len(best) * ATTACK_STEPS)
            self.offer(found, clauses[best], least)
            if not self.over:
                self.attack_afresh(clauses[best].unique())

    def _spend_on_attack(self, passes: float) -> None:
        before = self.work
        self.spend(
            passes * STEP_PASSES * self.pass_work, ATTACK_STEPS * (8 * len(self.obligation.graph.nodes) + 60)
        )
        self._attack_work += self.work - before
