"""Bound propagation: proved ranges of nodes, and proved lower bounds on linear functions of the output.

The nodes are enclosed in order. Each gets a box by interval arithmetic, which CROWN (Zhang et al., 2018) then
narrows at the entries that a `Refiner` chooses. Every bound holds on each sample's region, for the
real-valued function and for every execution in the `arithmetic`. A sample's result depends on the rest of the
batch, the chunking and the device only through float64 rounding.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown import intervals, offsets
from certgsvd.core.crown.backward import (
    State,
    chunk_of,
    entry_bounds,
    lower_bounds,
    projection_bounds,
    whole_rows,
)
from certgsvd.core.crown.batching import Neurons, in_chunks
from certgsvd.core.crown.cuts import Cut
from certgsvd.core.crown.refinement import Refiner, horizon_of, row_groups
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.slopes import MARGINS, Slopes, check_slopes
from certgsvd.core.crown.tangents import PROJECTION_RULES
from certgsvd.core.crown.windows import Plan, is_matrix
from certgsvd.core.errors import InputError
from certgsvd.core.graph import ops, poles
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.options import Arithmetic
from certgsvd.core.rigor.rounding import TINY, known_below

# Proved Lipschitz constants, on the domain, of nodes that feed activations: one number each.
Balls = Mapping[int, Tensor]


@dataclass(frozen=True)
class Problem:
    """B regions of one graph. `balls` are trusted, and used for norm 2 only.

    Only those executions count in which some nodes lie in `imposed` ranges (B, *shape), and whose input
    satisfies the `cut`.
    """

    graph: Graph
    region: Region
    arithmetic: Arithmetic
    balls: Balls = field(default_factory=dict)
    imposed: Mapping[int, Interval] = field(default_factory=dict)
    cut: Cut | None = None

    def __getitem__(self, samples: slice | Tensor) -> "Problem":
        imposed = {index: (low[samples], high[samples]) for index, (low, high) in self.imposed.items()}
        return replace(self, region=self.region[samples], imposed=imposed, cut=self.cut and self.cut[samples])


@torch.no_grad()
def node_ranges(problem: Problem, refiner: Refiner) -> dict[int, Interval]:
    """For each node, the ends (B, *shape) of a box that holds its value. An unknown end is infinite."""
    graph = _checked(problem).graph

    def run(samples: slice, entries: int) -> list[Interval]:
        return [(x.low, x.high) for x in propagate(problem, samples, refiner, {}, entries).known.values()]

    return {
        index: (torch.cat([low for low, _ in parts]), torch.cat([high for _, high in parts]))
        for index, parts in enumerate(zip(*in_chunks(graph, len(problem.region), run), strict=True))
    }


@torch.no_grad()
def margin_bounds(problem: Problem, specs: Tensor, refiner: Refiner, slopes: Slopes | None = None) -> Tensor:
    """Lower bounds (B, m) on specs·f for `specs` (B, m, outputs).

    A bound is −∞ where nothing is proved. Any `slopes` are sound, but ill-formed ones raise ProofFailure.
    """
    graph, region = _checked(problem).graph, problem.region
    if specs.ndim != 3 or (len(specs), specs.shape[2]) != (len(region), graph.output.size):
        raise InputError(f"the margins have shape {tuple(specs.shape)}, not (samples, margins, outputs)")
    check_slopes(graph, slopes or {}, len(region))

    def run(samples: slice, entries: int) -> Tensor:
        state = propagate(problem, samples, refiner, chunk_of(slopes or {}, samples, graph.device), entries)
        return margins_of(state, specs[samples].to(region.centers))

    return torch.cat(in_chunks(graph, len(region), run))


def _checked(problem: Problem) -> Problem:
    region, shape = problem.region, problem.graph.input.shape
    exact = region.centers.dtype == region.radii.dtype == torch.float64
    if not (len(region) and region.centers.shape[1:] == shape and exact):
        raise InputError(f"a region needs one or more float64 samples of shape {shape}")
    return problem


def propagate(problem: Problem, samples: slice, refiner: Refiner, slopes: Slopes, entries: int) -> State:
    """Enclose the nodes in order for a chunk of the samples, refining each before the next one reads it."""
    problem = problem[samples]
    graph, region, balls = problem.graph, problem.region, problem.balls
    rounding, box = intervals.rounding_of(graph), region.hull()
    reference = region.centers if region.norm == 2 else ((box[0] + box[1]) / 2).detach()
    at_input = offsets.input_bound(region, reference, rounding)
    at_input = problem.cut.within(at_input, box, reference, rounding) if problem.cut else at_input
    state = State(graph, region, slopes, rounding, entries, at_input, torch.full_like(region.radii, TINY))
    norms = intervals.first_layer_norms(graph) if region.norm == 2 else {}
    choose, groups, ranges = refiner.for_samples(samples), row_groups(graph), {0: box}
    drifts: list[Tensor] = []
    undefined = None
    for node in graph.nodes:
        with torch.no_grad():
            error = execution_error(graph, node, ranges, problem.arithmetic)
            if poles.is_local(node):
                here = ~poles.covered(node, *ranges[node.inputs[0]]).reshape(len(region), -1).all(1)
                undefined = here if undefined is None else undefined | here
            if undefined is not None:
                # A later tanh must not bound what may be NaN (lemma `poles`).
                error = error.masked_fill(per_sample(undefined, error), torch.inf)
        if inputs := [state.known[i] for i in node.inputs]:
            x = intervals.enclose_node(node, inputs, error, rounding)
        else:
            x = intervals.enclose_input(box, reference, error, rounding)
        if node.index in problem.imposed:
            low, high = problem.imposed[node.index]
            x = replace(x, low=x.low.maximum(low), high=x.high.minimum(high))
        # In float16 a dead neuron that stays pays an error, so the bound would depend on the chunks.
        x = x if problem.arithmetic == Arithmetic.FLOAT16 else _without_dead_neurons(state, node, x)
        state.underflow = state.underflow + TINY * (x.size + x.allowance.detach()).reshape(
            len(region), -1
        ).sum(1)
        if node.index in norms:
            reach = per_sample(region.radii, x.low) * norms[node.index].to(x.low) + TINY
            x = intervals.narrowed(x, reach, reach, rounding)
        state.known[node.index] = x
        for projections, narrow in ((True, _bound_projections), (False, _narrow_box)):
            for wanted in choose(state, node, projections) if (node.index, projections) in groups else ():
                narrow(state, node, refiner, wanted)
        ranges[node.index] = state.known[node.index].low, state.known[node.index].high
        if region.norm == 2 and balls:
            drifts.append(offsets.drift_of(node, state.known, drifts, rounding))
            if isinstance(node.op, ops.Activation) and (source := node.inputs[0]) in balls:
                radii = offsets.ball_radii(region, balls[source], drifts[source], rounding)
                state.ball_offsets[node.index] = offsets.ball_offset(
                    node, state.known[source], x, radii, rounding
                )
    return state


def _without_dead_neurons(state: State, node: Node[Any], x: intervals.Enclosure) -> intervals.Enclosure:
    """Lets the neurons that are proved to be 0 leave the matrices that read them (lemma `allowance`)."""
    readers = [state.graph.nodes[index] for index in state.graph.consumers[node.index]]
    if getattr(node.op, "kind", None) != "relu" or not any(map(is_matrix, readers)):
        return x
    live = state.known[node.inputs[0]].high > 0
    if (neurons := Neurons.if_sparse(live.reshape(len(live), -1))) is not None:
        state.live[node.index] = neurons
    return intervals.without_dead(x, live)


def _narrow_box(state: State, node: Node[Any], refiner: Refiner, wanted: Tensor) -> None:
    x = state.known[node.index]
    ends = wanted.view(len(wanted), 2, -1)
    ends = torch.where(x.reference.reshape(len(wanted), 1, -1) > 0, ends, ends.flip(1)).flatten(1)
    found = -entry_bounds(state, node, horizon_of(state.graph, node.index, refiner.lookback), ends)
    below, above = found.view(-1, 2, *node.shape).unbind(1)
    state.known[node.index] = intervals.narrowed(x, below, above, state.rounding)


def _bound_projections(state: State, node: Node[Any], refiner: Refiner, wanted: Tensor) -> None:
    (source,) = node.inputs
    projections = PROJECTION_RULES[type(node.op)](node, state.known[source])
    found = projection_bounds(
        state, source, horizon_of(state.graph, source, refiner.lookback), projections, wanted
    )
    state.known[node.index] = replace(state.known[node.index], projected=found)


def margins_of(state: State, specs: Tensor) -> Tensor:
    """Lower bounds (B, m) on specs·f: the better of the output box's and CROWN's."""
    return intervals.raised(by_output_box(state, specs), by_substitution(state, specs))


def by_output_box(state: State, specs: Tensor) -> Tensor:
    y = state.known[state.graph.output.index]
    return known_below(_lowest(specs, (y.low + y.high) / 2, (y.high - y.low) / 2, state.rounding))


def by_substitution(state: State, specs: Tensor) -> Tensor:
    output, rounding = state.graph.output.index, state.rounding
    y = state.known[output]

    def start(rows: Rows, plan: Plan) -> tuple[Tensor, Plan]:
        return specs[rows.samples[:, None], rows.ids], plan

    wanted = torch.ones_like(specs[..., 0], dtype=torch.bool)
    moved = lower_bounds(state, MARGINS, whole_rows(state, output, 0, wanted), wanted, start)
    return _lowest(specs, y.reference, y.allowance, rounding) + (moved - rounding * moved.detach().abs())


def _lowest(specs: Tensor, middle: Tensor, spread: Tensor, rounding: float) -> Tensor:
    middle, spread = (part.reshape(len(specs), -1, 1) for part in (middle, spread))
    loss = specs.abs() @ (spread * (1 + rounding) + rounding * middle.abs() + TINY)
    return (specs @ middle - loss)[..., 0] - TINY
