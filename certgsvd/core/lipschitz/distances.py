"""How far apart two runs of a graph are, in L2, if each node adds an error (lemma `carried-errors`)."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import linear
from certgsvd.core.graph.fusion import WEIGHTED
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.lipschitz.blocks import Unit
from certgsvd.core.lipschitz.chains import chain_norm
from certgsvd.core.rigor.rounding import TINY, gamma, inflate, up

# Up to so many weights, a node inside a chain gets its own spectral norm.
FEW_WEIGHTS = 2**12


def length_up(batch: Tensor) -> Tensor:
    """A bound (B,) on the L2 norm of each tensor. Quicker than `norm_up`, but it may overflow."""
    lengths = torch.linalg.vector_norm(batch.reshape(len(batch), -1), dim=1)
    return inflate(lengths, batch[0].numel() + 2) + math.sqrt(TINY)


def sum_over(node: Node[Any], lengths: Mapping[int, Tensor]) -> Tensor:
    """The sum of the lengths of the node's inputs, as computed."""
    return functools.reduce(torch.add, (lengths[source] for source in node.inputs))


@dataclass(frozen=True)
class Unsigned:
    """A linear node with every term made positive, and bounds on the norms of its matrix and its offset."""

    node: Node[Any]
    norm: float
    offset: float

    @staticmethod
    def of(node: Node[Any], device: torch.device) -> "Unsigned":
        """With several inputs, `norm` multiplies the sum of their lengths."""
        unsigned, count = linear.absolute(node), linear.roundings(node)
        ones = [
            torch.ones(1, *shape, dtype=torch.float64, device=device)
            for shape in (node.input_shapes[0], node.shape)
        ]
        constant = linear.offset(unsigned)
        offset = 0.0 if constant is None else float(length_up(inflate(constant, count) * ones[1]))
        if len(node.inputs) > 1:
            return Unsigned(unsigned, 1.0, offset)
        rows, columns = linear.forward(unsigned, ones[0]).max(), linear.adjoint(unsigned, ones[1])[0].max()
        return Unsigned(unsigned, float(up(inflate(rows * columns, 2 * count + 1).sqrt())), offset)


class Distances:
    """The constants that carry a distance through the graph's `units`, and through its `sections`.

    By node, `gains` has a Lipschitz constant on all of Rⁿ, and `unsigned` each linear node without its signs.
    """

    def __init__(self, graph: Graph, units: Sequence[Unit], sections: Sequence[Unit]) -> None:
        self.units, self.sections = units, {section.output: section for section in sections}
        self.unsigned = {
            node.index: Unsigned.of(node, graph.device) for node in graph.nodes if node.is_linear
        }
        self.gains = {
            node.index: self._gain(node, graph.device) if len(unit.nodes) > 1 else float(unit.bound)
            for unit in units
            for node in unit.nodes
        }

    def _gain(self, node: Node[Any], device: torch.device) -> float:
        if isinstance(node.op, WEIGHTED) and node.op.weight.numel() > FEW_WEIGHTS:
            return self.unsigned[node.index].norm
        return float(chain_norm([node], device))

    def carry(self, start: Tensor, added: Callable[[Node[Any], Tensor], Tensor]) -> dict[int, Tensor]:
        """Bounds on the distance at each node, from that at the input. All have the shape of `start`.

        `added(node, d)` bounds the length of the node's own error, where d bounds the sum of its inputs'
        distances. It is called for each node after those that it reads.
        """
        starts = {section.start for section in self.sections.values()}
        # A total has two parts: what was there at the start of the latest section, and what has been added
        # since. A section's bound holds for the first alone.
        totals, parts = {0: start}, {0: torch.stack([start, torch.zeros_like(start)])}
        for unit in self.units:
            inputs = torch.stack([parts[source] for source in unit.inputs])
            joined = inputs.sum(0) if unit.power == 1 else (inputs.square().sum(0) + TINY).sqrt()
            joined = inflate(joined, len(inputs) + 3)
            # The gain of the unit's nodes so far, and the length of their errors.
            gain, inner = 1.0, torch.zeros_like(start)
            for node in unit.nodes:
                error = added(node, inflate(sum_over(node, totals), len(inputs)))
                gain = gain * self.gains[node.index] * (1 + gamma(4)) + TINY
                inner = inflate(inner * self.gains[node.index] + error, 2)
                totals[node.index] = inflate(joined.sum(0) * gain + inner, 3)
            earlier, later = inflate(joined * float(unit.bound), 1)
            if (section := self.sections.get(unit.output)) is not None:
                earlier = earlier.minimum(inflate(totals[section.inputs[0]] * float(section.bound), 1))
            later = inflate(later + inner, 1)
            totals[unit.output] = total = inflate(earlier + later, 1)
            restarts = unit.output in starts
            parts[unit.output] = torch.stack(
                [total, torch.zeros_like(total)] if restarts else [earlier, later]
            )
        return totals
