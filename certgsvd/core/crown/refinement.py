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

from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.tangents import PROJECTION_RULES, projection_shape
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import activations, ops
from certgsvd.core.graph.graph import Graph, Node

if TYPE_CHECKING:
    from certgsvd.core.crown.backward import State

# Interval arithmetic loses nothing at these.
EXACT_BOXES = (ops.Activation, ops.MaxPool)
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


def unsettled(graph: Graph, node: Node[Any], x: Enclosure) -> Tensor:
    """The entries (B, size) whose range matters to the relaxation of a later node."""
    wanted = torch.zeros_like(x.low, dtype=torch.bool)
    for reader in (graph.nodes[index] for index in graph.consumers[node.index]):
        passes_on = any(not graph.nodes[index].is_linear for index in graph.consumers[reader.index])
        if getattr(reader.op, "kind", None) == "relu":
            wanted |= (x.high > 0) if passes_on else (x.high > 0) & (x.low < 0)
        elif isinstance(reader.op, ops.Activation):
            least, most = activations.slopes(reader.op, x.low.detach(), x.high.detach())
            wanted |= (least != 0) | (most != 0) if passes_on else least < most
        elif not reader.is_linear:
            wanted |= True
    return wanted.reshape(len(wanted), -1)


def all_unsettled(graph: Graph, lookback: int | None) -> Refiner:
    """The refiner that bounds every projection, and both ends of every unsettled entry."""

    def choose(state: "State", node: Node[Any], projections: bool) -> list[Tensor]:
        x = state.known[node.index]
        if projections:
            return [x.low.new_ones(len(x.low), 2 * math.prod(projection_shape(node)), dtype=torch.bool)]
        return [] if isinstance(node.op, EXACT_BOXES) else [unsettled(graph, node, x).repeat(1, 2)]

    return Refiner(lambda chunk: choose, lookback)
