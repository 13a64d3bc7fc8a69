"""The untrusted search for anchored radii: aimed for a stack of samples at once, and checked for each."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import node_ranges
from certgsvd.core.ellipsoids.anchored import anchored_slopes
from certgsvd.core.ellipsoids.sectors import Sector, between_slopes
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, Node, walk
from certgsvd.core.radii.anchored import Anchored
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.definite import diagonal
from certgsvd.search.crown import refining
from certgsvd.search.crown.recording import Recording
from certgsvd.search.ellipsoids.ascent import Multipliers, backward, widened
from certgsvd.search.ellipsoids.prover import Backoff
from certgsvd.search.ellipsoids.stacked import StackedAscent
from certgsvd.search.folding import with_fewest_inputs
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.proofs import RadiusProof

# A pass proves radii down to this share of its own. A smaller one would charge more for execution errors.
LEAST_SHARE = 0.75
COLUMNS, RIVALS = 9, 3
STEPS, LAST_STEPS = 8, 24
AIMS = 3
# Multipliers at the very edge give the best margin but inflate the ranges, which the search takes as fixed.
WIDENING = 0.003
REPAIR_STEP = 0.03
# A neuron that the search wrongly takes for stable costs dearly, so it assumes ranges this much wider.
CAUTION = 1.04
# Far more than a Lipschitz bound wants, so that the multipliers also serve the rivals that are not aimed at.
NOISE = 0.03
# A pass is not worth its cost for less than this gain in the radius.
LEAST_GAIN = 1.005
# The last pass is left out unless the one before it gained this much, since gains shrink fast.
LAST_GAIN = 1.06
# The first search knows no ranges from the ellipsoid yet, so it expects too little.
FIRST_GAIN = 0.7
# How far, as a logarithm, a pass is at most expected to fall short of its search.
MOST_SHORTFALL = 0.5
# A stack's columns hold about so many entries at the widest node.
STACK_ENTRIES = 2**18
EXCESS_STEPS = 24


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


@dataclass(frozen=True)
class Target:
    """A sample of `best`, and what its next pass starts from.

    `known` (rivals) are radii that are proved already. The pass aims at the `rivals` that seem closest.
    `reaches` are as in `Anchored`. A pass should fall short of its search by the logarithm `shortfall`.
    """

    sample: int
    known: Tensor
    radius: float
    rivals: Tensor
    reaches: dict[str, Tensor]
    shortfall: float = 0.0


def stack_size(graph: Graph) -> int:
    """How many samples to search at once. Only activations' sectors are narrowed for each of a stack."""
    nodes = [graph.nodes[index] for index in graph.nonlinear]
    if not all(isinstance(node.op, ops.Activation) for node in nodes):
        return 1
    return max(STACK_ENTRIES // (COLUMNS * max(node.size for node in nodes)), 1)


def widen(best: BestRadii, samples: Tensor, known: Tensor, enough: Tensor, passes: int, seed: int) -> None:
    """Raise the radii of a stack of samples from about `known` (samples, rivals), up to `enough`."""
    query, radii = best.query, known.amin(1) * 1.2
    try:
        first = Relaxed(query, best.x[samples[0]], float(radii[0]))
    except ProofFailure:
        return
    reaches, relaxed = _first_reaches(first), first.relaxation.graph
    graph = Moves.of(query, best.x[samples], radii, reaches).narrowed(relaxed, radii)
    orders = _closest_first(graph, best.specs[samples] / best.room[samples, :, None])
    starts = zip(samples.tolist(), known, radii.tolist(), orders[:, :RIVALS], strict=True)
    targets, wanted = (
        [Target(*start, reaches) for start in starts],
        dict(zip(samples.tolist(), enough, strict=True)),
    )
    for done in range(passes):
        before = {own.sample: own.radius for own in targets}
        aims, targets = list(_aimed(best, relaxed, targets, seed)), []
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


def _closest_first(graph: Graph, readouts: Tensor) -> Tensor:
    """Each sample's rivals by their slope with every sector at its centre, if all sectors have one."""
    if any(node.op.center is None for node in graph.nodes[1:] if not node.is_linear):
        return readouts.norm(dim=2).argsort(descending=True)
    rows = readouts.transpose(0, 1).reshape(-1, *graph.output.shape)
    slopes = backward(
        graph, rows, lambda node, v: (node.op.center * v.unflatten(0, (-1, len(readouts)))).flatten(0, 1)
    )
    return slopes.flatten(1).norm(dim=1).view(-1, len(readouts)).T.argsort(descending=True)


@dataclass(frozen=True)
class Moves:
    """For each activation's key: its input at a stack of anchors, and how far down and up that goes per unit
    of radius. A range is taken to grow in proportion to the radius, as an ellipsoid's does.
    """

    nodes: dict[str, tuple[Node[ops.Activation], Tensor, Tensor, Tensor]]

    @staticmethod
    def of(query: Query, x: Tensor, radii: Tensor, reaches: dict[str, Tensor]) -> "Moves":
        graph, nodes = query.graph, {}
        ranges = node_ranges(query.problem(x, radii), refining.within_budget(graph))
        values = {node.index: value for node, value in walk(graph, VALUE_RULES, x)}
        for node in (node for node in graph.nodes if isinstance(node.op, ops.Activation)):
            key, anchor = str(node.index), values[node.inputs[0]]
            reach = reaches[key].view(-1, *node.shape) if key in reaches else anchor.new_full((), math.inf)
            down, up = (
                ((end - anchor).abs() / per_sample(radii, anchor)).fmin(reach)
                for end in ranges[node.inputs[0]]
            )
            nodes[key] = node, anchor, down, up
        return Moves(nodes)

    def narrowed(self, relaxed: Graph, radii: Tensor) -> Graph:
        """The stack of relaxed graphs, with about the sectors that `Anchored` would give each sample."""

        def stacked(sector: Sector) -> Sector:
            groups = (len(radii), *sector.groups)
            if sector.key not in self.nodes:
                return replace(sector, groups=groups)
            node, anchor, down, up = self.nodes[sector.key]
            box = anchor - down * per_sample(radii, anchor), anchor + up * per_sample(radii, anchor)
            return between_slopes(sector.key, groups, *anchored_slopes(node, Ball.exact(anchor), box))

        nodes = (node if node.is_linear else replace(node, op=stacked(node.op)) for node in relaxed.nodes[1:])
        return replace(relaxed, nodes=(relaxed.input, *nodes))


def _aimed(
    best: BestRadii, relaxed: Graph, targets: Sequence[Target], seed: int
) -> Iterator[tuple[Target, Multipliers, float]]:
    """Each target at the radius that should just use its margins up, with its multipliers and its gain."""
    relaxed, x = with_fewest_inputs(relaxed), best.x[[target.sample for target in targets]]
    reaches = {key: torch.stack([target.reaches[key] for target in targets]) for key in targets[0].reaches}
    logs, shortfalls = x.new_tensor([(math.log(own.radius), own.shortfall) for own in targets]).T
    readouts = [
        best.specs[own.sample, own.rivals] / best.room[own.sample, own.rivals, None] for own in targets
    ]
    ranges = Moves.of(best.query, x, logs.exp(), reaches)
    graph = ranges.narrowed(relaxed, logs.exp())
    ascent = StackedAscent(graph, torch.stack(readouts, 1), COLUMNS, seed)
    ascent.noise, powers, moves, before = NOISE, torch.full_like(logs, 2.0), torch.zeros_like(logs), logs
    for _ in range(AIMS):
        for _ in range(STEPS):
            ascent.step()
        used = logs + ascent.gains.log() + shortfalls
        powers = torch.where(moves == 0, powers, ((used - before) / moves).clamp(1, 16))
        moves, before = (-used / powers).where(used.isfinite() & (used.abs() > 2 * WIDENING), 0), used
        if moves.any():
            logs = logs + moves
            ascent.graph = ranges.narrowed(relaxed, logs.exp()).to(dtype=torch.float32)
    for _ in range(LAST_STEPS):
        ascent.step()
    figures = torch.stack([logs.exp(), ascent.gains, ascent.excesses(EXCESS_STEPS)], 1).tolist()
    for target, found, (radius, gain, excess) in zip(
        targets, ascent.each(ascent.ratios()), figures, strict=True
    ):
        if 0 < gain * radius < math.inf:
            with contextlib.suppress(ProofFailure):
                yield replace(target, radius=radius), widened(graph, found, excess + WIDENING), gain
