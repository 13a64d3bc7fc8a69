"""Back-substitution: lower bounds on rows of coefficients, from one node back to the input."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown import bilinear, boxes, offsets, relaxations, tangents
from certgsvd.core.crown import rows as moves
from certgsvd.core.crown.intervals import Enclosure, raised
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.slopes import Slopes, decoded
from certgsvd.core.crown.windows import Plan, Window, window_before
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.rigor.rounding import TINY


@dataclass(frozen=True)
class Rule:
    """For a linear op, how coefficients move through it. For any other, how it is relaxed."""

    function: Callable[..., Any]
    lemma: str


BACKWARD_RULES: dict[type, Rule] = {
    **dict.fromkeys((ops.ConvTranspose, ops.Gather, ops.Concat), Rule(moves.through_adjoint, "slack")),
    **dict.fromkeys((ops.Reshape, ops.Add), Rule(moves.through_unchanged, "slack")),
    ops.Dense: Rule(moves.through_dense, "slack"),
    ops.Affine: Rule(moves.through_affine, "slack"),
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
    """What a pass over one chunk of samples has found so far. `entries` limits a chunk of rows."""

    graph: Graph
    region: Region
    slopes: Slopes
    rounding: float
    entries: int
    at_input: Callable[[Tensor, Rows, Window | None], Tensor]
    underflow: Tensor
    known: dict[int, Enclosure] = field(default_factory=dict)
    ball_offsets: dict[int, offsets.Offset | None] = field(default_factory=dict)
    relaxed: dict[tuple[int, bool], relaxations.Substitution] = field(default_factory=dict)


def lower_bounds(
    state: State,
    name: str,
    plan: Plan,
    wanted: Tensor,
    start: Callable[[Tensor, Tensor], tuple[Rows, Tensor]],
) -> Tensor:
    """Bounds (B, count) on a·(value − reference) + |a|·slack at the plan's target; −∞ where not `wanted`.

    `start(samples, ids)` gives those rows with their coefficients a. `name` is the target's in the slopes.
    """
    places, found = [], []
    for samples, ids in _chunks(wanted, max(state.entries // plan.width, 1)):
        places.append((samples[:, None] * wanted.shape[1] + ids).flatten())
        found.append(_substitute(state, name, plan, *start(samples, ids)).flatten())
    bounds = state.underflow.new_full((wanted.numel(),), -math.inf)
    if found:
        bounds = bounds.scatter(0, torch.cat(places), torch.cat(found))
    bounds = bounds.view_as(wanted) - state.underflow[:, None]
    # Rows that only filled up a chunk are dropped, so that a sample's result is its own.
    return torch.where(wanted & bounds.isfinite(), bounds, -math.inf)


def _chunks(wanted: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Samples (G,) and rows (G, R) that cover `wanted`, with G·R ≤ limit and like samples together."""
    counts, order = wanted.sum(1).sort(descending=True)
    ids = wanted.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    needed, first = counts.tolist(), 0
    while first < len(needed) and needed[first]:
        samples = order[first : first + max(limit // needed[first], 1)]
        for part in ids[samples, : needed[first]].tensor_split(-(-needed[first] // limit), 1):
            yield samples, part
        first += len(samples)


def _substitute(state: State, name: str, plan: Plan, rows: Rows, a: Tensor) -> Tensor:
    pending, total = {next(iter(plan.windows)): a}, a.new_zeros(a.shape[:2])
    for index, window in plan.windows.items():
        node, a = state.graph.nodes[index], pending.pop(index)
        if not node.inputs:
            return total + state.at_input(a, rows, window)
        if index <= plan.horizon:
            total = total + boxes.on_box(state.known[index], a, rows, window, state.rounding)
            continue
        if node.is_linear:
            parts = rule_for(node, BACKWARD_RULES).function(node, a, rows, window)
        else:
            parts, constant = _through_nonlinear(state, f"{name}/{index}", node, a, rows, window)
            total = total + constant
        for source, part in zip(node.inputs, parts, strict=True):
            part = rows.reframe(part, window_before(node, window), plan.windows[source])
            pending[source] = pending[source] + part if source in pending else part
    return total


def _through_nonlinear(
    state: State, key: str, node: Node[Any], a: Tensor, rows: Rows, window: Window | None
) -> tuple[tuple[Tensor, ...], Tensor]:
    tunable = key in state.slopes
    if (node.index, tunable) not in state.relaxed:
        enclosures = (state.known[index] for index in (*node.inputs, node.index))
        relax = rule_for(node, BACKWARD_RULES).function
        state.relaxed[node.index, tunable] = relax(node, *enclosures, state.rounding, tunable)
    tuning = decoded(rows.read_slots(window, state.slopes[key]), a.dtype) if tunable else None
    parts, constant = state.relaxed[node.index, tunable](a, rows, window, tuning)
    if (offset := state.ball_offsets.get(node.index)) is not None:
        tuning = (
            decoded(rows.read_slots(None, state.slopes[f"{key}/ball"]), a.dtype)[..., 0] if tunable else None
        )
        constant = raised(constant, offset(a, parts[0], rows, window, tuning))
    return parts, constant


def entry_bounds(state: State, plan: Plan, wanted: Tensor) -> Tensor:
    """`lower_bounds` for each entry of the plan's target and then for its negative: (B, 2·size)."""
    target, window = next(iter(plan.windows.items()))
    node = state.graph.nodes[target]
    size, looked_up = node.size, isinstance(node.op, ops.Dense) and node.size == len(node.op.weight)
    if looked_up:
        # These rows start one node further back, as rows of the weight.
        plan = replace(plan, windows={index: w for index, w in plan.windows.items() if index != target})

    def start(samples: Tensor, ids: Tensor) -> tuple[Rows, Tensor]:
        entry, anchors = ids % size, []
        for length in reversed(window.space if window else ()):
            anchors.append(entry % length)
            entry = entry // length
        signs = torch.where(ids < size, 1, -1).to(state.underflow)
        if looked_up:
            return Rows(samples, ids, 2 * size), F.embedding(entry, node.op.weight).mul_(signs[..., None])
        a = signs.new_zeros(*ids.shape, window.channels if window else size)
        return Rows(samples, ids, 2 * size, tuple(anchors[::-1])), a.scatter_(
            2, entry[..., None], signs[..., None]
        )

    return lower_bounds(state, str(target), plan, wanted, start)


def probe_bounds(state: State, plan: Plan, probes: tangents.Linear, wanted: Tensor) -> Tensor:
    """How far probes of the plan's target can fall, and how far they can rise: (2, B, *probes.shape)."""
    x, count = state.known[next(iter(plan.windows))], math.prod(probes.shape)

    def start(samples: Tensor, ids: Tensor) -> tuple[Rows, Tensor]:
        rows, signs = Rows(samples, ids, 2 * count), torch.where(ids < count, 1, -1).to(state.underflow)
        a = signs.new_zeros(*ids.shape, count).scatter_(2, ids[..., None] % count, signs[..., None])
        return rows, probes.moved(a, rows)

    found = -lower_bounds(state, "probes", plan, wanted, start).view(len(wanted), 2, *probes.shape)
    pad = probes.unsigned(x.slack + state.rounding * x.size + TINY)
    return (found.movedim(1, 0).relu() + pad) * (1 + state.rounding)


def chunk_of(slopes: Slopes, samples: slice, device: torch.device) -> Mapping[str, Tensor]:
    return {key: value[samples].to(device) for key, value in slopes.items()}
