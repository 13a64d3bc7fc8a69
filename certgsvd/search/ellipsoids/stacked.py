"""The low-rank ascent for a stack of problems that differ only in their sectors and readouts. Untrusted.

One small problem's steps are mostly Python's overhead, which a stack shares. No problem's result depends on
the others.
"""

import torch
from torch import Tensor

from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.graph import Graph
from certgsvd.search.ellipsoids.ascent import Ascent, AtSector, Multipliers, Walk, made_finite


class StackedAscent(Ascent):
    """Each problem aims at the largest constant of its `readouts` (count, problems, outputs).

    The graph's sectors have a first axis for the problems. A batch holds every problem's first column, then
    every problem's second, and so on. Each step divides a problem's readouts by the gain that they gave, so
    that all problems share the `gain` 1. `gains` has their own, which are not finite where a search failed.
    """

    def __init__(self, graph: Graph, readouts: Tensor, columns: int, seed: int) -> None:
        count, problems, _ = readouts.shape
        self.stack, self.count, self.gains = (problems,), count, readouts.norm(dim=2).amax(0)
        super().__init__(graph, columns, torch.float32, seed)
        own = (readouts / self.gains[:, None])[torch.arange(columns, device=graph.device) % count].flatten(
            0, 1
        )
        self.lengths = own.norm(dim=1).float()
        self.directions = own.float() / self.lengths[:, None]

    def each(self, stacked: Multipliers) -> list[Multipliers]:
        """Each problem's own, made finite."""
        return [
            made_finite({key: own[row] for key, own in stacked.items()}) for row in range(len(self.gains))
        ]

    def excesses(self, steps: int) -> Tensor:
        """Each problem's `excess`, for the multipliers of the last step."""
        radii = {node.op.key: self.graph.nodes[node.index].op.radius for node in self.sectors}
        found = self.each({key: ratio / radii[key] for key, ratio in self.ratios().items()})
        multipliers = {key: torch.stack([own[key] for own in found]) for key in radii}
        squares = self._squared_excess(multipliers, self.count, steps, -1)
        return squares.view(self.count, -1).amax(0).clamp(min=1).sqrt()

    def _walk(self, direction: Walk, vectors: Tensor, at_sector: AtSector) -> Tensor:
        return direction(
            self.graph,
            vectors,
            lambda node, z: at_sector(node, z.unflatten(0, (-1, *self.stack))).flatten(0, 1),
        )

    def _norm(self, vectors: Tensor) -> Tensor:
        rows = vectors.flatten(1).norm(dim=1).view(-1, *self.stack)
        return per_sample(rows.norm(dim=0).repeat(len(rows)), vectors)

    def _random(self, columns: int, *shape: int) -> Tensor:
        return super()._random(columns, *shape).repeat_interleave(self.stack[0], 0)

    def _measured(self, y: Tensor) -> tuple[float, Tensor]:
        norms = self._norm(y)
        self.lengths, self.gains = (
            self.lengths / norms.flatten(),
            self.gains * norms.flatten()[: len(self.gains)],
        )
        return 1.0, y / norms

    def _read(self, y: Tensor) -> Tensor:
        """Each column's output, projected on its readout, and scaled by that readout's length."""
        directions, lengths = self.directions[: len(y)], self.lengths[: len(y)]
        return (directions * (lengths * (directions * y.flatten(1)).sum(1))[:, None]).view_as(y)
