"""Which inner bounds a pass narrows by CROWN, and how far back it goes. Any choice is sound.

A pass has a group of rows for each input of a nonlinear node: first, for every entry, the end of its range
that faces 0 from its reference, and then the other ends. It has another group for each node with projections
(see `tangents`): how far each can fall, and then how far each can rise. A mark says that a row is bounded.
"""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from certgsvd.core.crown.tangents import PROJECTION_RULES, projection_shape
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph, Node

if TYPE_CHECKING:
    from certgsvd.core.crown.backward import State

# A node's index, and whether the rows are its projections.
Group = tuple[int, bool]
# Yields masks (B, rows) for a group. It sees the state after each mask's rows are bounded.
Choose = Callable[["State", Node[Any], bool], Iterable[Tensor]]


@dataclass(frozen=True)
class Refiner:
    """`for_samples` gives the choices for a chunk of the samples.

    `lookback` is through how many nonlinear nodes each row is substituted back; None means all.
    """

    for_samples: Callable[[slice], Choose]
    lookback: int | None = None


def horizon_of(graph: Graph, index: int, lookback: int | None) -> int:
    """The last node that lies beyond the lookback of that one, or the input."""
    beyond = 0 if lookback is None else bisect.bisect_left(graph.nonlinear, index) - lookback
    return graph.nonlinear[beyond - 1] if beyond > 0 else 0


def row_groups(graph: Graph) -> dict[Group, int]:
    """The number of rows in each group, in the order of the marks."""
    fed = {source for index in graph.nonlinear for source in graph.nodes[index].inputs}
    groups = {}
    for node in graph.nodes[1:]:
        if type(node.op) in PROJECTION_RULES:
            groups[node.index, True] = 2 * math.prod(projection_shape(node))
        if node.index in fed:
            groups[node.index, False] = 2 * node.size
    return groups


def stored(graph: Graph, marks: Tensor | None, samples: int, lookback: int | None) -> Refiner:
    """The refiner that bounds the marked rows: bytes (B, ⌈rows/8⌉), lowest bit first. None marks no row."""
    groups = row_groups(graph)
    total = sum(groups.values())
    if marks is None:
        return Refiner(lambda chunk: lambda state, node, projections: (), lookback)
    if marks.dtype != torch.uint8 or marks.shape != (samples, math.ceil(total / 8)):
        raise ProofFailure("the marks of refined ranges do not fit this model")

    def for_samples(chunk: slice) -> Choose:
        own = marks[chunk].to(graph.device)
        bits = ((own[..., None] >> torch.arange(8).to(own)) & 1).bool().flatten(1)[:, :total]
        masks = dict(zip(groups, bits.split(list(groups.values()), 1), strict=True))
        return lambda state, node, projections: [masks[node.index, projections]]

    return Refiner(for_samples, lookback)
