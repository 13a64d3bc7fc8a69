"""Ascent on the norm of a graph's Jacobian J(x). Untrusted: it only proposes points and directions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.rigor.lanczos import lanczos, tridiagonal
from certgsvd.domains import free_axes, project
from certgsvd.search.witness.derivatives import gradients
from certgsvd.slope_ascent import SlopeAscent
from certgsvd.vectors import unit

# From the first step to the last: the blur over a layer's mean magnitude, and the move over the scale.
BLUR = (1.0, 0.1)
MOVE = (0.5, 0.02)
MOMENTUM = 0.7
# The relative residual at which a singular vector is good enough.
CONVERGED = 1e-5


@dataclass(frozen=True)
class Candidates:
    """Points x and unit directions v, as (batch, *input shape) in float64, and each one's gain ‖J(x)·v‖."""

    points: Tensor
    directions: Tensor
    gains: Tensor


def ascend(
    graph: Graph,
    dtype: torch.dtype,
    domain: Domain,
    start: Candidates,
    scales: Tensor,
    steps: int,
    report: Callable[[float], None],
    norm: float,
    readouts: Tensor | None = None,
) -> Candidates:
    """The steepest candidate on the path from each start: of the whole output, or of its own readout."""
    best, free = start, free_axes(domain)
    ascent = SlopeAscent(start.points, start.directions, MOMENTUM, partial(project, domain), norm)
    for step in range(steps):
        done, points = step / steps, ascent.points
        report(done)
        blur, move = (first * (last / first) ** done for first, last in (BLUR, MOVE))
        in_x, in_v = gradients(graph, points.to(dtype), ascent.directions.to(dtype), blur, norm, readouts)
        gains = ascent.step(in_x * free, in_v * free, move * math.sqrt(graph.input.size) * scales)
        better = per_sample(gains > best.gains, points)
        best = Candidates(
            torch.where(better, points, best.points),
            torch.where(better, ascent.directions, best.directions),
            gains.maximum(best.gains),
        )
    return best


def aligned(graph: Graph, dtype: torch.dtype, domain: Domain, start: Candidates, steps: int) -> Candidates:
    """One candidate, turned to its Jacobian's top singular vector by at most so many Lanczos steps."""
    if steps < 2 or start.gains == 0:
        return start

    def multiply(v: Tensor) -> Tensor:
        """JᵀJv, over the squared gain so that it stays in range."""
        _, in_v = gradients(graph, start.points.to(dtype), v.reshape_as(start.directions).to(dtype), 1.0)
        pulled = (in_v * free_axes(domain) / start.gains).reshape_as(v)
        return (pulled * (pulled @ v.T)).nan_to_num(0, 0, 0)

    basis = []
    for vector, alphas, betas in islice(lanczos(multiply, start.directions.reshape(1, -1)), steps):
        basis.append(vector)
        values, vectors = torch.linalg.eigh(tridiagonal(alphas, betas)[0].nan_to_num(0, 0, 0))
        if not abs(vectors[-1, -1]) * betas[-1] > CONVERGED * values[-1]:
            break
    direction = unit(vectors[None, :, -1] @ torch.cat(basis)).view_as(start.directions)
    return Candidates(start.points, direction, start.gains * values[-1].clamp(min=0).sqrt())
