"""Checks a tree of pieces of a domain, and bounds the Jacobian on each open leaf (lemma `jacobian-tree`).

The tree is a proof tree with no clause. A bound on the secants within each leaf holds on the whole domain.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from certgsvd.core.crown.batching import full_chunk, in_chunks
from certgsvd.core.crown.refinement import Refiner
from certgsvd.core.crown.region import Region
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.poles import require_covered
from certgsvd.core.jacobians.bounds import axes_of, entry_bounds, norm_bounds
from certgsvd.core.jacobians.secants import SECANT_RULES, System, secant_system
from certgsvd.core.jacobians.signs import possible_signs
from certgsvd.core.jacobians.taylor import TAYLOR_OPS, taylor_model
from certgsvd.core.jacobians.unbounded import UnboundedRoots
from certgsvd.core.options import DUAL_NORMS, Arithmetic, Progress, silent
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import inflate, known_above, norm_up, up
from certgsvd.core.trees.check import Walk
from certgsvd.core.trees.obligations import Clauses, Obligation
from certgsvd.core.trees.subproblems import Roots, Subproblems
from certgsvd.core.trees.tree import Reader, Structure, Tree

# Beside a proof tree's own tensors.
TRANSPOSED, SEGMENTS, BASED, BASES = "transposed", "segments", "based", "bases"
# These limit the memory of a Taylor model.
MOST_SEGMENTS, MOST_TAYLOR_INPUTS = 256, 8
# The subproblems that are bounded at once hold about so many chunks of coefficients, and are at most so many.
CHUNKS, MOST_AT_ONCE = 2, 4096


@dataclass(frozen=True, eq=False)
class Measure:
    """What is bounded on a fitted domain: the Jacobian's `norm`, or with None each entry and its negative.

    Only the `free` inputs have a column. With `transposed`, the bounds go by rows instead of columns. Unless
    `segments` is 0, each is the better of a system's and a Taylor model's.
    """

    graph: Graph
    domain: Domain
    norm: float | None
    transposed: bool
    segments: int = 0

    @cached_property
    def free(self) -> Tensor:
        return free_positions(self.graph, self.domain)

    @property
    def directions(self) -> int:
        return self.graph.output.size if self.transposed else len(self.free)

    @property
    def obligation(self) -> Obligation:
        """The domain as one region. Its one clause always holds, and is of no use."""
        graph, domain = self.graph, self.domain
        zeros = torch.zeros(1, 1, graph.output.size, dtype=torch.float64, device=graph.device)
        everywhere = Region(zeros.new_zeros(1, *graph.input.shape), zeros.new_full((1,), math.inf), 2)
        region = Region.of_domain(domain) if domain.is_bounded else everywhere
        clause = Clauses(zeros[0, :, 0].long(), zeros, zeros[..., 0])
        return Obligation(graph, region, Arithmetic.REAL, clause)

    def roots(self, regions: Tensor, refiner: Refiner) -> Roots:
        roots = (Roots if self.domain.is_bounded else UnboundedRoots)(self.obligation, regions, refiner)
        require_covered(self.graph, {i: (x.low[0], x.high[0]) for i, x in roots.state.known.items()})
        return roots

    def system(self, parts: Subproblems) -> System:
        system = secant_system(self.graph, self.free, parts.low, parts.high)
        return system.transposed() if self.transposed else system

    def bounds(self, parts: Subproblems, system: System, bases: Tensor) -> Tensor:
        """(B, 1) for a norm. For the entries, flat from (B, 2, outputs, free inputs)."""
        ranges = self.graph, self.free, parts.low, parts.high
        model = taylor_model(*ranges, self.segments) if self.segments else None
        if self.norm is not None:
            norm = DUAL_NORMS[self.norm] if self.transposed else self.norm
            found = norm_bounds(system, norm, bases)
            if model is not None:
                model = model.rearranged(lambda t: t.mT) if self.transposed else model
                found = found.minimum(_at_corners(model, norm, bases))
            return found[:, None]
        ends = entry_bounds(system).mT if self.transposed else entry_bounds(system)
        if model is not None:
            spread = inflate(model.mid[:, 1:].abs().sum(1) + model.rad.sum(1), 2 * model.mid.shape[1])
            ball = Ball(model.mid[:, 0], spread)
            ends = ends.minimum(known_above(torch.stack([ball.high, -ball.low], 1)))
        return ends.where(possible_signs(*ranges), ends.clamp(max=0)).flatten(1)

    def at_once(self, system: System) -> int:
        """How many subproblems like these to bound together. It changes a bound only in its last bits."""
        _, rows, columns = system.matrix.shape
        widest = max(node.size for node in self.graph.nodes)
        entries = max(system.inputs * rows * columns, (len(self.free) + system.symbols) * widest)
        if self.segments:
            entries = max(entries, widest * max(self.segments, 2 ** len(self.free) * len(self.free)))
        return min(max(CHUNKS * full_chunk(self.graph) // entries, 1), MOST_AT_ONCE)


def _at_corners(model: Ball, norm: float, bases: Tensor) -> Tensor:
    """Upper bounds (B,) on the norm of a Taylor model's matrices. A norm is convex in ξ."""
    batch, terms, rows, columns = model.mid.shape
    bits = torch.arange(2 ** (terms - 1), device=bases.device)[:, None] >> torch.arange(terms).to(
        bases.device
    )
    corners = Ball.exact(1 - 2 * (bits.flip(1) & 1)) @ Ball.exact(model.mid.flatten(2))
    matrices = corners.mid.view(-1, rows, columns)
    exact = System(matrices, (), matrices.new_zeros(len(matrices)), bits[:0])
    found = norm_bounds(exact, norm, bases.repeat_interleave(len(bits), 0)).view(batch, -1).amax(1)
    rest = inflate(model.rad.sum(1) + corners.rad.amax(1).view(-1, rows, columns), terms + 1)
    sums = inflate(rest.sum(1 if norm == 1 else 2), rows + columns).amax(1)
    return known_above(up(found + (norm_up(rest.flatten(1)) if norm == 2 else sums)))


def free_positions(graph: Graph, domain: Domain) -> Tensor:
    """The flat indices of the inputs that are not pinned."""
    every, free = torch.arange(graph.input.size, device=graph.device), domain.free
    return every if free is None else every[free.flatten().to(graph.device)]


def has_secants(graph: Graph, domain: Domain) -> bool:
    ruled = all(type(node.op) in SECANT_RULES for node in graph.nodes[1:])
    return ruled and len(free_positions(graph, domain)) > 0


def has_taylor_model(graph: Graph, domain: Domain) -> bool:
    ruled = all(isinstance(node.op, TAYLOR_OPS) for node in graph.nodes[1:])
    return ruled and domain.is_bounded and len(free_positions(graph, domain)) <= MOST_TAYLOR_INPUTS


@torch.no_grad()
def check_jacobian(
    graph: Graph, domain: Domain, norm: float | None, tree: Tree, progress: Progress = silent
) -> Tensor:
    """Upper bounds on the whole domain, as one row of `Measure.bounds`. ProofFailure for a damaged tree."""
    domain, reader = domain.fitted(graph.input.shape, graph.device), Reader(tree, graph.device)
    transposed = bool(reader.indices(TRANSPOSED, 2, 1))
    segments = int(reader.indices(SEGMENTS, MOST_SEGMENTS + 1, 1))
    if not has_secants(graph, domain) or (segments and not has_taylor_model(graph, domain)):
        raise ProofFailure("no such tree can bound this model's Jacobian")
    measure, bases = Measure(graph, domain, norm, transposed, segments), None
    if norm == 2 and BASED in tree:
        based, side = reader.distinct(BASED, 2**31), measure.directions
        bases = based, reader.take(BASES, torch.float32, len(based), side, side)
    walk = _Leaves(measure, Structure(measure.obligation, reader.left), bases, progress)
    in_chunks(graph, len(walk.tree.regions), walk.from_roots)
    if walk.largest is None:
        raise AssertionError("a domain was proved empty")
    return walk.largest


class _Leaves(Walk):
    """A leaf with no stored basis takes the axes."""

    def __init__(
        self, measure: Measure, tree: Structure, bases: tuple[Tensor, Tensor] | None, progress: Progress
    ) -> None:
        super().__init__(measure.obligation, tree, progress)
        self.measure, self.bases, self.at_once = measure, None if bases is None else bases[1], 1
        self.largest: Tensor | None = None
        if not tree.rests[: len(tree.regions)].all():
            raise ProofFailure("a tree's root has no rest, so the tree has a gap")
        self.basis_of = torch.full_like(tree.parent, -1)
        if bases is not None:
            if bases[0].max() >= len(tree.parent):
                raise ProofFailure(f"a tree's '{BASED}' names something that is not there")
            self.basis_of[bases[0]] = torch.arange(len(bases[0]), device=tree.parent.device)

    def roots(self, regions: Tensor, refiner: Refiner) -> Roots:
        return self.measure.roots(regions, refiner)

    def at_open(self, nodes: Tensor, parts: Subproblems, on_trunk: Tensor) -> None:
        leaves = (self.tree.rests[nodes] == 0).nonzero()[:, 0]
        while len(leaves):
            rows, leaves = leaves[: self.at_once], leaves[self.at_once :]
            system, stored = self.measure.system(parts[rows]), self.basis_of[nodes[rows]]
            bases, self.at_once = axes_of(system), self.measure.at_once(system)
            if self.bases is not None:
                bases = self.bases[stored].double().where(stored[:, None, None] >= 0, bases)
            found = self.measure.bounds(parts[rows], system, bases).amax(0)
            self.largest = found if self.largest is None else self.largest.maximum(found)
