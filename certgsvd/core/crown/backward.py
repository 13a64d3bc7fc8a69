"""Lower bounds on linear functions of a node, by backward CROWN (lemma `back-substitution`).

Write d for a node's value less its reference, and s for its allowance (see `intervals`). For each row of
coefficients a, the result K satisfies a·d + |a|·s ≥ K for every execution on the sample's region. The row is
substituted back node by node: through a linear node by its adjoint, through any other by its linear bounds.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown import batching, bilinear, boxes, offsets, relaxations, tangents
from certgsvd.core.crown import rows as moves
from certgsvd.core.crown.intervals import Enclosure, raised
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.slopes import Slopes, decoded
from certgsvd.core.crown.windows import Part, Plan, Window, is_matrix
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.rigor.rounding import TINY


@dataclass(frozen=True)
class Rule:
    """For a linear op, how coefficients move through it. For any other, how it is relaxed."""

    function: Callable[..., Any]
    lemma: str


BACKWARD_RULES: dict[type, Rule] = {
    **dict.fromkeys((ops.ConvTranspose, ops.Gather, ops.Concat), Rule(moves.through_adjoint, "allowance")),
    **dict.fromkeys((ops.Reshape, ops.Add), Rule(moves.through_unchanged, "allowance")),
    ops.Dense: Rule(moves.through_dense, "allowance"),
    ops.Affine: Rule(moves.through_affine, "allowance"),
    ops.Conv: Rule(moves.through_conv, "windows"),
    ops.Activation: Rule(relaxations.activation, "back-substitution"),
    ops.MaxPool: Rule(relaxations.max_pool, "max-pool-lines"),
    ops.Custom: Rule(boxes.by_range, "back-substitution"),
    ops.Normalize: Rule(tangents.by_tangent, "normalize-tangent"),
    ops.Softmax: Rule(tangents.by_tangent, "softmax-tangent"),
    ops.Length: Rule(tangents.by_tangent, "length-tangent"),
    **dict.fromkeys(ops.PRODUCTS, Rule(bilinear.product, "product-planes")),
}


@dataclass
class State:
    """What a pass over one chunk of B samples has found so far.

    `known` has the enclosure of each node passed. `rounding` is the relative error that covers our own
    arithmetic, and `underflow` (B,) what underflowed coefficients can cost. `live` says which neurons of each
    ReLU may be nonzero. `entries` limits a chunk of rows. `multipliers` (B, size) weigh the ends of some
    nodes' ranges, as constraints: the upper end where positive, and the lower where negative.
    """

    graph: Graph
    region: Region
    slopes: Slopes
    rounding: float
    entries: int
    at_input: Callable[[Tensor, Rows, Part], Tensor]
    underflow: Tensor
    known: dict[int, Enclosure] = field(default_factory=dict)
    live: dict[int, batching.Neurons] = field(default_factory=dict)
    multipliers: Mapping[int, Tensor] = field(default_factory=dict)
    ball_offsets: dict[int, offsets.Offset | None] = field(default_factory=dict)
    relaxed: dict[tuple[int, bool], relaxations.Substitution] = field(default_factory=dict)


# Gives a chunk's rows their first coefficients, and the plan that those follow.
Start = Callable[[Rows, Plan], tuple[Tensor, Plan]]


def lower_bounds(
    state: State, name: str, chunks: Iterator[tuple[Rows, Plan]], wanted: Tensor, start: Start
) -> Tensor:
    """The bounds K, as (B, count), of the rows that are `wanted` (B, count); −∞ for the others.

    `name` is that of the rows' node among the slopes.
    """
    places, found = [], []
    for rows, plan in chunks:
        places.append((rows.samples[:, None] * wanted.shape[1] + rows.ids).flatten())
        found.append(_substitute(state, name, rows, *start(rows, plan)).flatten())
    bounds = state.underflow.new_full((wanted.numel(),), -math.inf)
    if found:
        bounds = bounds.scatter(0, torch.cat(places), torch.cat(found))
    bounds = bounds.view_as(wanted) - state.underflow[:, None]
    # Rows that only filled up a chunk are dropped, so that a sample's result is its own.
    return torch.where(wanted & bounds.isfinite(), bounds, -math.inf)


def _substitute(state: State, name: str, rows: Rows, a: Tensor, plan: Plan) -> Tensor:
    pending, total = {next(iter(plan.parts)): a}, a.new_zeros(a.shape[:2])
    for index, part in plan.parts.items():
        node, a = state.graph.nodes[index], pending.pop(index)
        if index in state.multipliers:
            (m,) = rows.read(part, state.multipliers[index])
            a, total = a + m, total + boxes.of_constraint(state.known[index], m, rows, part, state.rounding)
        if not node.inputs:
            return total + state.at_input(a, rows, part)
        if index <= plan.horizon:
            total = total + boxes.on_box(state.known[index], a, rows, part, state.rounding)
            continue
        if node.is_linear:
            moved = rule_for(node, BACKWARD_RULES).function(node, a, rows, part, plan.arriving[index])
        else:
            moved, constant = _through_nonlinear(state, f"{name}/{index}", node, a, rows, part)
            total = total + constant
        for source, g in zip(node.inputs, moved, strict=True):
            g = rows.widened(g, plan.arriving[index], plan.parts[source], state.graph.nodes[source].size)
            pending[source] = pending[source] + g if source in pending else g
    return total


def _through_nonlinear(
    state: State, key: str, node: Node[Any], a: Tensor, rows: Rows, part: Part
) -> tuple[tuple[Tensor, ...], Tensor]:
    def tuning(key: str, part: Part) -> Tensor | None:
        return decoded(rows.read_slots(part, state.slopes[key]), a.dtype) if key in state.slopes else None

    tunable = key in state.slopes
    if (node.index, tunable) not in state.relaxed:
        enclosures = (state.known[index] for index in (*node.inputs, node.index))
        relax = rule_for(node, BACKWARD_RULES).function
        state.relaxed[node.index, tunable] = relax(node, *enclosures, state.rounding, tunable)
    moved, constant = state.relaxed[node.index, tunable](a, rows, part, tuning(key, part))
    if (offset := state.ball_offsets.get(node.index)) is not None:
        constant = raised(constant, offset(a, moved[0], rows, part, tuning(f"{key}/ball", None)))
    return moved, constant


def whole_rows(state: State, target: int, horizon: int, wanted: Tensor) -> Iterator[tuple[Rows, Plan]]:
    """Chunks for rows that may touch every entry of the target."""
    return batching.chunks(state.graph, target, horizon, wanted, state.live, state.entries, one_hot=False)


def entry_bounds(state: State, node: Node[Any], horizon: int, wanted: Tensor) -> Tensor:
    """`lower_bounds` for each entry of the node, and then for the negative of each: (B, 2·size)."""

    def start(rows: Rows, plan: Plan) -> tuple[Tensor, Plan]:
        entry, part = rows.ids % node.size, plan.parts[node.index]
        signs = torch.where(rows.ids < node.size, 1, -1).to(state.underflow)[..., None]
        if is_matrix(node):
            # These rows start one node further back, as rows of the weight.
            (source,), earlier = node.inputs, plan.arriving[node.index]
            a = rows.cut(earlier, node.op.weight, entry).mul_(signs)
            rest = {index: own for index, own in plan.parts.items() if index != node.index}
            return rows.widened(a, earlier, rest[source], state.graph.nodes[source].size), replace(
                plan, parts=rest
            )
        length = node.size
        if isinstance(part, Window):
            entry, length = _place_in(part, entry), part.channels * math.prod(part.size)
        return signs.new_zeros(*entry.shape, length).scatter_(2, entry[..., None], signs), plan

    chunks = batching.chunks(
        state.graph, node.index, horizon, wanted, state.live, state.entries, one_hot=True
    )
    return lower_bounds(state, str(node.index), chunks, wanted, start)


def _place_in(window: Window, entry: Tensor) -> Tensor:
    """Where flat entries of a node come among those of a window that holds them."""
    place, scale = torch.zeros_like(entry), 1
    for length, start, size in reversed(list(zip(window.space, window.start, window.size, strict=True))):
        place, entry, scale = place + (entry % length - start) * scale, entry // length, scale * size
    return place + entry * scale


def projection_bounds(
    state: State, source: int, horizon: int, projections: tangents.Linear, wanted: Tensor
) -> Tensor:
    """How far the projections of a node can fall, and how far they can rise: (2, B, *projections.shape)."""
    x, count = state.known[source], math.prod(projections.shape)

    def start(rows: Rows, plan: Plan) -> tuple[Tensor, Plan]:
        signs = torch.where(rows.ids < count, 1, -1).to(state.underflow)[..., None]
        a = signs.new_zeros(*rows.ids.shape, count).scatter_(2, rows.ids[..., None] % count, signs)
        return projections.moved(a, rows), plan

    found = -lower_bounds(state, "projections", whole_rows(state, source, horizon, wanted), wanted, start)
    pad = projections.unsigned(x.allowance + state.rounding * x.size + TINY)
    return (found.view(len(wanted), 2, *projections.shape).movedim(1, 0).relu() + pad) * (1 + state.rounding)


def chunk_of(slopes: Slopes, samples: slice, device: torch.device) -> Mapping[str, Tensor]:
    return {key: value[samples].to(device) for key, value in slopes.items()}
