"""Records a search's nodes and steps, and writes the finished cases as a tree."""

from collections import defaultdict
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.core.trees.tree import ABOVE, CASE, REST, Steps, Tree


class Builder:
    """Nodes are numbered as they come, after the roots. `marks` are those of the roots' pass."""

    def __init__(self, regions: Tensor, marks: Tensor, lookback: int | None) -> None:
        self.regions, self.marks, self.lookback, self.count = regions, marks, lookback, len(regions)
        self._nodes: list[tuple[Tensor, ...]] = []
        self._steps: list[Steps] = []
        self.bytes = 0

    def add(self, parents: Tensor, kinds: Tensor | int, entries: Tensor, values: Tensor) -> Tensor:
        """The new nodes' numbers. `values` may still be changed in place."""
        self._nodes.append((parents, torch.zeros_like(parents) + kinds, entries, values))
        self.count += len(parents)
        self.bytes += sum(part.nbytes for part in self._nodes[-1])
        return torch.arange(self.count - len(parents), self.count, device=parents.device)

    def cases(self, parents: Tensor, clauses: Tensor) -> Tensor:
        return self.add(parents, CASE, clauses, torch.zeros_like(parents, dtype=torch.float64))

    def split(self, parents: Tensor, entries: Tensor, values: Tensor) -> Tensor:
        """The nodes (2B,) of the halves above the values, and then of those below."""
        above = self.add(parents, ABOVE, entries, values)
        return torch.cat([above, self.rests(parents)])

    def rests(self, parents: Tensor) -> Tensor:
        return self.add(parents, REST, 0 * parents, torch.zeros_like(parents, dtype=torch.float64))

    def record(self, steps: Steps) -> None:
        if len(steps.nodes):
            self._steps.append(steps)
            self.bytes += sum(part.nbytes for part in _stored(steps).values())

    def tree(self, cases: Tensor) -> Tree:
        """With those cases, and no others."""
        parent, kind, entry, value = (torch.cat(parts) for parts in zip(*self._nodes, strict=True))
        roots = len(self.regions)
        dropped = F.pad(kind == CASE, (roots, 0)).index_fill_(0, cases, False)
        above = F.pad(parent, (roots, 0))
        while True:
            # Each round looks twice as far up.
            dropped |= dropped[above]
            if (above < roots).all():
                break
            above = above[above]
        numbers, kept = (~dropped).cumsum(0) - 1, ~dropped[roots:]
        tensors = {
            "region": self.regions.int(),
            "parent": numbers[parent[kept]].int(),
            "kind": kind[kept].byte(),
        }
        tensors |= {"entry": entry[kept].int(), "value": value[kept]}
        if self.marks.any():
            tensors["refined"] = self.marks
        if self.lookback is not None:
            tensors["lookback"] = torch.tensor([self.lookback - 1], dtype=torch.int32)
        for number, steps in enumerate(self._merged(dropped)):
            stored = _stored(replace(steps, nodes=numbers[steps.nodes]))
            tensors |= {f"steps/{number}/{key}": part for key, part in stored.items()}
        return {key: part.cpu().contiguous() for key, part in tensors.items()}

    def _merged(self, dropped: Tensor) -> list[Steps]:
        groups = defaultdict(list)
        for steps in self._steps:
            tuned = tuple(id(places) for _, places, _ in steps.slopes.values())
            groups[steps.refines, tuned, steps.multipliers is None].append(steps)
        merged = [_joined(group) for group in groups.values()]
        return [rows_of(steps, ~dropped[steps.nodes]) for steps in merged if not dropped[steps.nodes].all()]


def halves(parts: Subproblems, entries: Tensor, values: Tensor) -> Subproblems:
    """The subproblems of the nodes that `Builder.split` gives."""
    rows = torch.arange(2 * len(parts), device=entries.device)
    return parts[rows % len(parts)].narrowed(rows, entries.repeat(2), values.repeat(2), rows < len(parts))


def rows_of(steps: Steps, rows: Tensor) -> Steps:
    slopes = {index: (size, places, values[rows]) for index, (size, places, values) in steps.slopes.items()}
    multipliers = steps.multipliers and (steps.multipliers[0][rows], steps.multipliers[1][rows])
    return Steps(steps.nodes[rows], steps.refines, steps.weights[rows], slopes, multipliers)


def _joined(group: list[Steps]) -> Steps:
    slopes = {
        index: (size, places, torch.cat([steps.slopes[index][2] for steps in group]))
        for index, (size, places, _) in group[0].slopes.items()
    }
    multipliers = None
    if pairs := [steps.multipliers for steps in group if steps.multipliers]:
        # The entry 0 is the exact input's, which takes no multiplier.
        width = max(places.shape[1] for places, _ in pairs)
        places, values = (
            torch.cat([F.pad(p, (0, width - p.shape[1])) for p in parts])
            for parts in zip(*pairs, strict=True)
        )
        multipliers = places, values
    nodes, weights = (
        torch.cat([steps.nodes for steps in group]),
        torch.cat([steps.weights for steps in group]),
    )
    return Steps(nodes, group[0].refines, weights, slopes, multipliers)


def _stored(steps: Steps) -> dict[str, Tensor]:
    tensors = {"node": steps.nodes.int(), "weights": steps.weights}
    if steps.refines:
        tensors["refines"] = torch.ones(1, dtype=torch.int32)
    for index, (_, places, values) in steps.slopes.items():
        tensors |= {f"tuned/{index}": places.int(), f"slopes/{index}": values}
    if steps.multipliers:
        tensors |= {"weighed": steps.multipliers[0].int(), "multipliers": steps.multipliers[1]}
    return tensors
