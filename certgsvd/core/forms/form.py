"""The quadratic form that a global Lipschitz proof shows to be nonnegative (lemma `quadratic-form`).

Let p be the input of a nonlinear node and z its output. Take any change Δx of the model's input and any
change Δz of each such output, on the node's curve or off it, and let the linear nodes give each Δp. Then

    ‖Δx‖² + Σ (Δz − c·Δp)²/ν − Σ Δp²/D ≥ 0,    ν = r²D,

where c and r are the centre and the radius of each node's sector, and D its multipliers. An entry with
r = 0 is linear: it has Δz = c·Δp, and no term. The fact depends on no sample, radius or class.
"""

import decimal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.ellipsoids.check import Proof, with_sections
from certgsvd.core.ellipsoids.relaxation import SECTOR_RULES, relax
from certgsvd.core.ellipsoids.sectors import Builder, Sector
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node, rule_for
from certgsvd.core.lipschitz.blocks import Unit, compose
from certgsvd.core.lipschitz.rules import feeds_max_pool, steepest, windows_per_entry
from certgsvd.core.rigor.rounding import up
from certgsvd.core.rigor.scalar import UpperBound

# Multipliers and radii stay within this factor of 1, so that their products neither overflow nor underflow.
WIDEST = 2.0**120


@dataclass(frozen=True)
class Term:
    """One node's c, r and D, which broadcast to its `operand` and to its output. D is within rounding."""

    center: Tensor
    radius: Tensor
    limit: Tensor


Form = Mapping[int, Term]


def operand(node: Node[Any], p: Tensor) -> Tensor:
    """The batch as the node's term reads it. For a max-pool that is each window, with −∞ for a repeat."""
    if not isinstance(node.op, ops.MaxPool):
        return p
    ordered, repeated = distinct_windows(node)
    return p.flatten(3)[..., ordered].masked_fill(repeated, -torch.inf)


def distinct_windows(node: Node[ops.MaxPool]) -> tuple[Tensor, Tensor]:
    """The windows (outputs per channel, size), and which of their places repeat an earlier one."""
    ordered = node.op.windows.sort(1).values
    return ordered, F.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))


def from_windows(node: Node[ops.MaxPool], windows: Tensor) -> Tensor:
    """For each entry of the pool's input, the sum over its places in a batch of windows."""
    (ordered, repeated), shape = distinct_windows(node), node.input_shapes[0]
    total = windows.new_zeros(len(windows), *shape).flatten(3)
    return total.index_add_(3, ordered.flatten(), windows.masked_fill(repeated, 0).flatten(3)).view(
        -1, *shape
    )


def form_of(graph: Graph, units: Sequence[Unit], proof: Proof) -> Form:
    """From a proof on all of Rⁿ, and the graph's block bounds. ProofFailure if they are too extreme."""
    sections = {section.stop: section for section in proof.evidence.sections}
    merged, own = with_sections(units, proof.sections), {}
    for place, unit in enumerate(merged):
        if unit.start is not None:
            relaxed = relax(graph, sections[unit.output], {}).graph
            sectors = {relaxed.nodes[index].op.key: relaxed.nodes[index].op for index in relaxed.nonlinear}
            own[unit.output] = _section_terms(graph, unit, sectors, proof.evidence.multipliers)
        elif not unit.nodes[0].is_linear:
            term, bound = _block_term(unit.nodes[0], graph.device)
            own[unit.output], merged[place] = {unit.output: term}, replace(unit, bound=bound)
    form = {
        index: replace(term, limit=term.limit * scale)
        for output, scale in _scales(merged).items()
        for index, term in own.get(output, {}).items()
    }
    for term in form.values():
        numbers = torch.cat([term.limit.flatten(), term.radius[term.radius != 0]])
        if not ((numbers > 1 / WIDEST) & (numbers < WIDEST)).all():
            raise ProofFailure("the model's constants are too extreme for a quadratic form")
    return form


def _scales(units: Sequence[Unit]) -> dict[int, float]:
    """For each unit, what its multipliers are scaled by: its input's squared constant over its share.

    The output has the share 1, and each unit hands its share to its inputs in proportion to their constants.
    """
    reach = {index: bound.value for index, bound in compose(units).items()}
    if not all(reach.values()):
        raise ProofFailure("a part of the model is constant, and has no quadratic form")
    shares, scales = {unit.output: Decimal(1) for unit in units[-1:]}, {}
    with decimal.localcontext(decimal.Context(40, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)):
        for unit in reversed(units):
            parts = [reach[source] ** unit.power for source in unit.inputs]
            for source, part in zip(unit.inputs, parts, strict=True):
                shares[source] = shares.get(source, 0) + shares[unit.output] * part / sum(parts)
            scales[unit.output] = float(reach[unit.inputs[0]] ** 2 / shares[unit.output])
    # Past these ends, a scale or the multipliers that it scales may have underflowed. A 0 is refused later.
    return {index: scale if WIDEST**-2 < scale < WIDEST**2 else 0.0 for index, scale in scales.items()}


def _block_term(node: Node[Any], device: torch.device) -> tuple[Term, UpperBound]:
    """A term q and a bound B with ‖Δz‖² ≤ B²(‖Δp‖² + q)."""
    builder = Builder(node.input_shapes[0], device)
    rule_for(node, SECTOR_RULES)(builder, node, {}, builder.nodes[0])
    relaxed = builder.finish()
    sector: Sector = relaxed.nodes[relaxed.nonlinear[0]].op
    if sector.center is None:
        limit = windows_per_entry(node) if isinstance(node.op, ops.MaxPool) else 1
        bound = UpperBound.of(float(sector.radius.max())) * UpperBound.of(limit).sqrt()
        return _term(node, sector, sector.radius.new_full((), limit)), bound
    limits = torch.where(sector.radius > 0, 1 + sector.center.abs() / sector.radius, 1)
    return _term(node, sector, limits), UpperBound.of(float(up(sector.center.abs() + sector.radius).max()))


def _term(node: Node[Any], sector: Sector, limits: Tensor) -> Term:
    radius, limits = sector.radius, limits.to(sector.radius)
    if sector.center is None and not radius.all():
        # Nothing has checked the multiplier of a group with r = 0.
        raise ProofFailure(f"layer '{node.name}' is constant, and has no term in the quadratic form")
    if isinstance(node.op, ops.MaxPool):
        # A term for a whole channel is at most the sum of those of its windows.
        limits = limits * radius.square()
        radius, limits = radius.new_ones(()), limits.view(*limits.shape[:2], -1, 1) if limits.ndim else limits
    return Term(torch.zeros_like(radius) if sector.center is None else sector.center, radius, limits)


def _section_terms(
    graph: Graph, unit: Unit, sectors: Mapping[str, Sector], multipliers: Mapping[str, Tensor]
) -> dict[int, Term]:
    terms: dict[int, Term] = {}
    for node in (node for node in reversed(unit.nodes) if not node.is_linear):
        if (key := str(node.index)) in sectors:
            terms[node.index] = _term(node, sectors[key], multipliers[key])
        elif feeds_max_pool(graph, node):
            pool = graph.nodes[graph.consumers[node.index][0]]
            terms[node.index] = _before_pool(node, pool, terms[pool.index])
        else:
            raise ProofFailure(f"layer '{node.name}' has no term in the quadratic form")
    return terms


def _before_pool(node: Node[ops.Activation], pool: Node[ops.MaxPool], pooled: Term) -> Term:
    """The section scaled the activation's input by its steepness. Its term takes over from the pool's."""
    windows = (1 / pooled.limit).expand(1, *pool.shape[:2], *pool.op.windows.shape)
    weights, radius = from_windows(pool, windows)[0], steepest(node, None).to(windows)
    # An entry outside all windows reaches nothing, and needs no term.
    radius = torch.where(weights > 0, radius, 0)
    return Term(radius.new_zeros(()), radius, torch.where(radius > 0, 1 / (weights * radius.square()), 1))
