"""One sample's search for the nearest change of class, from queries alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.blackbox.decision import Decision
from certgsvd.blackbox.differences import Cosines, jacobian
from certgsvd.blackbox.queries import BlackBox
from certgsvd.blackbox.row_space import RowSpace
from certgsvd.vectors import unit

# The classes whose gradients are kept, and those of them whose margins are then crossed.
MOST_RIVALS, RIVALS_TRIED = 15, 3
# Gradients jump at kinks, and the nearest point often lies on one: blends of old and new point to it.
BLENDS = (0.5, 0.25, 0.1)
# A line search doubles its step at most GROWTHS times, and halves its bracket at most HALVINGS times.
GROWTHS, HALVINGS, PRECISION = 4, 12, 4e-3
# The search ends when a round shortens the distance by less than this share.
LEAST_PROGRESS, MOST_ROUNDS, MOST_LOST_ROUNDS = 0.02, 12, 3
# Where the budget is short, it is spread over ROUNDS_AFFORDED rounds, each of which keeps LINE_QUERIES.
ROUNDS_AFFORDED, LINE_QUERIES = 2, 30
# A counterexample lies this share of its distance past the boundary, out of rounding's reach.
OVERSHOOT, REPLAYS = 1e-3, 2
# Probes that show no change, as behind a rounding step, are lengthened by this factor.
FLAT_GROWTH = 8


@dataclass(frozen=True, eq=False)
class Target:
    """What the searches of all samples share. Points are flat. Unguided, `row_space` is None.

    A probe is one query of a finite difference, and `spacing` is how far it moves.
    """

    model: BlackBox
    decision: Decision
    box: tuple[Tensor, Tensor]
    spacing: float
    cosines: Cosines
    row_space: RowSpace | None


class BoundarySearch:
    """Linearise, cross the nearest margins of that linear model, and linearise again on the boundary.

    A path is x + t·heading for a unit heading, bent by the box. Its reach is a value of t.
    """

    def __init__(self, target: Target, x: Tensor, outputs: Tensor, budget: int) -> None:
        self.target, self.x, self.spacing = target, x, target.spacing
        self.end = target.model.queries + budget - REPLAYS
        self.label = int(target.decision.predict(outputs[None]))
        self.best, self.distance, self.heading, self.outputs = x, math.inf, torch.zeros_like(x), outputs
        self.rounds = 0

    @property
    def left(self) -> int:
        return self.end - self.target.model.queries

    def run(self, other: Tensor | None) -> tuple[Tensor, int] | None:
        """A replayed counterexample and its class. `other` is a known input of another class."""
        self._walk(MOST_LOST_ROUNDS if other is not None else MOST_ROUNDS)
        # Where the model is flat around the sample, only the way to another class leads to the boundary.
        if other is not None:
            before, gap = self.distance, (other - self.x)[None]
            self._search(unit(gap), (gap.norm(dim=1) * (1 + OVERSHOOT)).clamp(max=before * (1 - PRECISION)))
            if self.distance < before:
                self._walk(MOST_ROUNDS)
        return self._replay() if self.distance < math.inf else None

    def _walk(self, patience: int) -> None:
        """Rounds until they stop paying, or until `patience` of them have not reached the boundary."""
        point, outputs = self.best, self.outputs
        for turn in range(MOST_ROUNDS):
            before, scores = self.distance, self.target.decision.scores(outputs[None])[0]
            if self.left <= LINE_QUERIES + 1 or (before == math.inf and turn == patience):
                break
            order = scores.argsort(descending=True)
            rivals = order[order != self.label][:MOST_RIVALS]
            slopes = self._measure(point, rivals)
            if not slopes.any():
                self.spacing = min(self.spacing * FLAT_GROWTH, self.target.spacing * FLAT_GROWTH**3)
                continue
            margins = (scores[self.label] - scores[rivals]).to(slopes) + slopes @ (self.x - point)
            guess = self._cross(slopes, margins)
            if self.distance == math.inf and self.left:
                point, outputs = guess, self.target.model(guess[None])[0].nan_to_num()
            elif self.distance > (1 - LEAST_PROGRESS) * before:
                break
            else:
                point, outputs = self.best, self.outputs

    def _measure(self, point: Tensor, rivals: Tensor) -> Tensor:
        """The gradients of the margins to the rivals."""
        target, space, spare = self.target, self.target.row_space, self.left - LINE_QUERIES - 1

        def margins(x: Tensor) -> Tensor:
            scores = target.decision.scores(target.model(x))
            return scores[:, self.label, None] - scores[:, rivals]

        turn, self.rounds = self.rounds, self.rounds + 1
        lost = turn > 0 and self.distance == math.inf
        if space and space.rank and not lost and (turn or space.suffices):
            return jacobian(margins, point, space.directions(spare), self.spacing, target.box)
        # A whole Jacobian is worth more than several partial ones.
        count = spare if spare >= target.cosines.size else max(spare // max(ROUNDS_AFFORDED - turn, 1), 1)
        slopes = jacobian(margins, point, target.cosines.smoothest(count), self.spacing, target.box)
        if space:
            # Centring over all the classes removes what the margins share by having the same label.
            rows = torch.nn.functional.pad(slopes, (0, 0, 0, 1))
            space.learn(rows - rows.mean(0))
        return slopes

    def _cross(self, slopes: Tensor, margins: Tensor) -> Tensor:
        """Search the paths down the nearest linear margins, and return the first one's predicted end."""
        sloped = slopes.any(1)
        headings, gaps = unit(-slopes[sloped]), margins[sloped] / slopes[sloped].double().norm(dim=1)
        reach, distances = self._linear_reach(headings, gaps.clamp(self.spacing * OVERSHOOT, 1e15).to(slopes))
        nearest = distances.argsort(stable=True)[:RIVALS_TRIED]
        headings, reach = headings[nearest], reach[nearest]
        guess = self._along(headings[:1], reach[:1])[0]
        if self.distance < math.inf:
            blends = headings.new_tensor(BLENDS)[:, None]
            headings = torch.cat([headings, unit(self.heading.lerp(headings[0], blends))])
            limits = self._reach_at(headings, self.distance * (1 - PRECISION))
            reach = torch.cat([reach.minimum(limits[: len(reach)]), limits[len(reach) :]])
        self._search(headings, reach)
        return guess

    def _linear_reach(self, headings: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
        """For each path, the reach that advances by its gap, and the distance there or else inf."""
        reach, (low, high) = gaps.clone(), self.target.box
        # The advance is concave along a bent path, so Newton's steps rise to the root without passing it.
        for _ in range(5):
            points = self._along(headings, reach)
            missing = gaps - ((points - self.x) * headings).sum(1)
            free = (headings.square() * ((points > low) & (points < high))).sum(1)
            reach = reach + torch.where(free > 1e-6, missing / free, 0)
        return reach, self._distances(headings, reach).where((free > 1e-6) | (missing <= 0), math.inf)

    def _reach_at(self, headings: Tensor, distance: float) -> Tensor:
        reach = headings.new_full((len(headings),), distance)
        for _ in range(4):
            reach = reach * distance / self._distances(headings, reach).clamp(min=distance / 8)
        return reach

    def _search(self, headings: Tensor, trial: Tensor) -> None:
        """Bracket and bisect the change of class on each path, for as long as it may be the nearest."""
        low, high = torch.zeros_like(trial), torch.full_like(trial, math.inf)
        for step in range(GROWTHS + HALVINGS):
            hopeful = self._distances(headings, low) < self.distance * (1 - 2 * PRECISION)
            active = (hopeful & (high.isfinite() | (step < GROWTHS))).nonzero()[: self.left, 0]
            if not len(active):
                break
            crossed = self._try(headings[active], trial[active])
            low[active] = low[active].where(crossed, trial[active])
            high[active] = trial[active].where(crossed, high[active])
            trial = torch.where(high.isfinite(), (low + high) / 2, 2 * low)

    def _along(self, headings: Tensor, reach: Tensor) -> Tensor:
        return (self.x + reach[:, None] * headings).clamp(*self.target.box)

    def _distances(self, headings: Tensor, reach: Tensor) -> Tensor:
        return (self._along(headings, reach) - self.x).norm(dim=1)

    def _try(self, headings: Tensor, reach: Tensor) -> Tensor:
        """Which of these points change the class. The nearest is kept."""
        points = self._along(headings, reach)
        outputs = self.target.model(points)
        crossed = self._changed(outputs)
        distance, row = (points - self.x).norm(dim=1).where(crossed, math.inf).min(0)
        if distance < self.distance:
            self.best, self.distance = points[row], float(distance)
            self.heading, self.outputs = headings[row], outputs[row]
        return crossed

    def _changed(self, outputs: Tensor) -> Tensor:
        return outputs.isfinite().all(1) & (self.target.decision.predict(outputs) != self.label)

    def _replay(self) -> tuple[Tensor, int] | None:
        """The point is run again alone, since a batch can round differently."""
        beyond = (self.best + OVERSHOOT * (self.best - self.x)).clamp(*self.target.box)
        for point in (beyond, self.best):
            outputs = self.target.model(point[None])
            if self._changed(outputs):
                return point, int(self.target.decision.predict(outputs))
        return None
