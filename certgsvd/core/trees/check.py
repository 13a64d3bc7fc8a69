"""Checks a proof tree from its roots down, in batches (lemma `proof-tree`).

Each node off the trunk must be closed by its bound, or have a rest, so that its children cover it. A case
then shows that its clause never holds.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.crown import refinement
from certgsvd.core.crown.batching import in_chunks, samples_at_once
from certgsvd.core.errors import ProofFailure
from certgsvd.core.options import Progress, silent
from certgsvd.core.trees.obligations import Obligation
from certgsvd.core.trees.subproblems import Roots, Subproblems
from certgsvd.core.trees.tree import ABOVE, BELOW, CASE, NO_STEP, REST, Steps, Structure, Tree, leaf_count

__all__ = ["Tree", "bounded", "check_tree", "leaf_count"]

# Batches shrink by half whenever so many more are waiting, so that a deep tree takes little more memory.
WAITING_PER_HALVING = 32


@torch.no_grad()
def check_tree(obligation: Obligation, tree: Tree, progress: Progress = silent) -> Tensor:
    """The numbers of the clauses that the tree proves impossible. ProofFailure if any part of it fails."""
    structure = Structure(obligation, tree)
    walk = Walk(obligation, structure, progress)
    return torch.cat(in_chunks(obligation.graph, len(structure.regions), walk.from_roots)).unique().cpu()


def bounded(
    roots: Roots, parts: Subproblems, steps: Steps, rows: Tensor | slice
) -> tuple[Subproblems, Tensor]:
    """The subproblems after those rows of the steps, and their bounds (B,)."""
    if steps.refines:
        parts, state = roots.refined(parts, steps.slopes)
    else:
        state = roots.inherited(parts)
    bounds, cut = roots.bound(parts, state, steps.duals(rows, parts.low.shape[1]))
    return replace(parts, normal=cut.normal[:, 0], level=cut.level[:, 0]), bounds[:, 0]


@dataclass(frozen=True)
class _Waiting:
    """Nodes to visit. `rows` are the places of their parents among `parents`, and in `on_trunk`."""

    nodes: Tensor
    rows: Tensor
    parents: Subproblems
    on_trunk: Tensor


class Walk:
    """Visits each child of every node that is not closed."""

    def __init__(self, obligation: Obligation, tree: Structure, progress: Progress) -> None:
        self.obligation, self.tree, self.progress, self.visited = obligation, tree, progress, 0

    def from_roots(self, chunk: slice, entries: int) -> Tensor:
        tree, graph = self.tree, self.obligation.graph
        regions, marks = tree.regions[chunk], None if tree.marks is None else tree.marks[chunk]
        roots = self.roots(regions, refinement.stored(graph, marks, len(regions), tree.lookback))
        nodes = torch.arange(chunk.start, chunk.stop, device=graph.device)
        waiting = [_Waiting(*tree.children(nodes), roots.whole(), torch.ones_like(nodes, dtype=torch.bool))]
        cases, size = [nodes[:0]], samples_at_once(graph, entries)
        while waiting:
            self.progress("Checking the proof tree", self.visited / len(tree.parent))
            halvings = len(waiting) // WAITING_PER_HALVING
            nodes, parts, on_trunk = self._next(roots, waiting, max(size >> halvings, 1))
            cases.append(tree.entry[nodes][tree.kind[nodes] == CASE])
            nodes, parts, on_trunk = self._still_open(roots, nodes, parts, on_trunk)
            self.at_open(nodes, parts, on_trunk)
            if len(nodes):
                waiting.append(_Waiting(*tree.children(nodes), parts, on_trunk))
        return torch.cat(cases)

    def roots(self, regions: Tensor, refiner: refinement.Refiner) -> Roots:
        return Roots(self.obligation, regions, refiner)

    def at_open(self, nodes: Tensor, parts: Subproblems, on_trunk: Tensor) -> None:
        if not (on_trunk | (self.tree.rests[nodes] == 1)).all():
            raise ProofFailure("a leaf of the proof tree does not hold, or the tree has a gap")

    def _next(self, roots: Roots, waiting: list[_Waiting], size: int) -> tuple[Tensor, Subproblems, Tensor]:
        """Up to `size` nodes with their subproblems, and which of them are on the trunk."""
        taken = []
        while waiting and size:
            last = waiting.pop()
            if len(last.nodes) > size:
                waiting.append(replace(last, nodes=last.nodes[size:], rows=last.rows[size:]))
            taken.append((last.nodes[:size], last.parents[last.rows[:size]], last.on_trunk[last.rows[:size]]))
            size -= len(taken[-1][0])
        numbers, parents, trunks = zip(*taken, strict=True)
        tree, nodes = self.tree, torch.cat(numbers)
        parts, on_trunk = Subproblems.joined(parents), torch.cat(trunks)
        kinds, self.visited = tree.kind[nodes], self.visited + len(nodes)
        clauses = tree.entry[nodes].where(kinds == CASE, 0)
        fits = on_trunk & (self.obligation.clauses.regions[clauses] == roots.regions[parts.root])
        if not (fits | (kinds != CASE)).all():
            raise ProofFailure("a tree takes up a clause on less than its region")
        parts = replace(parts, clause=clauses.where(kinds == CASE, parts.clause))
        return nodes, self._narrowed(nodes, parts), on_trunk & (kinds == REST)

    def _narrowed(self, nodes: Tensor, parts: Subproblems) -> Subproblems:
        """Each side gets its own condition, and each rest the opposite of its sides'."""
        tree = self.tree
        sides, rests = (tree.kind[nodes] <= BELOW).nonzero()[:, 0], (tree.kind[nodes] == REST).nonzero()[:, 0]
        others, owners = tree.children(tree.parent[nodes[rests]])
        others, owners = (part[tree.kind[others] <= BELOW] for part in (others, owners))
        above = torch.cat([tree.kind[nodes[sides]] == ABOVE, tree.kind[others] == BELOW])
        conditions = torch.cat([nodes[sides], others])
        return parts.narrowed(
            torch.cat([sides, rests[owners]]), tree.entry[conditions], tree.value[conditions], above
        )

    def _still_open(
        self, roots: Roots, nodes: Tensor, parts: Subproblems, on_trunk: Tensor
    ) -> tuple[Tensor, Subproblems, Tensor]:
        """The same, less the nodes that are empty or that their steps close."""
        parts = roots.clipped(parts)
        steps, alive = self.tree.step[nodes], ~parts.empty
        places = [(alive & (steps == NO_STEP)).nonzero()[:, 0]]
        left = [parts[places[0]]]
        for number in steps[alive & (steps != NO_STEP)].unique().tolist():
            rows = (alive & (steps == number)).nonzero()[:, 0]
            after, bounds = bounded(roots, parts[rows], self.tree.steps[number], self.tree.row[nodes[rows]])
            still = ~((bounds > 0) | after.empty)
            places.append(rows[still])
            left.append(after[still])
        kept = torch.cat(places)
        return nodes[kept], Subproblems.joined(left), on_trunk[kept]
