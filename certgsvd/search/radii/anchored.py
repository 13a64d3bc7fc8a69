"""Anchored radii, in passes: each is aimed by `aiming`, checked by the core, and narrows the next one."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from certgsvd.core.ellipsoids.sectors import Sector
from certgsvd.core.errors import ProofFailure
from certgsvd.core.radii.anchored import Anchored
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED
from certgsvd.core.rigor.definite import diagonal
from certgsvd.search.crown import refining
from certgsvd.search.crown.recording import Recording
from certgsvd.search.ellipsoids.ascent import Multipliers
from certgsvd.search.ellipsoids.prover import Backoff
from certgsvd.search.radii.aiming import RIVALS, WIDENING, Target, aimed, first_targets
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.proofs import RadiusProof

# A pass proves radii down to this share of its own. A smaller one would charge more for execution errors.
LEAST_SHARE = 0.75
REPAIR_STEP = 0.03
# A neuron that the search wrongly takes for stable costs dearly, so it assumes ranges this much wider.
CAUTION = 1.15
# A pass is not worth its cost for less than this gain in the radius.
LEAST_GAIN = 1.005
# Gains shrink fast: the last pass is left out unless the one before aimed this far above what was proved.
LAST_GAIN = 1.06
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


def widen(best: BestRadii, samples: Tensor, known: Tensor, enough: Tensor, passes: int, seed: int) -> None:
    """Raise the radii of a stack of samples from about `known` (samples, rivals), up to `enough`."""
    query, radii = best.query, known.amin(1) * 1.2
    try:
        first = Relaxed(query, best.x[samples[0]], float(radii[0]))
    except ProofFailure:
        return
    relaxed, wanted = first.relaxation.graph, dict(zip(samples.tolist(), enough, strict=True))
    targets = first_targets(best, relaxed, samples, known, radii, _first_reaches(first))
    for done in range(passes):
        before = {own.sample: own.known.min() for own in targets}
        aims, targets = list(aimed(best, relaxed, targets, seed)), []
        for target, multipliers, gain in aims:
            if target.radius >= target.known.min() * (LEAST_GAIN if done else FIRST_GAIN):
                with contextlib.suppress(ProofFailure):
                    problem = Relaxed(query, best.x[target.sample], target.radius)
                    targets.append(_checked(best, problem, target, multipliers, gain))
                    relaxed = problem.relaxation.graph
        targets = [own for own in targets if best.radii[own.sample] < wanted[own.sample]]
        if done and done == passes - 2:
            targets = [own for own in targets if own.radius > LAST_GAIN * before[own.sample]]
        if not targets:
            return


def _checked(
    best: BestRadii, problem: Relaxed, target: Target, multipliers: Multipliers, gain: float
) -> Target:
    """Record what the multipliers prove, and return the next pass's target."""
    repairs, sample = Backoff(multipliers, REPAIR_STEP, lambda done: None), target.sample
    radii = problem.radii(best.specs[sample], best.least[sample], partial(_as_stored, repairs))
    best.record_radii(target.rivals.new_tensor([sample]), [proof_of(problem, repairs.used)], radii[None])
    known = target.known.maximum(radii)
    # What widening and execution errors cost. The first pass hides it, by finding tighter ranges.
    promised = float(problem.promised[target.rivals].min().clamp(min=1e-300))
    return replace(
        target,
        known=known,
        rivals=problem.promised.maximum(known).argsort()[:RIVALS],
        reaches={key: CAUTION * reach for key, reach in problem.reaches.items()},
        shortfall=min(max(-math.log(gain) - math.log(promised), 4 * WIDENING), MOST_SHORTFALL),
    )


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
