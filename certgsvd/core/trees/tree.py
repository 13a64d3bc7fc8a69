"""A proof tree as it is stored, and its structure. docs/certificates.md describes each tensor.

Each node but a root has a parent and a *kind*. A *side*, of kind ABOVE or BELOW, is the part of its parent in
which one entry is at least, or at most, a value. The REST is the part in which each side's entry lies at or
beyond its value the other way. So the sides and the rest cover the parent. A CASE is its parent with a
clause. The *trunk* is the roots, their rests, the rests of those, and so on. Only it has cases.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.crown.slopes import TUNABLE
from certgsvd.core.errors import ProofFailure
from certgsvd.core.trees.obligations import Obligation
from certgsvd.core.trees.subproblems import Duals, ranged_nodes

Tree = Mapping[str, Tensor]

ABOVE, BELOW, REST, CASE = range(4)
NO_STEP = -1
# No node lies more than 2¹² below its root, which limits the memory that a check can take.
DEPTH_BITS = 12


def leaf_count(tree: Tree) -> int:
    parents = tree["parent"]
    return len(tree["region"]) + len(parents) - len(parents.unique())


class Reader:
    """Takes each tensor once, so that an unknown one is noticed."""

    def __init__(self, tensors: Tree, device: torch.device) -> None:
        self.left, self.device = dict(tensors), device

    def take(self, key: str, dtype: torch.dtype, *shape: int | None) -> Tensor:
        found = self.left.pop(key, None)
        if found is None or found.dtype != dtype or found.ndim != len(shape) or not found.numel():
            raise ProofFailure(f"a tree's '{key}' is missing or damaged")
        if any(n not in (None, length) for n, length in zip(shape, found.shape, strict=True)):
            raise ProofFailure(f"a tree's '{key}' does not fit this model")
        if found.is_floating_point() and not found.isfinite().all():
            raise ProofFailure(f"a tree's '{key}' holds a NaN or an infinity")
        return found.to(self.device)

    def indices(self, key: str, count: int, *shape: int | None) -> Tensor:
        found = self.take(key, torch.int32, *shape).long()
        if not ((found >= 0) & (found < count)).all():
            raise ProofFailure(f"a tree's '{key}' names something that is not there")
        return found

    def distinct(self, key: str, count: int) -> Tensor:
        found = self.indices(key, count, None)
        if len(found.unique()) < len(found):
            raise ProofFailure(f"a tree's '{key}' names something twice")
        return found


@dataclass(frozen=True, eq=False)
class Steps:
    """The bounds of n nodes. With `refines`, each has a pass of its own, and otherwise its root's.

    `slopes` has, for some nonlinear nodes, their size, some of their entries (u,), and slopes (n, u).
    `multipliers` has entries (n, k) and their values (n, k), which add up where an entry repeats.
    """

    nodes: Tensor
    refines: bool
    weights: Tensor
    slopes: Mapping[int, tuple[int, Tensor, Tensor]]
    multipliers: tuple[Tensor, Tensor] | None

    def duals(self, rows: Tensor | slice, entries: int) -> Duals:
        weights, slopes, multipliers = self.weights[rows, None], {}, None
        for index, (size, places, values) in self.slopes.items():
            slopes[index] = values.new_zeros(len(weights), 1, size).index_copy_(2, places, values[rows, None])
        if self.multipliers is not None:
            places, values = (part[rows] for part in self.multipliers)
            multipliers = (
                values.double().new_zeros(len(weights), entries).scatter_add_(1, places, values.double())
            )
        return Duals(weights, slopes, multipliers)


class Structure:
    """A tree whose tensors fit the obligation. The roots come first, and each node after its parent.

    `parent`, `kind`, `entry` and `value` have a row for each node; those of the roots mean nothing.
    `step` says which of `steps` bounds a node, and `row` where.
    """

    def __init__(self, obligation: Obligation, tree: Tree) -> None:
        graph, reader = obligation.graph, Reader(tree, obligation.graph.device)
        self.entries = max([graph.input.size, *(place.stop for place in ranged_nodes(graph).values())])
        self.regions = reader.indices("region", len(obligation.region), None)
        self.marks = (
            reader.take("refined", torch.uint8, len(self.regions), None) if "refined" in tree else None
        )
        self.lookback = 1 + int(reader.indices("lookback", 2**30, 1)) if "lookback" in tree else None
        self._read_nodes(reader, len(obligation.clauses))
        self.steps: list[Steps] = []
        self.step, self.row = torch.full_like(self.parent, NO_STEP), torch.zeros_like(self.parent)
        while f"steps/{len(self.steps)}/node" in tree:
            steps = self._read_steps(reader, obligation, f"steps/{len(self.steps)}/")
            if (self.step[steps.nodes] != NO_STEP).any():
                raise ProofFailure("a tree bounds a node twice")
            self.step[steps.nodes] = len(self.steps)
            self.row[steps.nodes] = torch.arange(len(steps.nodes), device=graph.device)
            self.steps.append(steps)
        if reader.left:
            raise ProofFailure(f"a tree takes no '{next(iter(reader.left))}' in this release")

    def children(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """All children of the nodes, each with its parent's place among them."""
        counts = self._counts[nodes]
        rows = torch.repeat_interleave(counts)
        within = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
        return self._order[self._first[nodes][rows] + within], rows

    def _read_nodes(self, reader: Reader, clauses: int) -> None:
        parent, roots = reader.indices("parent", 2**31, None), len(self.regions)
        kind = reader.take("kind", torch.uint8, len(parent)).long()
        entry = reader.indices("entry", 2**31, len(parent))
        value = reader.take("value", torch.float64, len(parent))
        numbers = torch.arange(roots, roots + len(parent), device=parent.device)
        counts = torch.where(kind == CASE, clauses, self.entries)
        if not ((parent < numbers) & (kind <= CASE) & (entry < counts)).all():
            raise ProofFailure("a tree's node names something that is not there")
        self.parent, self.kind, self.entry, self.value = (
            torch.cat([part.new_zeros(roots), part]) for part in (parent, kind, entry, value)
        )
        ancestor = self.parent
        for _ in range(DEPTH_BITS):
            ancestor = ancestor[ancestor]
        if (ancestor >= roots).any():
            raise ProofFailure("a tree is too deep")
        self._counts = parent.bincount(minlength=len(self.parent))
        self._order = numbers[parent.argsort(stable=True)]
        self._first = self._counts.cumsum(0) - self._counts
        self.rests = parent[kind == REST].bincount(minlength=len(self.parent))
        if (self.rests > 1).any():
            raise ProofFailure("a tree's node has two rests")

    def _read_steps(self, reader: Reader, obligation: Obligation, prefix: str) -> Steps:
        nodes = reader.distinct(f"{prefix}node", len(self.parent))
        weights = reader.take(
            f"{prefix}weights", torch.float32, len(nodes), obligation.clauses.limits.shape[1]
        )
        refines = f"{prefix}refines" in reader.left and bool(reader.indices(f"{prefix}refines", 2, 1))
        slopes, multipliers = {}, None
        for node in obligation.graph.nodes:
            if f"{prefix}slopes/{node.index}" in reader.left and isinstance(node.op, TUNABLE):
                places = reader.distinct(f"{prefix}tuned/{node.index}", node.size)
                values = reader.take(f"{prefix}slopes/{node.index}", torch.int8, len(nodes), len(places))
                slopes[node.index] = node.size, places, values
        if f"{prefix}multipliers" in reader.left:
            values = reader.take(f"{prefix}multipliers", torch.float32, len(nodes), None)
            multipliers = reader.indices(f"{prefix}weighed", self.entries, *values.shape), values
        return Steps(nodes, refines, weights, slopes, multipliers)
