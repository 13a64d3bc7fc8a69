"""How bound and witness grow through the layers: pictures for reports, not proved numbers."""

import math
from dataclasses import dataclass

import torch

from certgsvd.core.ellipsoids.check import Proof
from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Reshape
from certgsvd.core.lipschitz.blocks import Unit, compose
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.lipschitz.witness import Witness
from certgsvd.core.rigor.machine import repeatable
from certgsvd.search.cost import pass_cost
from certgsvd.search.ellipsoids.ascent import Ascent
from certgsvd.search.witness.pairs import witness_growth

MOST_LAYERS = 48
COLUMNS, STEPS = 8, 16
MOST_WORK = 1e10


@dataclass(frozen=True)
class Layer:
    """log10 of how much further than the input one tensor moves. None where it is not known or is 0."""

    name: str
    blocks: float | None
    bound: float | None
    witness: float | None


@repeatable()
@torch.no_grad()
def growth(graph: Graph, units: list[Unit], ranges: Ranges, proof: Proof, witness: Witness) -> list[Layer]:
    """One entry for each of some tensors that every path goes through, ending with the output."""
    blocks, moves, cuts = compose(units), witness_growth(graph, witness), set(graph.cuts)
    shown = [u for u in units if u.output in cuts and not all(isinstance(n.op, Reshape) for n in u.nodes)]
    shown = shown[::-1][:: max(-(-len(shown) // MOST_LAYERS), 1)][::-1]
    bounds = {index: bound.log10 for index, bound in proof.reach.items()}
    for section in proof.evidence.sections:
        relaxation = relax(graph, section, ranges)
        inner = [unit.output for unit in shown if section.handover < unit.output < section.stop]
        if len(inner) * COLUMNS * STEPS * pass_cost(relaxation.graph) <= MOST_WORK:
            for index in inner:
                bounds[index] = bounds[section.start] + _estimate(
                    relaxation.graph.up_to(relaxation.placed[index])
                )
    return [
        Layer(
            _name(unit),
            *map(_known, (blocks[unit.output].log10, bounds.get(unit.output), moves[unit.output])),
        )
        for unit in shown
    ]


def _name(unit: Unit) -> str:
    return next((node for node in reversed(unit.nodes) if hasattr(node.op, "weight")), unit.nodes[-1]).name


def _known(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _estimate(relaxed: Graph) -> float:
    """About what the ellipsoid would prove, had the model ended here."""
    ascent = Ascent(relaxed, COLUMNS, torch.float64, seed=0)
    try:
        for _ in range(STEPS):
            ascent.step()
    except ProofFailure:
        return math.nan
    return math.log10(ascent.gain)
