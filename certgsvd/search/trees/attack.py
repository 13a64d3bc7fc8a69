"""Looks for inputs that satisfy a clause, by projected gradient descent in float32. It only proposes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import walk_to_output
from certgsvd.core.trees.obligations import Obligation

# The first and the last step, over the half-width of the box.
FIRST_STEP, LAST_STEP = 0.5, 0.004
MOMENTUM = 0.6


class Attack:
    """Points are flat, in float32. A point's *excess* is the most by which it misses a row of a clause."""

    def __init__(self, obligation: Obligation, seed: int) -> None:
        self.graph, self.region = obligation.graph.to(dtype=torch.float32), obligation.region
        self.clauses, self.generator = (
            obligation.clauses,
            torch.Generator(self.graph.device).manual_seed(seed),
        )
        self.low, self.high = (end.flatten(1).float() for end in self.region.hull())

    def excess(self, points: Tensor, clauses: Tensor, outputs: Tensor | None = None) -> Tensor:
        """For points (B, K, inputs) and clauses (B,): (B, K). `outputs` are the model's, if known."""
        own = self.clauses[clauses]
        if outputs is None:
            outputs = walk_to_output(self.graph, VALUE_RULES, points.reshape(-1, *self.graph.input.shape))
        rows = outputs.reshape(*points.shape[:2], -1) @ own.outputs.float().mT - own.limits.float()[:, None]
        filler = ~own.outputs.any(2)
        if own.inputs is not None:
            rows, filler = rows + points @ own.inputs.float().mT, filler & ~own.inputs.any(2)
        return rows.masked_fill((filler & (own.limits >= 0))[:, None], -1e30).amax(2).nan_to_num(math.inf)

    def projected(self, points: Tensor, clauses: Tensor) -> Tensor:
        """Nearby points (B, K, inputs) of the clauses' regions."""
        regions = self.clauses.regions[clauses]
        points = points.clamp(self.low[regions, None], self.high[regions, None])
        if self.region.norm == 2:
            centres = self.region.centers[regions].flatten(1).float()[:, None]
            radii = self.region.radii[regions].float()[:, None, None] * (1 - 1e-5)
            points = centres + (points - centres) * (
                radii / (points - centres).norm(dim=2, keepdim=True)
            ).clamp(max=1)
        return points

    def random(self, clauses: Tensor, count: int, keep: int) -> Tensor:
        """The best `keep` of `count` random points for each clause. A third of the entries are extreme."""
        regions = self.clauses.regions[clauses]
        low, high = self.low[regions, None], self.high[regions, None]
        shares = torch.rand(
            len(clauses), count, low.shape[2], generator=self.generator, device=low.device, dtype=low.dtype
        )
        points = self.projected(torch.lerp(low, high, 1.5 * shares - 0.25), clauses)
        if count == keep:
            return points
        best = self.excess(points, clauses).topk(keep, largest=False).indices
        return points.gather(1, best[..., None].expand(-1, -1, low.shape[2]))

    def descend(
        self, points: Tensor, clauses: Tensor, steps: int, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each clause's best point (B, inputs) on the way from `points` (B, K, inputs), and its excess (B,).

        `widths` (B, inputs) scale the steps, in place of the region's.
        """
        regions = self.clauses.regions[clauses]
        widths = (self.high[regions] - self.low[regions] if widths is None else widths)[:, None] / 2
        best, least, drift = points, points.new_full(points.shape[:2], math.inf), torch.zeros_like(points)
        for step in range(steps + 1):
            with torch.enable_grad():
                points = points.detach().requires_grad_()
                excess = self.excess(points, clauses)
                (gradient,) = torch.autograd.grad(excess.sum(), points)
            points, better = points.detach(), excess.detach() < least
            best, least = torch.where(better[..., None], points, best), least.fmin(excess.detach())
            if step % 8 == 7 and (least.amin(1) < 0).all():
                break
            drift = MOMENTUM * drift + F.normalize((gradient * widths).nan_to_num(0, 0, 0), dim=2, eps=1e-30)
            move = F.normalize(drift, dim=2) if self.region.norm == 2 else drift.sign()
            pace = FIRST_STEP * (LAST_STEP / FIRST_STEP) ** (step / steps)
            points = self.projected(points - pace * widths * move, clauses)
        least, places = least.min(1)
        return best[torch.arange(len(best), device=best.device), places], least
