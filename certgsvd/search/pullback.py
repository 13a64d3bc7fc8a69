"""Finds inputs near an anchor that have given outputs, by Gauss-Newton steps. Untrusted."""

import math

import torch
from torch import Tensor

from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.domains import flat_box
from certgsvd.search.witness.derivatives import jacobians

# Each round draws the points this share of the way back to the anchor, and then corrects their outputs.
PULLS = (0.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.1, 0.1)
CORRECTIONS = 12
SHARES = (1.0, 0.5, 0.2, 0.05)
# Entries that a step would push out of the box are held, and the step is solved again, so many times.
SOLVES = 4


@torch.no_grad()
def nearest_inputs(graph: Graph, box: Domain, anchor: Tensor, targets: Tensor, tolerance: Tensor) -> Tensor:
    """For each target (count, outputs), the nearest flat input found whose outputs are within `tolerance`.

    `box` is a fitted domain without a ball. Where none is found, the last one tried comes back.
    """
    low, high = (end.to(targets) for end in flat_box(box, anchor.numel()))
    anchor, everything = anchor.flatten(), torch.arange(anchor.numel(), device=anchor.device)

    def misses(points: Tensor) -> Tensor:
        outputs = evaluate(graph, points.reshape(-1, *graph.input.shape))
        return (targets - outputs.view(*points.shape[:-1], -1)).nan_to_num(math.inf)

    def moved(x: Tensor, pull: float) -> Tensor:
        """The point nearest to the drawn-back one at which the linearised model meets the target."""
        J = jacobians(graph, x.view(-1, *graph.input.shape), everything).nan_to_num(0, 0, 0)
        point, free, wanted = x.lerp(anchor, pull), (low < high).expand_as(x), misses(x)[..., None]
        for _ in range(SOLVES):
            left = (wanted - J @ (point - x)[..., None]).nan_to_num(0, 0, 0)
            point = point + (torch.linalg.pinv(J * free[:, None], rtol=1e-10) @ left)[..., 0]
            inside = (point >= low) & (point <= high)
            point, free = point.clamp(low, high), free & inside
            if inside.all():
                break
        return point

    x = best = anchor.expand(len(targets), -1)
    least, rows = torch.full_like(targets[:, 0], math.inf), torch.arange(len(x), device=x.device)
    for pull in PULLS:
        x = moved(x, pull) if pull else x
        for _ in range(CORRECTIONS):
            if (misses(x).abs() <= tolerance / 2).all():
                break
            step = moved(x, 0.0) - x
            tries = torch.stack([(x + share * step).clamp(low, high) for share in SHARES])
            x = tries[misses(tries).norm(dim=2).argmin(0), rows]
        distance = (x - anchor).norm(dim=1).where((misses(x).abs() <= tolerance / 2).all(1), math.inf)
        best, least = torch.where((distance <= least)[:, None], x, best), least.minimum(distance)
    return best
