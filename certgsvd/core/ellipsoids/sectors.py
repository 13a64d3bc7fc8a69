"""What the ellipsoid knows of a nonlinear node, and a graph made of such nodes and linear ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Affine, Input, Shape
from certgsvd.core.rigor.ball import Ball


@dataclass(frozen=True, eq=False)
class Sector:
    """Δout = center∘Δin + w, where ‖w‖ ≤ radius·‖Δin‖ within each group of entries.

    `groups` broadcasts to the input's shape and to the node's, and an axis of length 1 is one
    group. Each group gets one multiplier, stored under `key`. `center` and `radius` broadcast to
    `groups`. Without a centre, the node's shape need not be its input's.
    """

    key: str
    groups: Shape
    center: Tensor | None
    radius: Tensor


def between_slopes(key: str, groups: Shape, least: Tensor, most: Tensor) -> Sector:
    """The sector of an entrywise map whose secant slopes lie between those."""
    ball, linear = Ball.between(least, most), least == most
    return Sector(key, groups, torch.where(linear, least, ball.mid), torch.where(linear, 0, ball.rad))


def scaling(factors: Tensor) -> Affine:
    zero, one = (factors.new_full((1,) * factors.ndim, value) for value in (0, 1))
    return Affine(zero, factors, one, zero)


class Builder:
    """Collects the nodes of a relaxed graph."""

    def __init__(self, input_shape: Shape, device: torch.device) -> None:
        self.nodes: list[Node[Any]] = [Node(0, "input", Input(), (), (), input_shape)]
        self.device = device

    def add(self, name: str, op: Any, inputs: Sequence[Node[Any]], shape: Shape) -> Node[Any]:
        sources, shapes = tuple(x.index for x in inputs), tuple(x.shape for x in inputs)
        self.nodes.append(Node(len(self.nodes), name, op, sources, shapes, shape))
        return self.nodes[-1]

    def finish(self) -> Graph:
        return Graph(tuple(self.nodes)).to(self.device)
