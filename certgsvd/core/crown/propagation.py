"""The checking pass: proved ranges of nodes, and proved lower bounds on margins.

Every bound holds on each sample's region for the real-valued function and for every execution in the
`arithmetic` that `graph.execution` describes. A sample's result depends on the rest of the batch,
the chunking and the device only through float64 rounding.

`work` is about how many multiply-adds **each sample** may spend on refining intervals by CROWN. The
early layers are served first. `refinement_cost` is what refining everything would take.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from certgsvd.core.crown import intervals, offsets
from certgsvd.core.crown.backward import State, chunk_of, entry_bounds, lower_bounds, probe_bounds
from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.slopes import MARGINS, Slopes, check_slopes, slope_shapes, targets_of
from certgsvd.core.crown.tangents import PROBE_RULES
from certgsvd.core.crown.windows import plan_from, range_plan
from certgsvd.core.errors import InputError
from certgsvd.core.graph import activations, ops
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.options import Arithmetic
from certgsvd.core.rigor.rounding import TINY, divided, known_below

# Proved Lipschitz constants, on the domain, of nodes that feed activations: one number each.
Balls = Mapping[int, Tensor]
Result = TypeVar("Result")

# The entries in a chunk of rows. A CPU is quickest when they stay in its cache.
CPU_ENTRIES = 3 * 2**17
GPU_ENTRIES = 2**23
# A chunk of samples holds this many times more entries of nodes.
SAMPLE_ROOM = 3


def node_ranges(graph: Graph, region: Region, *, arithmetic: Arithmetic, work: float) -> dict[int, Interval]:
    """For each node, the ends (B, *shape) of a box that holds its value. An unknown end is infinite.

    CROWN refines the entries that feed a nonlinear node, until that node is linear on their range.
    """
    _check_region(graph, region)

    def run(samples: slice, entries: int) -> list[Interval]:
        state = propagate(graph, region[samples], {}, {}, arithmetic, work, entries)
        return [(x.low, x.high) for x in state.known.values()]

    with torch.no_grad():
        by_node = zip(*in_chunks(graph, len(region), run), strict=True)
    return {
        index: (torch.cat([low for low, _ in parts]), torch.cat([high for _, high in parts]))
        for index, parts in enumerate(by_node)
    }


def margin_bounds(
    graph: Graph,
    region: Region,
    specs: Tensor,
    *,
    arithmetic: Arithmetic,
    slopes: Slopes | None = None,
    balls: Balls | None = None,
    work: float = math.inf,
) -> Tensor:
    """Lower bounds (B, m) on specs·f, for `specs` (B, m, p); −∞ where nothing is proved.

    `slopes` are untrusted: any values are sound, and wrong keys or shapes raise ProofFailure. `balls`
    are trusted, and used for norm 2 only.
    """
    _check_region(graph, region)
    if specs.ndim != 3 or (len(specs), specs.shape[2]) != (len(region), graph.output.size):
        raise InputError(f"the margins have shape {tuple(specs.shape)}, not (samples, margins, outputs)")
    if slopes is not None:
        check_slopes(slopes, slope_shapes(graph, specs.shape[1], region.norm), len(region))

    def run(samples: slice, entries: int) -> Tensor:
        chosen = chunk_of(slopes or {}, samples, graph.device)
        state = propagate(graph, region[samples], chosen, balls or {}, arithmetic, work, entries)
        return margins_of(state, specs[samples].to(region.centers))

    with torch.no_grad():
        return torch.cat(in_chunks(graph, len(region), run))


def refinement_cost(graph: Graph) -> float:
    """About the multiply-adds of one sample's pass if no neuron is stable."""
    targets = targets_of(graph) - set(intervals.first_layer_norms(graph))
    probed = [node.inputs[0] for node in graph.nodes if type(node.op) in PROBE_RULES]
    return sum(
        2 * graph.nodes[index].size * range_plan(graph, index, one_hot).cost
        for indices, one_hot in ((targets, True), (probed, False))
        for index in indices
    )


def _check_region(graph: Graph, region: Region) -> None:
    tensors = region.centers, region.radii
    if (
        not len(region)
        or region.centers.shape[1:] != graph.input.shape
        or any(t.dtype != torch.float64 for t in tensors)
    ):
        raise InputError(f"a region needs one or more float64 samples of shape {graph.input.shape}")


def in_chunks(graph: Graph, count: int, run: Callable[[slice, int], Result]) -> list[Result]:
    """`run(samples, entries)` over all samples. Running out of memory halves both limits."""
    entries = CPU_ENTRIES if graph.device.type == "cpu" else GPU_ENTRIES
    per_sample_entries = sum(node.size for node in graph.nodes)
    results, done = [], 0
    while done < count:
        step = max(min(SAMPLE_ROOM * entries, GPU_ENTRIES) // per_sample_entries, 1)
        try:
            results.append(run(slice(done, done + step), entries))
            done += step
        except (torch.OutOfMemoryError, MemoryError):
            if entries == 1:
                raise
            entries //= 2
    return results


def propagate(
    graph: Graph,
    region: Region,
    slopes: Slopes,
    balls: Balls,
    arithmetic: Arithmetic,
    work: float,
    entries: int,
) -> State:
    """Enclose the nodes in order, refining each before the next one reads it."""
    rounding, box = intervals.rounding_of(graph), region.hull()
    reference = region.centers if region.norm == 2 else ((box[0] + box[1]) / 2).detach()
    at_input = offsets.input_bound(region, reference, rounding)
    state = State(graph, region, slopes, rounding, entries, at_input, torch.full_like(region.radii, TINY))
    norms, targets = intervals.first_layer_norms(graph), targets_of(graph)
    budget, ranges = torch.full_like(region.radii, work), {0: box}
    drifts: list[Tensor] = []
    for node in graph.nodes:
        with torch.no_grad():
            error = execution_error(graph, node, ranges, arithmetic)
        if inputs := [state.known[i] for i in node.inputs]:
            x = intervals.enclose_node(node, inputs, error, rounding)
            # Each box along a chain of skips would pay again for all earlier errors. Only a lookback
            # relies on those boxes, and without one, stored radii need the same ones as ever.
            if node.is_linear and graph.lookback is not None:
                x = intervals.reboxed(node, inputs, x, rounding)
        else:
            x = intervals.enclose_input(box, reference, error, rounding)
        state.underflow = state.underflow + TINY * (x.size + x.slack.detach()).reshape(len(region), -1).sum(1)
        if region.norm == 2 and node.index in norms:
            reach = per_sample(region.radii, x.low) * norms[node.index].to(x.low) + TINY
            x = intervals.narrowed(x, reach, reach, rounding)
        state.known[node.index] = x
        if type(node.op) in PROBE_RULES:
            budget = _probe(state, node, budget)
        exact = node.index in norms and not (region.norm == 2 and region.domain.is_bounded)
        if node.index in targets and not exact:
            budget = _refine(state, node, budget)
        ranges[node.index] = state.known[node.index].low, state.known[node.index].high
        if region.norm == 2 and balls:
            drifts.append(offsets.drift_of(node, state.known, drifts, rounding))
            if isinstance(node.op, ops.Activation) and (source := node.inputs[0]) in balls:
                radii = offsets.ball_radii(region, balls[source], drifts[source], rounding)
                state.ball_offsets[node.index] = offsets.ball_offset(
                    node, state.known[source], x, radii, rounding
                )
    return state


def _refine(state: State, node: Node[Any], budget: Tensor) -> Tensor:
    """Narrow the node's box by CROWN, and return what is left of each sample's budget.

    The end that could prove a ReLU stable goes first, which mostly makes the other one needless.
    """
    plan = range_plan(state.graph, node.index, one_hot=True)
    if not ((budget >= plan.cost) & state.underflow.isfinite()).any():
        return budget
    positive = state.known[node.index].reference.reshape(len(budget), -1) > 0
    first = torch.cat([positive, ~positive], 1)
    for turn in (first, ~first):
        x = state.known[node.index]
        wanted = turn & _unsettled(state.graph, node, x).reshape(len(budget), -1).repeat(1, 2)
        wanted &= wanted.cumsum(1) <= divided(budget[:, None], plan.cost)
        budget = budget - wanted.sum(1).float() * plan.cost
        below, above = (-entry_bounds(state, plan, wanted)).view(len(budget), 2, *node.shape).unbind(1)
        state.known[node.index] = intervals.narrowed(x, below, above, state.rounding)
    return budget


def _probe(state: State, node: Node[Any], budget: Tensor) -> Tensor:
    """Bound the node's probes by CROWN, and return what is left of each sample's budget."""
    plan = range_plan(state.graph, node.inputs[0], one_hot=False)
    if not ((budget >= plan.cost) & state.underflow.isfinite()).any():
        return budget
    probes = PROBE_RULES[type(node.op)](node, state.known[node.inputs[0]])
    turns = torch.arange(1, 2 * math.prod(probes.shape) + 1, device=budget.device)
    wanted = turns <= divided(budget[:, None], plan.cost)
    found = probe_bounds(state, plan, probes, wanted)
    state.known[node.index] = replace(state.known[node.index], probed=found)
    return budget - wanted.sum(1).float() * plan.cost


def _unsettled(graph: Graph, node: Node[Any], x: Enclosure) -> Tensor:
    """The entries whose range matters to the relaxation of a later node."""
    wanted = torch.zeros_like(x.low, dtype=torch.bool)
    for reader in (graph.nodes[index] for index in graph.consumers[node.index]):
        if isinstance(reader.op, ops.Activation):
            least, most = activations.slopes(reader.op, x.low.detach(), x.high.detach())
            passes_on = any(not graph.nodes[index].is_linear for index in graph.consumers[reader.index])
            wanted |= (least != 0) | (most != 0) if passes_on else least < most
        elif not reader.is_linear:
            wanted |= True
    return wanted


def margins_of(state: State, specs: Tensor) -> Tensor:
    """The better of CROWN's and the output box's lower bound on specs·f."""
    output, rounding = state.graph.output.index, state.rounding
    y, count = state.known[output], specs.shape[1]

    def start(samples: Tensor, ids: Tensor) -> tuple[Rows, Tensor]:
        return Rows(samples, ids, count), specs[samples[:, None], ids]

    def lowest(middle: Tensor, spread: Tensor) -> Tensor:
        middle, spread = (part.reshape(len(specs), -1, 1) for part in (middle, spread))
        return (specs @ middle - specs.abs() @ (spread * (1 + rounding) + rounding * middle.abs() + TINY))[
            ..., 0
        ] - TINY

    wanted = torch.ones_like(specs[..., 0], dtype=torch.bool)
    moved = lower_bounds(state, MARGINS, plan_from(state.graph, output, one_hot=False), wanted, start)
    by_lines = lowest(y.reference, y.slack) + (moved - rounding * moved.detach().abs())
    by_box = lowest((y.low + y.high) / 2, (y.high - y.low) / 2)
    return intervals.raised(known_below(by_box), by_lines)
