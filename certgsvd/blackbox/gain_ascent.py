"""Raises each output's gain |fᵢ(x) − fᵢ(x₀)|/‖x − x₀‖ from the best that the data shows.

One end of each pair is the fixed anchor x₀, and a gradient costs many queries. So unlike `SlopeAscent` it has
no direction to iterate on, and searches a line for each step.
"""

import torch
from torch import Tensor

from certgsvd.blackbox.differences import Cosines, jacobian, probe_length
from certgsvd.blackbox.queries import BlackBox
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.options import Progress
from certgsvd.domains import flat_box, project

# The step lengths that a round tries, as shares of ‖x − x₀‖.
STEPS = 2.0 ** torch.tensor([1.5, 0, -1.5, -3, -5, -7], dtype=torch.float64, device="cpu")
MOST_ROUNDS, LEAST_QUERY_ROUNDS, LEAST_DIRECTIONS = 60, 6, 16
# Nearer to the anchor than this share of the data's distance, a quotient would measure rounding.
NEAREST = 1e-3


class GainAscent:
    """Keeps each output's best point. Every point tried counts for all the outputs."""

    def __init__(
        self, model: BlackBox, anchor: Tensor, base: Tensor, domain: Domain, x: Tensor, outputs: Tensor
    ) -> None:
        self.model, self.anchor, self.base, self.domain = model, anchor.flatten(), base, domain
        x = x.flatten(1)
        lengths = (x - self.anchor).norm(dim=1)
        self.nearest, self.spacing = NEAREST * float(lengths[lengths > 0].median()), probe_length(x)
        self.box = flat_box(domain, len(self.anchor))
        self.gains, self.changes = torch.zeros_like(base), torch.zeros_like(base)
        self.points = x[lengths.argmax()].repeat(len(base), 1)
        self._record(x, outputs)

    def run(self, budget: int, gradients: bool, generator: torch.Generator, progress: Progress) -> str:
        """Spend at most `budget` queries, and say on what: gradients, queries or none."""
        end, outputs = self.model.queries + budget, len(self.gains)
        exact = gradients and budget > len(STEPS) + 1 and self._has_gradients()
        cosines = Cosines(self.model.shape, torch.float64)
        affordable = budget // (outputs * LEAST_QUERY_ROUNDS) - len(STEPS) - 1
        count = 0 if exact else min(max(affordable, LEAST_DIRECTIONS), cosines.size)
        cost = count + 1 + len(STEPS)
        turns = min((end - self.model.queries) // cost, MOST_ROUNDS * outputs)
        group = min(outputs, max(self.model.rows_per_call // len(STEPS), 1)) if exact else 1
        for first in range(0, turns, group):
            progress("raising the gains", first / turns)
            rows = torch.arange(first, min(first + group, turns)) % outputs
            if exact:
                slopes = self._gradients(rows)
            else:
                directions = cosines.random(count, generator)
                slopes = jacobian(self._inside, self.points[rows[0]], directions, self.spacing, self.box)[
                    rows
                ]
            # The part of the quotient's gradient that is known exactly must shrink as the measured part does.
            self._climb(rows, slopes, 1.0 if exact else count / cosines.size, generator)
        return "none" if not turns else "gradients" if exact else "queries"

    def _has_gradients(self) -> bool:
        """False too where they all vanish, as behind a rounding step."""
        try:
            return bool(self._gradients(self.gains.argmax()[None]).any())
        except (InputError, RuntimeError):
            return False

    def _gradients(self, rows: Tensor) -> Tensor:
        with torch.enable_grad():
            points = self.points[rows].requires_grad_()
            total = self.model(points).gather(1, rows[:, None]).sum()
            return torch.autograd.grad(total, points)[0].nan_to_num(0, 0, 0)

    def _climb(self, rows: Tensor, slopes: Tensor, measured: float, generator: torch.Generator) -> None:
        points, changes = self.points[rows], self.changes[rows, None]
        steps = points - self.anchor
        lengths = steps.norm(dim=1, keepdim=True)
        uphill = changes.sign() * slopes - measured * changes.abs() * steps / lengths.square()
        blocked = torch.where(uphill > 0, points >= self.box[1], points <= self.box[0])
        uphill = torch.nn.functional.normalize(uphill.masked_fill(blocked, 0), eps=1e-300) * lengths
        # Jitter lets a later round pass a kink that stopped this one.
        shares = STEPS * 2 ** -torch.rand(len(STEPS), generator=generator, dtype=torch.float64)
        candidates = self._projected((points + shares[:, None, None] * uphill).flatten(0, 1))
        self._record(candidates, self.model(candidates))

    def _projected(self, points: Tensor) -> Tensor:
        return project(self.domain, points.view(-1, *self.model.shape)).flatten(1)

    def _inside(self, points: Tensor) -> Tensor:
        return self.model(self._projected(points))

    def _record(self, points: Tensor, outputs: Tensor) -> None:
        lengths = (points - self.anchor).norm(dim=1, keepdim=True)
        changes = outputs - self.base
        quotients = (changes.abs() / lengths).nan_to_num(0, 0, 0).where(lengths >= self.nearest, 0)
        gains, best = quotients.max(0)
        raised = (gains > self.gains).nonzero()[:, 0]
        self.gains[raised], self.points[raised] = gains[raised], points[best[raised]]
        self.changes[raised] = changes[best[raised], raised]
