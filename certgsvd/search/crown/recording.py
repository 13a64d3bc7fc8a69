"""Records a refiner's choices as the marks that a certificate stores."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.refinement import Choose, Group, Refiner, row_groups
from certgsvd.core.graph.graph import Graph, Node


class Recording:
    """`refiner` chooses as the given one does. After one pass with it, `marks` holds its choices."""

    def __init__(self, graph: Graph, refiner: Refiner) -> None:
        self._graph, self._given = graph, refiner
        # By its first sample, so that a chunk that ran out of memory is replaced by its retry.
        self._chunks: dict[int, tuple[int, dict[Group, Tensor]]] = {}
        self.refiner = Refiner(self._for_samples, refiner.lookback)

    def _for_samples(self, samples: slice) -> Choose:
        choose, marks = self._given.for_samples(samples), dict[Group, Tensor]()
        self._chunks[samples.start] = samples.stop - samples.start, marks

        def recorded(state: State, node: Node[Any], projections: bool) -> Iterator[Tensor]:
            for wanted in choose(state, node, projections):
                marks[node.index, projections] = wanted | marks.get((node.index, projections), wanted)
                yield wanted

        return recorded

    @property
    def marks(self) -> Tensor:
        """What `refinement.stored` reads, on the CPU. It has no rows if there was no pass."""
        return torch.cat([self._packed(*chunk) for chunk in self._chunks.values() or [(0, {})]])

    def _packed(self, samples: int, marks: dict[Group, Tensor]) -> Tensor:
        none = torch.zeros((), dtype=torch.bool, device=self._graph.device)
        parts = [marks.get(group, none).expand(samples, n) for group, n in row_groups(self._graph).items()]
        bits = torch.cat([none.expand(samples, 0), *parts], 1).byte()
        bits = F.pad(bits, (0, -bits.shape[1] % 8)).unflatten(1, (math.ceil(bits.shape[1] / 8), 8))
        return (bits << torch.arange(8).to(bits)).sum(2, dtype=torch.uint8).cpu()
