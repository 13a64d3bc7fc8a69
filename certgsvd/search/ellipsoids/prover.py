"""Finds an ellipsoid's multipliers, keeping whatever is proved tighter than block rules. Untrusted.

The best multipliers solve a semidefinite program (SDP), LipSDP: minimise ρ such that ρ‖Δx‖² − ‖Δf‖², less
each sector's quadratic constraint times its multiplier, is a positive semidefinite form. Then √ρ is a
Lipschitz bound. `planner` cuts the graph into affordable sections, `ascent` solves each one's dual
approximately, and the core's checking pass accepts the multipliers once they are large enough.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.ellipsoids.check import Evidence, Proof, check_section, conclude
from certgsvd.core.ellipsoids.relaxation import Relaxation, Section, relax
from certgsvd.core.ellipsoids.sectors import Sector
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.blocks import Unit, compose
from certgsvd.core.lipschitz.output import OutputEllipsoid
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Progress
from certgsvd.options import Effort
from certgsvd.search.cost import pass_cost
from certgsvd.search.ellipsoids.ascent import Ascent, Multipliers, depths, widened
from certgsvd.search.ellipsoids.centring import worth_centring
from certgsvd.search.ellipsoids.planner import BUDGETS, Budget, plan, plan_centred, residual_blocks
from certgsvd.search.ellipsoids.potentials import potential_multipliers
from certgsvd.search.folding import folded

# Python's share of a node in one step of the ascent, in the units of `costs`.
NODE_WORK = 5e6
FIRST_CHECK = 16
# Too few columns cannot reach the optimum, however long they run: steps are given up first, down to this.
WANTED_STEPS = 64
LEAST_COLUMNS = 4
# Multipliers stay this far from the edge of what is admissible, so that they verify elsewhere too.
FEASIBILITY_MARGIN = 1e-6
MOST_RETRIES = 16
# Of plain and centred sectors, those that trail by so many decades get no further effort.
HOPELESS = 0.5
# In float32, a potential block meets KKᵀ ⪯ T only to about this share.
POTENTIAL_MARGIN = 2e-5


@dataclass(frozen=True)
class Attempt:
    """A section's proved ellipsoid. Its radius exceeds the search's gain by the share `gap`."""

    ellipsoid: OutputEllipsoid
    multipliers: Multipliers
    gap: float
    centred: frozenset[int] = frozenset()


class Backoff:
    """Proposes the multipliers that were found, then ever larger ones. `used` keeps the last of each."""

    def __init__(self, found: Multipliers, step: float, report: Callable[[float], None]) -> None:
        self.found, self.step, self.report = found, max(step, 16 * FEASIBILITY_MARGIN), report
        self.growth = 1.0
        self.used: Multipliers = {}

    def __call__(self, sector: Sector) -> Iterator[Tensor]:
        self.report(len(self.used) / len(self.found))
        for retry in range(MOST_RETRIES):
            self.used[sector.key] = self.found[sector.key] * self.growth
            yield self.used[sector.key]
            # Later sectors see a larger M, so they grow as well.
            self.growth *= 1 + self.step * 3**retry


def prove(
    graph: Graph, units: Sequence[Unit], ranges: Ranges, effort: Effort, seed: int, progress: Progress
) -> tuple[Proof, list[str]]:
    """The best proof of this effort and of all lower ones, and a note on each section that fell back."""
    potentials = _potential_blocks(graph, units, ranges, progress)
    best, notes = assemble(graph, units, potentials), list[str]()
    attempts: dict[tuple[Section, frozenset[int]], Attempt] = {}
    choices = list(dict.fromkeys((frozenset[int](), worth_centring(graph, ranges))))
    for rung in effort.rungs:
        budget, bounds = BUDGETS[rung], {}
        for centred in choices:
            if not centred:
                # A short search through potential blocks does not reach what their closed form gives.
                sections = plan(graph, units, budget, potentials if rung is Effort.FAST else ())
            elif not (sections := plan_centred(graph, units, budget, centred)):
                continue
            relaxations = {section: relax(graph, section, ranges, centred) for section in sections}
            searched, failures = _searched(graph, relaxations, attempts, budget, seed, progress)
            proof = assemble(graph, units, _better_of(graph, units, searched, potentials))
            bounds[centred] = proof.upper.log10
            notes = failures if not centred or proof.upper < best.upper else notes
            best = proof if proof.upper < best.upper else best
        if len(bounds) > 1:
            choices = [own for own in choices if not bounds[own] > min(bounds.values()) + HOPELESS]
    return best, notes


def _searched(
    graph: Graph,
    relaxations: Mapping[Section, Relaxation],
    attempts: dict[tuple[Section, frozenset[int]], Attempt],
    budget: Budget,
    seed: int,
    progress: Progress,
) -> tuple[dict[Section, Attempt], list[str]]:
    """Each section's best attempt so far, which `attempts` keeps, and a note on each one that failed."""
    total, notes = sum(_step_work(relaxation.graph, 1) for relaxation in relaxations.values()), []
    keys = {section: (section, relaxation.centred) for section, relaxation in relaxations.items()}
    for section, relaxation in relaxations.items():
        earlier = attempts.get(keys[section])
        if earlier and earlier.gap <= budget.tolerance:
            continue
        work = budget.search_work * _step_work(relaxation.graph, 1) / total
        try:
            attempt = _attempt(relaxation, budget, work, seed, progress)
        except ProofFailure as failure:
            first, last = graph.nodes[section.start + 1].name, graph.nodes[section.stop].name
            notes.append(f"From '{first}' to '{last}' a weaker bound is used: {failure}.")
            continue
        if not earlier or attempt.ellipsoid.radius < earlier.ellipsoid.radius:
            attempts[keys[section]] = attempt
    return {section: attempts[key] for section, key in keys.items() if key in attempts}, notes


def _potential_blocks(
    graph: Graph, units: Sequence[Unit], ranges: Ranges, progress: Progress
) -> dict[Section, Attempt]:
    """Each potential block as a section of its own."""
    # A block is recognised with all its entries. Its multipliers then serve those that can move.
    attempts, whole = {}, replace(graph, nodes=tuple(replace(node, moving=None) for node in graph.nodes))
    for section in residual_blocks(graph, units):
        block = relax(whole, section, ranges).graph
        if len(block.nonlinear) > 1 or not (found := potential_multipliers(block)):
            continue
        relaxation = relax(graph, section, ranges)
        for key, own in found.items():
            if not relaxation.handover and (moving := graph.nodes[int(key)].moving) is not None:
                found[key] = own.flatten()[moving]
        with contextlib.suppress(ProofFailure):
            attempts[section] = first = checked(relaxation, found, 1 + POTENTIAL_MARGIN, 1.0, progress)
            (growth,) = (float((first.multipliers[key] / own).max()) for key, own in found.items())
            if growth > 1 + 3 * POTENTIAL_MARGIN:
                # KKᵀ exceeds T. The best multipliers then lie as far past the edge as that lies past T.
                second = checked(relaxation, found, growth, 1.0, progress)
                attempts[section] = min(first, second, key=lambda tried: tried.ellipsoid.radius)
    return attempts


def _better_of(
    graph: Graph, units: Sequence[Unit], searched: dict[Section, Attempt], blocks: dict[Section, Attempt]
) -> dict[Section, Attempt]:
    """The searched sections, each unless the blocks within it prove more, and the blocks outside them."""
    reach = assemble(graph, units, blocks).reach
    chosen = dict(blocks)
    for section, attempt in searched.items():
        within = [block for block in blocks if section.start <= block.start < section.stop]
        if not within or attempt.ellipsoid.radius * reach[section.start] < reach[section.stop]:
            chosen = {block: own for block, own in chosen.items() if block not in within} | {section: attempt}
    return dict(sorted(chosen.items(), key=lambda item: item[0].start))


def assemble(graph: Graph, units: Sequence[Unit], attempts: dict[Section, Attempt]) -> Proof:
    """The proof from those attempts that beat block rules."""
    kept = {}
    for section, attempt in attempts.items():
        own = [unit for unit in units if section.start < unit.output <= section.stop]
        if attempt.ellipsoid.radius < compose(own, section.start)[section.stop]:
            kept[section] = attempt
    multipliers = {
        key: value.cpu() for attempt in kept.values() for key, value in attempt.multipliers.items()
    }
    ellipsoids = {section: attempt.ellipsoid for section, attempt in kept.items()}
    centred = frozenset(index for attempt in kept.values() for index in attempt.centred)
    return conclude(graph, units, ellipsoids, Evidence(tuple(kept), multipliers, centred=centred))


def checked(
    relaxation: Relaxation, found: Multipliers, excess: float, gain: float, progress: Progress
) -> Attempt:
    """Prove the multipliers, which are estimated to be too small by the factor `excess` at each level."""
    margin = 1.05 * (excess - 1) + FEASIBILITY_MARGIN
    backoff = Backoff(
        widened(relaxation.graph, found, 1 + margin),
        margin,
        lambda done: progress("Proving the ellipsoid", done),
    )
    ellipsoid = check_section(relaxation, backoff)
    return Attempt(ellipsoid, backoff.used, float(ellipsoid.radius) / gain - 1, relaxation.centred)


def _step_work(graph: Graph, columns: int) -> float:
    return 4 * columns * pass_cost(graph) + NODE_WORK * len(graph.nodes)


def _attempt(relaxation: Relaxation, budget: Budget, work: float, seed: int, progress: Progress) -> Attempt:
    if not depths(relaxation.graph):
        return Attempt(check_section(relaxation, lambda sector: ()), {}, 0.0)
    multipliers, excess, gain = search(relaxation, budget, work, seed, progress)
    attempt = checked(relaxation, multipliers, excess, gain, progress)
    if (
        attempt.gap > 4 * (excess - 1) * (max(depths(relaxation.graph).values()) + 1)
        and not relaxation.handover
    ):
        # The excess was underestimated, and retries at one level cost more than a wider margin at all.
        wider = checked(relaxation, multipliers, 1 + 4 * (excess - 1), gain, progress)
        return min(attempt, wider, key=lambda tried: tried.ellipsoid.radius)
    return attempt


def search(
    relaxation: Relaxation,
    budget: Budget,
    work: float,
    seed: int,
    progress: Progress,
    kind: type[Ascent] = Ascent,
) -> tuple[Multipliers, float, float]:
    """The most promising multipliers of that kind of ascent, their excess, and the best gain."""
    graph = folded(relaxation.graph)
    try:
        return _search(graph, torch.float32, budget, work, seed, progress, kind)
    except ProofFailure:
        return _search(graph, torch.float64, budget, work, seed, progress, kind)


@torch.no_grad()
def _search(
    graph: Graph,
    dtype: torch.dtype,
    budget: Budget,
    work: float,
    seed: int,
    progress: Progress,
    kind: type[Ascent],
) -> tuple[Multipliers, float, float]:
    columns = min(max(int(work / WANTED_STEPS / (4 * pass_cost(graph))), LEAST_COLUMNS), budget.columns)
    steps = min(max(int(work / _step_work(graph, columns)), FIRST_CHECK), budget.most_steps)
    ascent, levels = kind(graph, columns, dtype, seed), max(depths(graph).values()) + 1
    best, least, gain, due = None, math.inf, 0.0, FIRST_CHECK
    for step in range(1, steps + 1):
        progress("Searching for multipliers", step / steps)
        ascent.step()
        if step == steps or (step == due and 3 * due < 2 * steps):
            due, found, gain = 2 * due, ascent.multipliers(), max(gain, ascent.gain)
            excess = ascent.excess(found, min(max(step * columns // 4, 24), 256), 0)
            estimate = math.log(ascent.gain) + levels * math.log(excess)
            if estimate < least:
                best, least = (found, excess), estimate
            if least - math.log(gain) <= budget.tolerance:
                break
    if best is None:
        raise ProofFailure("the search for multipliers overflowed")
    # Among the many eigenvalues next to 1, a Lanczos estimate can miss one that is slightly above.
    return best[0], max(best[1], 1 + budget.tolerance / (2 * levels)), gain
