"""The checking pass: from sections and multipliers, however they were found, to a proved ellipsoid.

For inputs x and x′ of the domain, let Δ be the difference of some tensors' values. The *ellipsoid* of a
matrix M holds Δ if |⟨a, Δ⟩|² ≤ aᵀMa·‖x − x′‖² for every a. A linear layer A turns M into AMAᵀ. A nonlinear
node is relaxed to a *sector* (`sectors`), and one positive *multiplier* for each of its groups gives the
next M by the S-procedure (`steps`). A *section* is a stretch of the graph that M is carried through.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from certgsvd.core.ellipsoids import dense, frequency, steps
from certgsvd.core.ellipsoids.relaxation import Relaxation, Section, centred_in, relax
from certgsvd.core.ellipsoids.sectors import Sector
from certgsvd.core.ellipsoids.stages import Stage
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.blocks import Matrices, Unit, bound_units, compose
from certgsvd.core.lipschitz.chains import MOST_ENTRIES
from certgsvd.core.lipschitz.output import OutputEllipsoid, block_ellipsoid, matrices_used
from certgsvd.core.lipschitz.pins import has_pins
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.definite import root_above
from certgsvd.core.rigor.scalar import ONE, UpperBound

# For a sector, multipliers to try in turn. The first that can be proved is used.
Proposals = Callable[[Sector], Iterable[Tensor]]
State = TypeVar("State")


@dataclass(frozen=True)
class Evidence:
    """All that the checking pass needs besides the graph and the domain. Block rules cover the rest.

    `refined` and `lookback` say how the ranges on a bounded domain are narrowed (see `crown.refinement`).
    `pins` says that the graph is one from `with_pins`. `centred` lists the nodes whose sectors are centred at
    their Jacobians (see `centring`).
    """

    sections: tuple[Section, ...] = ()
    multipliers: Mapping[str, Tensor] = field(default_factory=dict)
    refined: Tensor | None = None
    lookback: int | None = None
    matrices: Matrices = field(default_factory=Matrices)
    pins: bool = False
    centred: frozenset[int] = frozenset()

    def proposals(self, sector: Sector) -> list[Tensor]:
        return [self.multipliers[sector.key]] if sector.key in self.multipliers else []


@dataclass(frozen=True)
class Proof:
    """‖f(x) − f(x′)‖ ≤ upper·‖x − x′‖ on the domain. `reach` has such a bound for some inner nodes.

    `sections` has one unit for each section of the evidence, with the bound that its ellipsoid gives.
    """

    upper: UpperBound
    ellipsoid: OutputEllipsoid
    reach: Mapping[int, UpperBound]
    evidence: Evidence
    sections: Sequence[Unit] = ()


@torch.no_grad()
def check_section(relaxation: Relaxation, proposals: Proposals) -> OutputEllipsoid:
    """An ellipsoid for the section's output, as a function of its input."""
    graph = relaxation.graph
    ones = torch.ones((), dtype=torch.float64, device=graph.device)
    if relaxation.handover:
        first, *others = relaxation.frequency_stages
        spectrum = frequency.from_diagonal(first, ones.expand(frequency.width(graph.input)))
        for stage in others:
            spectrum = advance(frequency.advance, spectrum, stage, proposals, by_channel=True)
        if not relaxation.dense_stages:
            return OutputEllipsoid(graph.output.size, UpperBound.of(spectrum.largest_eigenvalue()).sqrt())
    first, *others = relaxation.dense_stages
    state = (
        frequency.hand_over(spectrum, first)
        if relaxation.handover
        else dense.from_diagonal(first, ones.expand(graph.input.size))
    )
    for stage in others:
        state = advance(dense.advance_last if stage is others[-1] else dense.advance, state, stage, proposals)
    if isinstance(state, dense.Factor):
        return OutputEllipsoid.spanned_by(Ball(state.rows, state.errors[:, None].expand_as(state.rows)), ONE)
    return OutputEllipsoid.spanned_by(Ball.exact(root_above(state)), ONE)


def advance(
    step: Callable[[State, Stage, steps.Weights], State],
    state: State,
    stage: Stage,
    proposals: Proposals,
    by_channel: bool = False,
) -> State:
    """`step` through the stage, with the first proposed multipliers that it accepts; else ProofFailure."""
    node: Any = stage.sector
    shapes = (node.op.groups, node.op.groups) if by_channel else (node.input_shapes[0], node.shape)
    problem = "no multipliers are given"
    for multipliers in proposals(node.op):
        try:
            return step(state, stage, steps.weigh(node.op, multipliers, *shapes))
        except ProofFailure as failure:
            problem = str(failure)
    raise ProofFailure(f"at layer '{node.name}', {problem}")


def conclude(
    graph: Graph, units: Sequence[Unit], sections: Mapping[Section, OutputEllipsoid], evidence: Evidence
) -> Proof:
    """Compose the sections' ellipsoids, which `evidence` proves, with the block rules for the other units."""
    whole = [
        Unit(graph.nodes[s.start + 1 : s.stop + 1], found.radius, s.start) for s, found in sections.items()
    ]
    merged = with_sections(units, whole)
    reach = compose(merged)
    last = next((section for section in sections if section.stop == graph.output.index), None)
    if last is not None:
        ellipsoid = OutputEllipsoid(
            graph.output.size, sections[last].scale * reach[last.start], sections[last].generators
        )
    else:
        ellipsoid = block_ellipsoid(graph, merged)
    matrices = matrices_used(units, merged[-1:] if last is None else [])
    evidence = replace(evidence, matrices=matrices, pins=has_pins(graph))
    return Proof(min(reach[graph.output.index], ellipsoid.radius), ellipsoid, reach, evidence, whole)


def with_sections(units: Sequence[Unit], sections: Sequence[Unit]) -> list[Unit]:
    """The units in order, with each section in place of those that it covers."""
    others = [unit for unit in units if not any(s.inputs[0] < unit.output <= s.output for s in sections)]
    return sorted([*others, *sections], key=lambda unit: unit.output)


def check(
    graph: Graph,
    ranges: Ranges,
    evidence: Evidence,
    progress: Progress = silent,
    units: Sequence[Unit] | None = None,
) -> Proof:
    """What the evidence proves, with no search. ProofFailure if it does not fit the graph."""
    units, reached = bound_units(graph, ranges, evidence.matrices, progress) if units is None else units, 0
    cuts = {0, *(unit.output for unit in units)}.intersection(graph.cuts)
    for section in evidence.sections:
        start, handover, stop = ends = section.start, section.handover, section.stop
        on_cuts = all(isinstance(end, int) and end in cuts for end in ends)
        if not (on_cuts and reached <= start <= handover <= stop and start < stop):
            raise ProofFailure("the sections do not follow the graph's cuts")
        reached = stop
    if evidence.centred and not ranges:
        # A quadratic form is built from the plain sectors, with the multipliers of a proof without ranges.
        raise ProofFailure("centred sectors need a bounded domain")
    relaxations = {section: relax(graph, section, ranges, evidence.centred) for section in evidence.sections}
    if any(relaxation.largest_matrix() > MOST_ENTRIES for relaxation in relaxations.values()):
        raise ProofFailure(f"a section is too large: its matrices have over {MOST_ENTRIES:,} entries")
    sections = {section: check_section(own, evidence.proposals) for section, own in relaxations.items()}
    proof = conclude(graph, units, sections, evidence)
    sectors = {own.graph.nodes[i].op.key for own in relaxations.values() for i in own.graph.nonlinear}
    if (
        evidence.centred != centred_in(graph, evidence.sections, evidence.centred)
        or evidence.multipliers.keys() - sectors
        or proof.evidence.matrices != evidence.matrices
    ):
        raise ProofFailure("it holds evidence that no step uses")
    return proof
