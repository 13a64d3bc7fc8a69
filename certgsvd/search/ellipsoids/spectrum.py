"""Shapes the output's ellipsoid for a GSVD, whose σ are its axes. Untrusted.

The Lipschitz bound's multipliers serve the longest axis alone, and those of `volume` all axes together. The
output's matrix is convex in their reciprocals, so a mixture of those is admissible too. A small share of
the second set shortens the other axes, at almost no cost to the longest.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from certgsvd.core.ellipsoids.check import Proof, conclude
from certgsvd.core.ellipsoids.relaxation import Relaxation, Section, relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.blocks import Unit
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Progress
from certgsvd.options import Effort, Objective
from certgsvd.search.cost import pass_cost
from certgsvd.search.ellipsoids import prover
from certgsvd.search.ellipsoids.ascent import Multipliers, widened
from certgsvd.search.ellipsoids.costs import check_cost
from certgsvd.search.ellipsoids.planner import BUDGETS, Budget, plan
from certgsvd.search.ellipsoids.volume import VolumeAscent
from certgsvd.search.factors import FLOOR_WITH_MULTIPLIERS

# `largest` lets σ₁ exceed the Lipschitz bound by this share.
ALLOWANCE = 9e-4
# It tries so many mixtures, from this share on, within that part of the effort's budgets.
MOST_MIXTURES, FIRST_SHARE, MIXING_WORK = 3, 0.015, 0.125
# The volume is flat around its optimum, so its search may stop early.
LEAST_TOLERANCE = 1e-3
# A step's factorisations cost so many times the cube of the number of outputs.
FACTORISATIONS = 100


def prove_spectrum(
    graph: Graph,
    units: Sequence[Unit],
    ranges: Ranges,
    objective: Objective,
    effort: Effort,
    seed: int,
    progress: Progress,
) -> tuple[Proof, list[str]]:
    """The Lipschitz bound's proof, with its last section reshaped if that is better, and notes."""
    proof, notes = prover.prove(graph, units, ranges, effort, seed, progress)
    if graph.output.size == 1 or not graph.nonlinear:
        return proof, notes
    budget = replace(BUDGETS[effort], tolerance=max(BUDGETS[effort].tolerance, LEAST_TOLERANCE))
    sections = proof.evidence.sections
    try:
        if objective is Objective.LARGEST:
            section, relaxation = _last(graph, ranges, proof, sections)
            attempts = _mixtures(proof, relaxation, budget, seed, progress)
        else:
            if not sections or sections[-1].stop < graph.output.index:
                # Block rules gave as short a longest axis, which says nothing of the others.
                sections = tuple(plan(graph, units, budget))
            section, relaxation = _last(graph, ranges, proof, sections)
            found = _least_volume(relaxation, budget, budget.search_work, seed, progress)
            attempts = iter([prover.checked(relaxation, *found, progress)])
        shaped = [_ending_in(graph, units, proof, section, attempt) for attempt in attempts]
    except ProofFailure as failure:
        asked = objective is Objective.VOLUME
        return proof, notes + [
            f"σ is not shaped for volume, and σ₁ is made least instead: {failure}."
        ] * asked
    floor = proof.ellipsoid.radius.log10
    return min([proof, *shaped], key=lambda own: _decades(own.ellipsoid, floor)), notes


def _last(
    graph: Graph, ranges: Ranges, proof: Proof, sections: Sequence[Section]
) -> tuple[Section, Relaxation]:
    if not sections or sections[-1].stop < graph.output.index:
        raise ProofFailure("at this effort no ellipsoid reaches the output")
    section = sections[-1]
    relaxation = relax(graph, section, ranges, proof.evidence.centred)
    if not relaxation.dense_stages:
        raise ProofFailure("the last layers are in frequency form, which bounds the output by a ball")
    return section, relaxation


def _least_volume(
    relaxation: Relaxation, budget: Budget, work: float, seed: int, progress: Progress
) -> tuple[Multipliers, float, float]:
    graph, outputs = relaxation.graph, relaxation.graph.output.size
    if not graph.nonlinear:
        raise ProofFailure("the last section has no multipliers")
    step = 4 * (outputs + budget.columns // 2) * pass_cost(graph) + FACTORISATIONS * outputs**3
    if prover.FIRST_CHECK * step > 2 * work:
        raise ProofFailure(f"at this effort, the search is too costly for {outputs:,} outputs")
    budget = replace(budget, most_steps=min(budget.most_steps, max(int(work / step), prover.FIRST_CHECK)))
    return prover.search(relaxation, budget, work, seed, progress, VolumeAscent)


def _mixtures(
    proof: Proof, relaxation: Relaxation, budget: Budget, seed: int, progress: Progress
) -> Iterator[prover.Attempt]:
    """Those that keep the longest axis within the allowance."""
    tries = min(int(MIXING_WORK * budget.check.work / check_cost(relaxation).work), MOST_MIXTURES)
    if not tries:
        return
    found, excess, _ = _least_volume(relaxation, budget, MIXING_WORK * budget.search_work, seed, progress)
    even, longest, share = widened(relaxation.graph, found, excess), proof.sections[-1].bound, FIRST_SHARE
    for _ in range(tries):
        mixed = {
            key: 1 / ((1 - share) / proof.evidence.multipliers[key].to(own) + share / own)
            for key, own in even.items()
        }
        rise = 1.0
        with contextlib.suppress(ProofFailure):
            attempt = prover.checked(relaxation, mixed, 1.0, 1.0, progress)
            if (rise := 10 ** (attempt.ellipsoid.radius.log10 - longest.log10) - 1) <= ALLOWANCE:
                yield attempt
        # The rise grows faster than the share, and more slowly than its square.
        power = 0.5 if rise <= ALLOWANCE else 1.0
        share = min(share * (0.9 * ALLOWANCE / max(rise, ALLOWANCE / 64)) ** power, 1.0)


def _ending_in(
    graph: Graph, units: Sequence[Unit], proof: Proof, last: Section, attempt: prover.Attempt
) -> Proof:
    """The proof with that last section, after those of its own that end before it."""
    evidence = proof.evidence
    kept = {
        section: OutputEllipsoid(graph.nodes[section.stop].size, unit.bound)
        for section, unit in zip(evidence.sections, proof.sections, strict=True)
        if section.stop <= last.start
    }
    reached = max((section.stop for section in kept), default=0)
    multipliers = {
        key: own for key, own in evidence.multipliers.items() if int(key.partition(".")[0]) <= reached
    } | {key: own.cpu() for key, own in attempt.multipliers.items()}
    centred = frozenset(index for index in evidence.centred if index <= reached) | attempt.centred
    evidence = replace(evidence, sections=(*kept, last), multipliers=multipliers, centred=centred)
    return conclude(graph, units, {**kept, last: attempt.ellipsoid}, evidence)


def _decades(ellipsoid: OutputEllipsoid, longest: float) -> float:
    """The mean log₁₀ of the axes, of which none counts as shorter than σ can be beside 10^longest."""
    axes = torch.ones(ellipsoid.size, dtype=torch.float64)
    if ellipsoid.generators is not None:
        values = torch.linalg.svdvals(ellipsoid.generators.mid).cpu()
        axes = torch.nn.functional.pad(values, (0, ellipsoid.size - len(values)))
    least = longest + math.log10(FLOOR_WITH_MULTIPLIERS)
    return float((axes.log10() + ellipsoid.scale.log10).clamp(min=least).mean())
