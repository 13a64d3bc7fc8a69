"""Whether CROWN is worth running in L2, mostly by a cheap and hopeful estimate of what it could prove."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.batching import in_chunks
from certgsvd.core.crown.propagation import margins_of, propagate
from certgsvd.core.crown.refinement import Choose, Refiner
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk
from certgsvd.search.crown.estimates import estimated_margins, in_float32
from certgsvd.search.crown.refining import SAMPLE_WORK, refinement_cost
from certgsvd.search.radii.best import BestRadii

# Random directions that estimate how steep each neuron is.
DIRECTIONS = 8
# A neuron's range is taken as this share of its estimate, so that noise errs on the hopeful side.
HOPE = 0.8
# CROWN is run if it might raise the radii so far by this factor.
LEAST_GAIN = 1.02
# A trial that gives up this many times a margin is no near miss.
CLEAR_LOSS = 2.0


def crown_may_gain(best: BestRadii, seed: int) -> bool:
    radii, costly = best.radii, refinement_cost(best.query.graph) > SAMPLE_WORK
    # The estimate says nothing of a sample without a radius. Where CROWN is costly, the others decide.
    if not (radii.any() if costly else radii.all()):
        return True
    hoped = hoped_by_crown(best, seed).where(radii > 0, 0)
    if hoped.sum() < LEAST_GAIN * radii.sum():
        return False
    # A costly pass may leave ranges unrefined, and far wider than hoped. So the likeliest sample is tried.
    return not (costly and _fails_clearly(best, (hoped / radii).nan_to_num(0).argmax()[None]))


def _fails_clearly(best: BestRadii, sample: Tensor) -> bool:
    radius, specs = LEAST_GAIN * best.radii[sample], best.specs[sample]
    light, resolved = in_float32(best.query.problem(best.x[sample], radius), specs, best.least[sample])
    return bool(resolved and best.loss(sample, radius, estimated_margins(light, specs, {})) > CLEAR_LOSS)


def hoped_by_crown(best: BestRadii, seed: int) -> Tensor:
    """About the most (B,) that CROWN could prove, or the radius so far if that is more.

    No range of CROWN's is narrower than the radius times the neuron's gradient. This takes ranges of about
    that width for free, and bounds the nearest rival at the radius so far.
    """
    graph, radii = best.query.graph, best.radii
    problem, nearest = best.query.problem(best.x, radii), best.table.argmin(1)
    rows = torch.arange(len(nearest), device=nearest.device)

    def run(samples: slice, entries: int) -> Tensor:
        choose = _hopeful(_moves(graph, best.x[samples], radii[samples], seed))
        state = propagate(problem, samples, Refiner(lambda _: choose), {}, entries)
        return margins_of(state, best.specs[rows, nearest][samples, None])[:, 0]

    margins = torch.cat(in_chunks(graph, len(radii), run)) - best.least[rows, nearest]
    # The share of the margin that CROWN gives up grows at least in proportion to the radius.
    return radii / (1 - margins / best.room[rows, nearest]).clamp(max=1)


def _moves(graph: Graph, x: Tensor, radii: Tensor, seed: int) -> dict[int, Tensor]:
    """For each node, about the radius times the length of each entry's gradient."""
    generator = torch.Generator(x.device).manual_seed(seed)
    noise = torch.randn(DIRECTIONS, 1, *x.shape[1:], generator=generator, dtype=x.dtype, device=x.device)
    root = graph.input.size**0.5
    points = torch.cat([x[None], x + noise * per_sample(radii / root, x)]).flatten(0, 1)
    runs = ((node, value.unflatten(0, (-1, len(x)))) for node, value in walk(graph, VALUE_RULES, points))
    return {node.index: (value[1:] - value[0]).square().mean(0).sqrt() * root for node, value in runs}


def _hopeful(moves: dict[int, Tensor]) -> Choose:
    def choose(state: State, node: Node[Any], projections: bool) -> tuple[()]:
        x, move = state.known[node.index], HOPE * moves[node.index]
        if not projections:
            low, high = x.low.fmax(x.reference - move), x.high.fmin(x.reference + move)
            state.known[node.index] = replace(x, low=low, high=high)
        return ()

    return choose
