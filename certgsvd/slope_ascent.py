"""Ascent on a function's slope s(x, v) at a point x along a unit direction v. It proves nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from certgsvd.core.graph.batches import per_sample
from certgsvd.vectors import unit, uphill


class SlopeAscent:
    """A batch of (x, v), each as (batch, *shape). The caller says what s is, by its gradients.

    For s = ‖J(x)·v‖ the gradient in v is JᵀJv/‖Jv‖, so taking it as the next v is a power iteration.
    x follows its normalised gradient, with momentum, and `project` keeps it in the domain.
    """

    def __init__(
        self,
        points: Tensor,
        directions: Tensor,
        momentum: float = 0.0,
        project: Callable[[Tensor], Tensor] = lambda points: points,
        norm: float = 2,
    ) -> None:
        self.points, self.directions, self.momentum, self.project = points, directions, momentum, project
        self.velocity, self.norm = torch.zeros_like(points), norm

    def step(self, in_x: Tensor, in_v: Tensor, distances: Tensor) -> Tensor:
        """Move by those distances. Returns in_v·v: at the old x, the new v is at least that steep."""
        directions, gains = uphill(in_v, self.norm)
        self.directions = torch.where(per_sample(gains > 0, in_v), directions, self.directions)
        self.velocity = self.momentum * self.velocity + unit(in_x)
        self.points = self.project(self.points + distances * unit(self.velocity))
        return gains
