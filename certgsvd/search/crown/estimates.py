"""The checking pass in float32. It says what is worth checking, and proves nothing."""

from dataclasses import replace

import torch
from torch import Tensor

from certgsvd.core.crown.backward import chunk_of
from certgsvd.core.crown.batching import in_chunks
from certgsvd.core.crown.propagation import Problem, margins_of, propagate
from certgsvd.core.crown.slopes import Slopes
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.search.crown import refining

# float32 serves a sample if it gives each of its margins to within this share.
RESOLUTION = 1e-4


def margins_at_centres(problem: Problem, specs: Tensor) -> Tensor:
    outputs = evaluate(problem.graph, problem.region.centers)
    return (specs.to(outputs) @ outputs[..., None])[..., 0]


def in_float32(problem: Problem, specs: Tensor, least: Tensor | float = 0.0) -> tuple[Problem, Tensor]:
    """The problem rounded to float32, and for each sample whether that keeps its margins over `least`."""
    region = replace(
        problem.region, centers=problem.region.centers.float(), radii=problem.region.radii.float()
    )
    light = replace(problem, graph=problem.graph.to(dtype=torch.float32), region=region)
    exact = margins_at_centres(problem, specs)
    sizes = torch.cat([(exact - least).abs(), 1 + region.centers.flatten(1).abs().amax(1, keepdim=True)], 1)
    close = (margins_at_centres(light, specs) - exact).abs() <= RESOLUTION * (exact - least).abs()
    return light, close.all(1) & ((sizes > 1e-10) & (sizes < 1e10)).all(1)


@torch.no_grad()
def estimated_margins(light: Problem, specs: Tensor, slopes: Slopes) -> Tensor:
    """About what `margin_bounds` gives, for a problem in float32."""
    graph = light.graph
    refiner = refining.within_budget(graph)

    def run(samples: slice, entries: int) -> Tensor:
        state = propagate(light, samples, refiner, chunk_of(slopes, samples, graph.device), 2 * entries)
        return margins_of(state, specs[samples].float())

    return torch.cat(in_chunks(graph, len(specs), run)).double()
