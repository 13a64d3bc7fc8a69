"""Radii by branch and bound: one tree for each of a rising series of radii.

A tree's cost grows about exponentially with the radius, so all the smaller ones cost little beside the last,
and each has ranges that are as tight as its own ball allows.
"""

import math
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.radii.routes import SPLITTING, obligation_of
from certgsvd.search.attack.record import Record
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.proofs import RadiusProof
from certgsvd.search.trees.engine import Limits, Outcome, decide

# The first radius lies this share of the way to the counterexample, or beyond the proved one by this share.
FIRST_SHARE, FIRST_GAIN = 0.3, 0.15
# The next tree should cost at most this many times the last. One tree may take this share of what is left.
GROWTH, STAKE = 6.0, 0.6
# A tree of up to this much work is mostly overhead.
SMALL_TREE = 5e9
# Where trees reach less than this share of the proved radius, another route is too far ahead of them.
HOPELESS = 0.7
# The search ends where a step would gain less than this share, or less than this share of its work is left.
LEAST_GAIN, LEAST_LEFT = 0.004, 0.1


@dataclass(frozen=True)
class Splitting:
    """For one sample of `best`. Its counterexamples go to the `record`, which has the same samples."""

    best: BestRadii
    record: Record
    sample: int
    seed: int

    def at(self, radius: float, limits: Limits) -> Outcome:
        """Try to prove that radius against the rivals that lack it."""
        best, row = self.best, torch.tensor([self.sample], device=self.best.x.device)

        def confirm(points: Tensor, clauses: Tensor) -> list[Tensor | None]:
            found = self.record.offer(row, points[:1].to(best.x))
            inside = bool(found) and float(self.record.distances[self.sample]) <= radius * (1 + 1e-4)
            return [points[0] if inside else None, *[None] * (len(points) - 1)]

        obligation = obligation_of(best.query, best.x[row], self.record.labels[row], radius)
        rivals = (best.table[self.sample] < radius).nonzero()[:, 0]
        outcome = decide(obligation, confirm, limits, seed=self.seed, clauses=rivals)
        for tree in outcome.trees:
            proof = RadiusProof(SPLITTING, radius, {f"tree/{key}": value for key, value in tree.items()})
            best.record_exactly(row, [proof], radius * outcome.proved[None].to(best.table))
        return outcome

    def widen(self, limits: Limits) -> None:
        """Raise the radius as far as the limits allow."""
        low, high = float(self.best.radii[self.sample]), float(self.record.distances[self.sample])
        step = min(FIRST_SHARE * (high - low), FIRST_GAIN * low or math.inf)
        left, last = limits.work, 0.0
        while LEAST_GAIN * low < step < math.inf and not left < LEAST_LEFT * limits.work:
            if (seconds := limits.deadline - time.monotonic()) <= 0:
                return
            radius, stake = low + step, Limits(STAKE * left, time.monotonic() + STAKE * seconds)
            outcome = self.at(radius, replace(stake, memory=limits.memory))
            left, high = left - outcome.work, min(high, float(self.record.distances[self.sample]))
            if float(self.best.radii[self.sample]) < radius:
                reached = self._within_reach(radius, outcome)
                if reached < HOPELESS * low:
                    return
                high = min(high, radius)
                step = min(max(0.7 * (reached - low), 0.15 * step), 0.5 * (high - low))
                continue
            wanted = min(GROWTH, STAKE * left / 1.5 / outcome.work)
            # Costs are mostly overhead at first, so that they say too little of the next.
            grew = max(outcome.work / last if last else min(outcome.work / SMALL_TREE, GROWTH), 2.0)
            step *= min(max(math.log(max(wanted, 1.3)) / math.log(grew), 0.2), 1.5)
            low, last, step = radius, outcome.work, min(step, 0.7 * (high - radius))

    def _within_reach(self, radius: float, outcome: Outcome) -> float:
        """About the radius that the work of a failed try would prove, if losses go with its square."""
        lost = 1 - (outcome.lowest / self.best.room[self.sample].cpu()).nan_to_num(-1e30).min()
        return radius if outcome.counterexamples else radius / max(float(lost), 1.0) ** 0.5
