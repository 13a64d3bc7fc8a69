"""The untrusted search for one sample's anchored multipliers and radius."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from certgsvd.core.ellipsoids.sectors import Sector
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph
from certgsvd.core.radii.anchored import Anchored
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED
from certgsvd.core.rigor.definite import diagonal
from certgsvd.search.crown import refining
from certgsvd.search.crown.recording import Recording
from certgsvd.search.ellipsoids.ascent import Ascent, Multipliers, backward, widened
from certgsvd.search.ellipsoids.prover import Backoff
from certgsvd.search.radii.proofs import RadiusProof

# A pass proves radii down to this share of its own. A smaller one would charge more for execution errors.
LEAST_SHARE = 0.75
COLUMNS, RIVALS = 12, 3
STEPS = 12
AIMS = 3
# Multipliers at the very edge give the best margin but inflate the ranges, which the search takes as fixed.
WIDENING = 0.005
REPAIR_STEP = 0.03
# A neuron that the search wrongly takes for stable costs dearly, so it assumes ranges this much wider.
CAUTION = 1.15
# Far more than a Lipschitz bound wants, so that the multipliers also serve the rivals that are not aimed at.
NOISE = 0.03
# A pass is not worth its cost for less than this gain in the radius.
LEAST_GAIN = 1.01
# The first search knows no ranges from the ellipsoid yet, so it expects too little.
FIRST_GAIN = 0.7
# How far, as a logarithm, a pass is at most expected to fall short of its search.
MOST_SHORTFALL = 0.5


class Relaxed(Anchored):
    """The relaxation with the search's choice of ranges, whose `marks` it keeps."""

    def __init__(self, query: Query, x: Tensor, radius: float) -> None:
        recording = Recording(query.graph, refining.within_budget(query.graph))
        super().__init__(query, x, radius, recording.refiner, LEAST_SHARE)
        self.marks = recording.marks[0]


def proof_of(problem: Relaxed, multipliers: Multipliers) -> RadiusProof:
    decisions = {f"multipliers/{key}": value.float().cpu() for key, value in multipliers.items()}
    decisions |= {"refined": problem.marks, "least_share": torch.tensor(LEAST_SHARE, dtype=torch.float64)}
    return RadiusProof(ANCHORED, problem.radius, decisions, refining.affordable_lookback(problem.query.graph))


def search(
    query: Query, x: Tensor, label: Tensor, known: Tensor, passes: int, seed: int
) -> Iterator[tuple[RadiusProof, Tensor]]:
    """Yield each pass's proof, and the radii that it gives. `known` are proved already."""
    specs, least = query.classifier.margins(label[None])[0], query.least_margins(label[None])[0]
    problem = Relaxed(query, x, float(known.min()) * 1.2)
    room = specs @ problem.anchors[query.graph.output.index].mid.flatten() - least
    reaches, graph = _first_reaches(problem), problem.relaxation.graph
    order = _closest_first(
        _narrowed(problem, reaches), (specs / room[:, None]).reshape(-1, *graph.output.shape)
    )
    shortfall = 0.0
    for done in range(passes):
        rivals = order[:RIVALS]
        try:
            problem, found, gain = _aim(
                problem, x, reaches, specs[rivals] / room[rivals, None], shortfall, seed
            )
            if problem.radius < known.min() * (LEAST_GAIN if done else FIRST_GAIN):
                return
            repairs = Backoff(found, REPAIR_STEP, lambda done: None)
            radii = problem.radii(specs, least, partial(_as_stored, repairs))
        except ProofFailure:
            return
        yield proof_of(problem, repairs.used), radii
        known, reaches = (
            known.maximum(radii),
            {key: CAUTION * reach for key, reach in problem.reaches.items()},
        )
        order = problem.promised.maximum(known).argsort()
        # What widening and execution errors cost. The first pass hides it, by finding tighter ranges.
        promised = float(problem.promised[rivals].min().clamp(min=1e-300))
        shortfall = min(max(-math.log(gain) - math.log(promised), 4 * WIDENING), MOST_SHORTFALL)


def _as_stored(repairs: Backoff, sector: Sector) -> Iterator[Tensor]:
    return (proposal.float() for proposal in repairs(sector))


def _first_reaches(problem: Relaxed) -> dict[str, Tensor]:
    stage = problem.relaxation.dense_stages[1]
    variances = diagonal(problem.first_matrix())
    assert stage.sector is not None
    return {
        stage.sector.op.key: variances[
            stage.positions([stage.operand], lambda node: node.size, variances.device)
        ].sqrt()
    }


def _closest_first(graph: Graph, readouts: Tensor) -> Tensor:
    """The rivals by their slope with every sector at its centre, if all sectors have one."""
    if any(node.op.center is None for node in graph.nodes[1:] if not node.is_linear):
        return readouts.flatten(1).norm(dim=1).argsort(descending=True)
    slopes = backward(graph, readouts, lambda node, adjoint: node.op.center * adjoint)
    return slopes.flatten(1).norm(dim=1).argsort(descending=True)


def _narrowed(problem: Relaxed, reaches: dict[str, Tensor]) -> Graph:
    graph = problem.relaxation.graph
    nodes = [graph.input] + [
        node if node.is_linear else replace(node, op=problem.sector(node.op, reaches.get(node.op.key)))
        for node in graph.nodes[1:]
    ]
    return replace(graph, nodes=tuple(nodes))


def _aim(
    problem: Relaxed, x: Tensor, reaches: dict[str, Tensor], readouts: Tensor, shortfall: float, seed: int
) -> tuple[Relaxed, Multipliers, float]:
    """The problem at the radius that should just use the margins up, its multipliers and its gain."""
    ascent = Ascent(_narrowed(problem, reaches), COLUMNS, torch.float32, seed, readouts)
    ascent.noise, power, before = NOISE, 2.0, None
    for aim in range(AIMS + 1):
        for _ in range(STEPS):
            ascent.step()
        used = math.log(problem.radius * ascent.gain) + shortfall
        if aim == AIMS or abs(used) < 2 * WIDENING:
            break
        if before is not None:
            power = min(max((used - before[1]) / (math.log(problem.radius) - before[0]), 1), 16)
        before = math.log(problem.radius), used
        problem = Relaxed(problem.query, x, problem.radius * math.exp(-used / power))
        ascent.graph = _narrowed(problem, reaches).to(dtype=torch.float32)
    for _ in range(2 * STEPS):
        ascent.step()
    excess = ascent.excess(ascent.multipliers(), 24, 1e-3)
    return (
        problem,
        widened(ascent.graph, ascent.multipliers(times_radius=True), excess + WIDENING),
        ascent.gain,
    )
