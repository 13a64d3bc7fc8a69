"""One sample's search for the nearest change of class, from queries alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.decomposition.black_box import BlackBox
from certgsvd.decomposition.decision import Decision
from certgsvd.decomposition.differences import Cosines, Directions, jacobian
from certgsvd.decomposition.row_space import RowSpace

# The classes whose gradients are kept, and those of them whose margins are then crossed.
MOST_RIVALS, RIVALS_TRIED = 15, 3
# A line search lengthens its step at most GROWTHS times, and halves its bracket HALVINGS times.
GROWTH, GROWTHS, HALVINGS = 1.5, 6, 7
LINE_QUERIES = RIVALS_TRIED * (GROWTHS + HALVINGS)
# The search ends when a round shortens the distance by less than this share.
LEAST_PROGRESS, MOST_ROUNDS, ROUNDS_AFFORDED = 0.02, 8, 3
# A counterexample lies this share of its distance past the boundary, out of rounding's reach.
OVERSHOOT, REPLAYS = 1e-3, 2
# Probes that show no change, as behind a rounding step, are lengthened by this factor.
FLAT_GROWTH = 8


@dataclass(frozen=True, eq=False)
class Target:
    """What the searches of all samples share. Points are flat. Unguided, `row_space` is None."""

    model: BlackBox
    decision: Decision
    box: tuple[Tensor, Tensor]
    probe: float
    cosines: Cosines
    row_space: RowSpace | None


class Crossing:
    """Linearise, cross the nearest margins of that linear model, and linearise again on the boundary."""

    def __init__(self, target: Target, x: Tensor, outputs: Tensor, budget: int) -> None:
        self.target, self.x, self.probe = target, x, target.probe
        self.end = target.model.queries + budget
        self.label = int(target.decision.predict(outputs[None]))
        scores = target.decision.scores(outputs[None])[0]
        order = scores.argsort(descending=True)
        self.rivals = order[order != self.label][:MOST_RIVALS]
        self.clean_margins = self._margins(outputs[None])[0]
        self.best, self.distance = x, math.inf

    def run(self) -> tuple[Tensor, int] | None:
        """A replayed counterexample and its class."""
        point, slopes, lost = self.x, None, False
        for turn in range(MOST_ROUNDS):
            measured = self._measure(point, turn, lost)
            if measured is None:
                break
            lost = self.distance == math.inf
            if not measured.any():
                self.probe *= FLAT_GROWTH
                continue
            # Gradients jump at kinks, and the nearest point often lies on one: their mean points to it.
            slopes = measured if slopes is None else (slopes + measured) / 2
            before, furthest = self.distance, self._cross(slopes)
            lost = self.distance == math.inf
            if not lost and self.distance > (1 - LEAST_PROGRESS) * before:
                break
            point = furthest if lost else self.best
        return self._replay() if self.distance < math.inf else None

    def _measure(self, point: Tensor, turn: int, lost: bool) -> Tensor | None:
        """The margins' gradients, or None if the budget allows no further round."""
        target, space = self.target, self.target.row_space
        left = self.end - target.model.queries - REPLAYS
        spare = left - LINE_QUERIES - 1
        if spare < 1:
            return None
        if space and space.rank and not lost and (turn or space.suffices):
            return self._jacobian(point, space.directions(spare))
        rounds = max(ROUNDS_AFFORDED - turn, 1)
        # A whole Jacobian is worth more than several partial ones.
        count = spare if spare >= target.cosines.size else max(spare // rounds, 1)
        measured = self._jacobian(point, target.cosines.smoothest(count))
        if space:
            # Centring over all the classes removes what the margins share by having the same label.
            rows = torch.nn.functional.pad(measured, (0, 0, 0, 1))
            space.learn(rows - rows.mean(0))
        return measured

    def _jacobian(self, point: Tensor, directions: Directions) -> Tensor:
        model, box = self.target.model, self.target.box
        return jacobian(lambda x: self._margins(model(x)), point, directions, self.probe, box)

    def _margins(self, outputs: Tensor) -> Tensor:
        scores = self.target.decision.scores(outputs)
        return scores[:, self.label, None] - scores[:, self.rivals]

    def _cross(self, slopes: Tensor) -> Tensor:
        """Search the paths x − t·gradient, bent by the box. Returns a point on the most promising one."""
        norms = slopes.double().norm(dim=1).clamp(min=1e-300)
        downhill = (-slopes / norms[:, None]).to(slopes)
        reach, distances = self._linear_reach(
            downhill, (self.clean_margins / norms).clamp(max=1e30).to(slopes)
        )
        nearest = distances.argsort(stable=True)[:RIVALS_TRIED]
        nearest = nearest[slopes[nearest].any(1)] if slopes[nearest].any() else slopes.any(1).nonzero()[:1, 0]
        downhill, reach = downhill[nearest], reach[nearest].clamp(min=self.probe * OVERSHOOT)
        low, high, trial = torch.zeros_like(reach), torch.full_like(reach, math.inf), reach.clone()
        halvings = torch.zeros(len(reach))
        for step in range(GROWTHS + HALVINGS):
            # A path whose safe part is already longer than the best distance cannot win.
            hopeful = (self._along(downhill, low) - self.x).norm(dim=1) < self.distance
            active = (hopeful & (halvings < HALVINGS) & (high.isfinite() | (step < GROWTHS))).nonzero()[:, 0]
            if not len(active):
                break
            crossed = self._try(self._along(downhill[active], trial[active]))
            halvings += high.isfinite()
            low[active] = low[active].where(crossed, trial[active])
            high[active] = trial[active].where(crossed, high[active])
            trial = torch.where(high.isfinite(), (low + high) / 2, low * GROWTH)
        return self._along(downhill[:1], reach[:1])[0]

    def _linear_reach(self, downhill: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
        """For each path, the t at which a linear margin vanishes, and the distance there or else inf."""
        reach = gaps.clone()
        # The margin is convex along a bent path, so Newton's steps rise to the root without passing it.
        for _ in range(6):
            points = self._along(downhill, reach)
            missing = gaps - ((points - self.x) * downhill).sum(1)
            free = (downhill.square() * ((points > self.target.box[0]) & (points < self.target.box[1]))).sum(
                1
            )
            reach = reach + torch.where(free > 1e-6, missing / free, 0)
        distances = (self._along(downhill, reach) - self.x).norm(dim=1)
        return reach, distances.where(downhill.any(1) & ((free > 1e-6) | (missing <= 0)), math.inf)

    def _along(self, downhill: Tensor, reach: Tensor) -> Tensor:
        return (self.x + reach[:, None] * downhill).clamp(*self.target.box)

    def _try(self, points: Tensor) -> Tensor:
        """Which points change the class. The nearest is kept."""
        crossed = self._changed(self.target.model(points))
        distance, row = (points - self.x).double().norm(dim=1).where(crossed, math.inf).min(0)
        if distance < self.distance:
            self.best, self.distance = points[row], float(distance)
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
