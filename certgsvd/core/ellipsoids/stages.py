"""The order of a checking pass. A *stage* is one sector, then every linear node that it makes ready.

A tensor is *live* from when it is computed until its last reader is. M covers the live tensors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph, Node

Nodes = Sequence[Node[Any]]
Width = Callable[[Node[Any]], int]


@dataclass(frozen=True)
class Stage:
    """`before` and `after` are the live tensors. The first stage has no sector.

    `sources` are what the linear nodes start from: the tensors that pass the sector by, then its output.
    """

    before: Nodes
    sector: Node[Any] | None
    sources: Nodes
    linear: Nodes
    after: Nodes

    def push(self, rows: Tensor, width: Width, apply: Callable[..., Tensor]) -> Tensor:
        """Run `apply(node, *inputs)` over the linear nodes. The last axis joins the live tensors."""
        parts = rows.split([width(node) for node in self.sources], -1)
        values = {node.index: part for node, part in zip(self.sources, parts, strict=True)}
        for node in self.linear:
            values[node.index] = apply(node, *(values[source] for source in node.inputs))
        return joined([values[node.index] for node in self.after])

    def positions(self, wanted: Nodes, width: Width, device: torch.device) -> Tensor:
        """Where the coordinates of those tensors lie among the ones of `before`."""
        everything = torch.arange(sum(map(width, self.before)), device=device)
        parts = dict(zip(self.before, everything.split([width(node) for node in self.before]), strict=True))
        return torch.cat([everything[:0], *(parts[node] for node in wanted)])

    @property
    def operand(self) -> Node[Any]:
        """The sector's input."""
        assert self.sector is not None
        return next(node for node in self.before if node.index == self.sector.inputs[0])


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def schedule(graph: Graph, first: int, last: int, on_grids: bool = False) -> list[Stage]:
    """The stages between two cuts. `on_grids`, a stride waits until all live tensors can take it together."""
    nodes = graph.nodes[first + 1 : last + 1]
    sectors = [node for node in nodes if not node.is_linear]
    goals = [*(node.input_shapes[0] for node in sectors), graph.nodes[last].shape]
    when = {first: 0, **{node.index: number for number, node in enumerate(sectors, 1)}}
    linear: list[list[Node[Any]]] = [[] for _ in goals]
    for node in nodes:
        if node.is_linear:
            number = max(when[source] for source in node.inputs)
            while on_grids and math.prod(goals[number][2:]) > math.prod(node.shape[2:]):
                number += 1
            when[node.index] = number
            linear[number].append(node)
    last_use = {
        index: max((when[i] for i in graph.consumers[index] if i <= last), default=0) for index in when
    }
    last_use[last] = len(goals)
    stages, live = [], [graph.nodes[first]]
    for number, sector in enumerate([None, *sectors]):
        read = {source for node in linear[number] for source in node.inputs}
        passing = [node for node in live if node.index in read or last_use[node.index] > number]
        sources = passing if sector is None else [*passing, sector]
        after = [node for node in (*sources, *linear[number]) if last_use[node.index] > number]
        if on_grids and len({node.shape[2:] for node in after}) > 1:
            raise ProofFailure(f"the tensors that are live at layer '{after[-1].name}' share no grid")
        stages.append(Stage(live, sector, sources, linear[number], after))
        live = after
    return stages
